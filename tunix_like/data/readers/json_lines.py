"""Random access to rows of JSON on disk. Memory holds where each row starts, and none of its text."""

import array
import codecs
import json
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from tunix_like.data.readers import text_files
from tunix_like.data.rows import blaming
from tunix_like.errors import UserError


class JsonLines:
    """`source[i]` is the place of the i-th row, such as "a.jsonl, line 7", and its value."""

    def __init__(self, file: IO[bytes], name: str, unit: str) -> None:
        self._file = file
        self._name = name
        self._unit = unit
        self._numbers = array.array("q")
        self._starts = array.array("q")  # with the end of the last row, too
        self._stamp = (0, 0)
        weakref.finalize(self, file.close)

    @classmethod
    def open(cls, path: Path) -> "JsonLines":
        """The lines of a file that are not blank. A file in UTF-8 with line feeds is read where it lies."""
        first_line = next(text_files.lines_of(path), "")
        if not text_files.encoding_of(path).startswith("utf-8") or first_line.endswith("\r"):
            lines = enumerate(text_files.lines_of(path), 1)
            return cls.spool_json(
                ((number, line.encode()) for number, line in lines if line.strip()),
                str(path),
                "line",
            )
        file = path.open("rb")
        source = cls(file, str(path), "line")
        offset = file.seek(
            len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        )
        for number, line in enumerate(
            iter(lambda: file.readline(text_files.MAX_ROW_BYTES + 1), b""), 1
        ):
            if not line.isspace():
                source._add(number, offset, len(line))
            offset += len(line)
        return source._finish(offset)

    @classmethod
    def spool(cls, records: Iterable[tuple[int, Any]], name: str, unit: str) -> "JsonLines":
        """Numbered records of any other format, by way of a temporary file."""
        encode = json.JSONEncoder(default=_as_json, ensure_ascii=False).encode
        return cls.spool_json(
            ((number, encode(record).encode()) for number, record in records), name, unit
        )

    @classmethod
    def spool_json(cls, texts: Iterable[tuple[int, bytes]], name: str, unit: str) -> "JsonLines":
        """Numbered records that are JSON already, by way of a temporary file."""
        file = tempfile.TemporaryFile()  # noqa: SIM115  (the source closes it)
        source = cls(file, name, unit)
        offset = 0
        for number, text in texts:
            source._add(number, offset, len(text))
            offset += file.write(text)
        file.flush()
        return source._finish(offset)

    def _add(self, number: int, offset: int, size: int) -> None:
        if size > text_files.MAX_ROW_BYTES:
            raise UserError(f"{self._name}, {self._unit} {number}: {text_files.TOO_LONG}")
        self._numbers.append(number)
        self._starts.append(offset)

    def _finish(self, end: int) -> "JsonLines":
        self._starts.append(end)
        self._stamp = self._current_stamp()
        return self

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        if self._current_stamp() != self._stamp:
            raise UserError(f"{self._name} changed while it was in use.")
        where = f"{self._name}, {self._unit} {self._numbers[index]}"
        start = self._starts[index]
        text = os.pread(self._file.fileno(), self._starts[index + 1] - start, start)
        with blaming(where):
            try:
                return where, text_files.parse_json(text.decode())
            except UnicodeError as error:
                raise UserError(text_files.NOT_UNICODE) from error

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _as_json(value: Any) -> Any:
    """A value of Parquet that JSON has no form for. Some writers store text as bytes."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return {"bytes": len(value)}  # not text, so that nothing can train on it
