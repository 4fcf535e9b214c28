"""Gives random access to JSON records on disk. Memory holds their offsets, and none of their text.

A JSON Lines file in UTF-8 is read in place. Every other format is first spooled: its records are
written as JSON to a temporary file, which has no name and so vanishes when it is closed.
"""

import array
import codecs
import json
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple, Self

from tunix_like.data.readers import text_files
from tunix_like.data.readers.json_values import parse_json
from tunix_like.data.readers.records import Record
from tunix_like.data.rows import blaming
from tunix_like.errors import UserError


class FileVersion(NamedTuple):
    """A file's size and modification time, which show whether it has been written to."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        """Returns the version of the file with this path or descriptor."""
        status = os.stat(file)  # noqa: PTH116  (`Path.stat` takes no descriptor)
        return cls(status.st_size, status.st_mtime_ns)


def changed_in_use(name: str) -> UserError:
    return UserError(f"{name} changed while it was in use.")


class JsonLines:
    """An open file of JSON records, with an index. Make one with `open`, `spool` or `spool_json`.

    Args:
        file: The file to read. It is closed when this object is collected.
        name: What the records' places call the user's file.
        unit: What the records' numbers count: "line" or "row".
    """

    def __init__(self, file: IO[bytes], name: str, unit: str) -> None:
        self._file = file
        self._name = name
        self._unit = unit
        self._numbers = array.array("q")  # each record's line or row in the user's file
        self._offsets = array.array("q")  # where each record starts, and then where the last ends
        self._indexed_version: FileVersion | None = None
        weakref.finalize(self, file.close)

    @classmethod
    def open(cls, path: Path, name: str) -> Self:
        """Indexes the lines of a JSON Lines file that are not blank."""
        first_line = next(text_files.lines_of(path), "")
        is_utf8 = text_files.encoding_of(path).startswith("utf-8")
        if not is_utf8 or first_line.endswith("\r"):
            # Its bytes can't be split at line feeds.
            lines = enumerate(text_files.lines_of(path), 1)
            texts = ((number, line.encode()) for number, line in lines if line.strip())
            return cls.spool_json(texts, name, "line")

        file = path.open("rb")
        records = cls(file, name, "line")
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        offset = len(codecs.BOM_UTF8) if has_bom else 0
        file.seek(offset)
        number = 0
        while line := file.readline(text_files.MAX_ROW_BYTES + 1):
            number += 1
            if not line.isspace():
                records._add_to_index(number, offset, len(line))
            offset += len(line)
        records._finish_index(offset)
        return records

    @classmethod
    def spool(cls, values: Iterable[tuple[int, object]], name: str, unit: str) -> Self:
        """Writes `(number, record)` pairs to a temporary file, and indexes that."""
        encoder = json.JSONEncoder(default=_as_json, ensure_ascii=False)
        texts = ((number, encoder.encode(value).encode()) for number, value in values)
        return cls.spool_json(texts, name, unit)

    @classmethod
    def spool_json(cls, texts: Iterable[tuple[int, bytes]], name: str, unit: str) -> Self:
        """Does what `spool` does, for records that are JSON text already."""
        file = tempfile.TemporaryFile()  # noqa: SIM115  (`records` closes it)
        records = cls(file, name, unit)
        offset = 0
        for number, text in texts:
            records._add_to_index(number, offset, len(text))
            offset += file.write(text)
        file.flush()
        records._finish_index(offset)
        return records

    def _add_to_index(self, number: int, offset: int, size: int) -> None:
        if size > text_files.MAX_ROW_BYTES:
            raise UserError(f"{self._place(number)}: {text_files.TOO_LONG}")
        self._numbers.append(number)
        self._offsets.append(offset)

    def _finish_index(self, end_offset: int) -> None:
        self._offsets.append(end_offset)
        self._indexed_version = FileVersion.of(self._file.fileno())

    def _place(self, number: int) -> str:
        return f"{self._name}, {self._unit} {number}"

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Record:
        descriptor = self._file.fileno()
        if FileVersion.of(descriptor) != self._indexed_version:
            raise changed_in_use(self._name)
        where = self._place(self._numbers[index])
        start = self._offsets[index]
        size = self._offsets[index + 1] - start
        # `pread` does not move the file's position, so threads can read at the same time.
        text = os.pread(descriptor, size, start)
        with blaming(where):
            try:
                return Record(where, parse_json(text.decode()))
            except UnicodeError as error:
                raise UserError(text_files.NOT_UNICODE) from error


def _as_json(value: object) -> str | dict[str, int]:
    """Converts a Parquet value that JSON has no form for, such as a date or text in bytes."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return {"bytes": len(value)}  # This is not a string, so nothing can train on it.
