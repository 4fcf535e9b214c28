"""Walks through a JSON file one value at a time.

Memory holds only one row, and a row that is too long is refused before the rest is read.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from tunix_like.data.readers import text_files
from tunix_like.data.readers.json_values import TOO_DEEP, invalid_json, reason_of
from tunix_like.errors import UserError

CHUNK = 2**16  # the fewest characters that are read at a time
NOT_SPACE = re.compile(r"[^ \t\r\n]")
# This near the end of the buffer, a number, a word such as `true` or an escape may be cut short.
LONGEST_TOKEN = 16


class Scanner:
    """A position in a file, with a buffer of the text that follows it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1
        self._lines_counted_to = 0  # in the buffer
        self._decoder = json.JSONDecoder()

    def line(self) -> int:
        """Returns the number of the current line, from 1."""
        self._line += self._buffer.count("\n", self._lines_counted_to, self._position)
        self._lines_counted_to = self._position
        return self._line

    def items(self) -> Iterator[int]:
        """Walks an array. It stops before each item, which the caller takes, with its number."""
        return self._members("[", "]", "row")

    def fields(self) -> Iterator[str]:
        """Walks an object. It stops before each value, which the caller takes, with its key."""
        for _ in self._members("{", "}", "field"):
            if self.peek() != '"':
                raise invalid_json("Expecting property name enclosed in double quotes")
            key = json.loads(self.take_value())
            self.take_one_of(":")
            yield key

    def _members(self, opening: str, closing: str, kind: str) -> Iterator[int]:
        self.take_one_of(opening)
        has_more = self.peek() != closing
        if not has_more:
            self.take_one_of(closing)
        number = 0
        while has_more:
            if self.peek() == closing:
                raise invalid_json(f"a comma follows the last {kind}")
            number += 1
            yield number
            has_more = self.take_one_of("," + closing) == ","

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while True:
            match = NOT_SPACE.search(self._buffer, self._position)
            if match:
                self._position = match.start()
                return match[0]
            self._position = len(self._buffer)
            if not self._read_more():
                return ""

    def take_one_of(self, expected: str) -> str:
        """Consumes and returns the next character, which must be one of `expected`."""
        character = self.peek()
        if not character or character not in expected:
            choices = " or ".join(map(repr, expected))
            actual = repr(character) if character else "the end of the file"
            raise invalid_json(f"{choices} must follow, not {actual}")
        self._position += 1
        return character

    def take_value(self) -> str:
        """Consumes the next JSON value, and returns its text."""
        self.peek()
        while True:
            try:
                _, end = self._decoder.raw_decode(self._buffer, self._position)
            except RecursionError as error:
                raise UserError(TOO_DEEP) from error
            except json.JSONDecodeError as error:
                in_open_string = error.msg.startswith("Unterminated string")
                may_be_cut_short = in_open_string or self._is_near_end(error.pos)
                error_offset = error.pos - self._position  # Reading more moves the buffer.
                if may_be_cut_short and self._read_more():
                    continue
                self._position += error_offset
                raise invalid_json(reason_of(error)) from error
            except ValueError as error:
                raise invalid_json(str(error)) from error

            text = self._buffer[self._position : end]
            # A number has no closing mark, so even its first digits parse.
            has_closing_mark = text[0] in '{["'
            if not has_closing_mark and self._is_near_end(end) and self._read_more():
                continue
            self._position += len(text)
            return text

    def _is_near_end(self, position: int) -> bool:
        return position >= len(self._buffer) - LONGEST_TOKEN

    def _read_more(self) -> bool:
        """Drops the consumed text and reads on. Returns False at the end of the file.

        It doubles the unread text, so that a long row is parsed again only a few times.
        """
        unread = self._buffer[self._position :]
        if len(unread) > text_files.MAX_ROW_BYTES:
            raise UserError(text_files.TOO_LONG)
        wanted = max(len(unread), CHUNK)
        allowed = text_files.MAX_ROW_BYTES + 1 - len(unread)
        more = self._file.read(min(wanted, allowed))

        self.line()  # It counts the lines of the text that is dropped.
        self._lines_counted_to = 0
        self._buffer = unread + more
        self._position = 0
        return bool(more)
