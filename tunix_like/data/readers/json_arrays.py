"""Reads the items of a JSON array one at a time.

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


def items(file: TextIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yields the number, from 1, and the JSON text of each item of the array in `file`."""
    scanner = _Scanner(file)
    number = 0
    try:
        scanner.take_one_of("[")
        has_more = scanner.peek() != "]"
        if not has_more:
            scanner.take_one_of("]")
        while has_more:
            if scanner.peek() == "]":
                raise invalid_json("a comma follows the last row")
            number += 1
            yield number, scanner.take_value().encode()
            has_more = scanner.take_one_of(",]") == ","
    except UserError as error:
        raise UserError(f"{name}, row {number} (line {scanner.line()}): {error}") from error
    if scanner.peek():
        raise UserError(
            f"{name}, line {scanner.line()}: There is more text after the array of rows. "
            "The file needs one array of objects, or one object on each line."
        )


class _Scanner:
    """A position in a file, with a buffer of the text that follows it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer = ""
        self._position = 0  # in the buffer
        self._lines_before_buffer = 0
        self._decoder = json.JSONDecoder()

    def line(self) -> int:
        """Returns the number of the current line, from 1."""
        return self._lines_before_buffer + self._buffer.count("\n", 0, self._position) + 1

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

        self._lines_before_buffer += self._buffer.count("\n", 0, self._position)
        self._buffer = unread + more
        self._position = 0
        return bool(more)
