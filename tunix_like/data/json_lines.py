"""Random access to JSON Lines on disk. Memory holds where each row starts, and none of its text."""

import array
import codecs
import json
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from tunix_like.data import text_files
from tunix_like.data.rows import blaming
from tunix_like.errors import UserError, require


class JsonLines:
    """`source[i]` is the place of the i-th line that is not blank, and its value."""

    def __init__(self, file: IO[bytes], name: str, unit: str, numbers: "array.array[int] | None" = None) -> None:
        self._file, self._name, self._unit = file, name, unit
        weakref.finalize(self, file.close)
        self._starts, self._numbers = array.array("q"), numbers or array.array("q")
        file.seek(0)
        offset = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        for number, line in enumerate(iter(lambda: file.readline(text_files.MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > text_files.MAX_ROW_BYTES:
                raise UserError(f"{name}, {unit} {numbers[number - 1] if numbers else number}: {text_files.TOO_LONG}")
            if not line.isspace():
                self._starts.append(offset)
                if not numbers:
                    self._numbers.append(number)
            offset += len(line)
        self._starts.append(offset)
        self._stamp = self._current_stamp()

    @classmethod
    def open(cls, path: Path) -> "JsonLines":
        if text_files.encoding_of(path).startswith("utf-8"):
            return cls(path.open("rb"), str(path), "line")
        file = tempfile.TemporaryFile()  # noqa: SIM115  (the source closes it)
        file.writelines(line.encode() for line in text_files.lines_of(path))
        return cls(file, str(path), "line")

    @classmethod
    def spool(cls, records: Iterable[tuple[int, Any]], name: str, unit: str) -> "JsonLines":
        """Numbered records of any other format, by way of a temporary file."""
        file, numbers = tempfile.TemporaryFile(), array.array("q")  # noqa: SIM115  (the source closes it)
        encode = json.JSONEncoder(default=str, ensure_ascii=False).encode
        for number, record in records:
            numbers.append(number)
            file.write(f"{encode(record)}\n".encode())
        return cls(file, name, unit, numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        where, start = f"{self._name}, {self._unit} {self._numbers[index]}", self._starts[index]
        require(self._current_stamp() == self._stamp, f"{self._name} changed while it was in use.")
        line = os.pread(self._file.fileno(), self._starts[index + 1] - start, start)
        with blaming(where):
            try:
                return where, text_files.parse_json(line.decode())
            except UnicodeError as error:
                raise UserError(text_files.NOT_UNICODE) from error

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
