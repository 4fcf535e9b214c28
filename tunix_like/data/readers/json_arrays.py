"""Reads the items of a JSON array one at a time, so that memory holds one row and a long row is refused early."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from tunix_like.data.readers import text_files
from tunix_like.errors import UserError

CHUNK = 2**16
NOT_SPACE = re.compile(r"[^ \t\r\n]")
LONGEST_TOKEN = 16  # An error this near the end of the buffer may only be a number, a word or an escape cut short.


def items(file: TextIO, name: str) -> Iterator[tuple[int, bytes]]:
    """The number and the JSON text of each item of the array that a file holds."""
    scanner = _Scanner(file)
    number = 0
    try:
        scanner.take("[")
        mark = scanner.take("]") if scanner.peek() == "]" else ","
        while mark == ",":
            if scanner.peek() == "]":
                raise UserError("This is not valid JSON (a comma follows the last row).")
            number += 1
            yield number, scanner.take_value().encode()
            mark = scanner.take(",]")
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
        self._position = 0
        self._lines_before_buffer = 0
        self._decode = json.JSONDecoder().raw_decode

    def line(self) -> int:
        return self._lines_before_buffer + self._buffer.count("\n", 0, self._position) + 1

    def peek(self) -> str:
        """Moves to the next character that is not white space and returns it, or "" at the end of the file."""
        while not (found := NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def take(self, expected: str) -> str:
        """Passes the next character, which must be one of `expected`."""
        found = self.peek()
        if not found or found not in expected:
            what = repr(found) if found else "the end of the file"
            raise UserError(
                f"This is not valid JSON ({' or '.join(map(repr, expected))} must follow, not {what})."
            )
        self._position += 1
        return found

    def take_value(self) -> str:
        """Passes the next value, and returns its text."""
        self.peek()
        while True:
            try:
                _, end = self._decode(self._buffer, self._position)
            except RecursionError as error:
                raise UserError(text_files.TOO_DEEP) from error
            except json.JSONDecodeError as error:
                near_the_end = error.pos >= len(self._buffer) - LONGEST_TOKEN
                offset = error.pos - self._position
                if (
                    near_the_end or error.msg.startswith("Unterminated string")
                ) and self._read_more():
                    continue
                self._position += offset
                raise UserError(
                    f"This is not valid JSON ({text_files.reason_of(error)})."
                ) from error
            except ValueError as error:
                raise UserError(f"This is not valid JSON ({error}).") from error
            text = self._buffer[self._position : end]
            if text[0] in '{["' or end < len(self._buffer) - LONGEST_TOKEN or not self._read_more():
                self._position += len(text)
                return text

    def _read_more(self) -> bool:
        """Doubles the text ahead, so that a long row is parsed again only a few times. False at the end of the file."""
        ahead = self._buffer[self._position :]
        if len(ahead) > text_files.MAX_ROW_BYTES:
            raise UserError(text_files.TOO_LONG)
        more = self._file.read(
            min(max(len(ahead), CHUNK), text_files.MAX_ROW_BYTES + 1 - len(ahead))
        )
        self._lines_before_buffer += self._buffer.count("\n", 0, self._position)
        self._buffer = ahead + more
        self._position = 0
        return bool(more)
