"""Gives random access to JSON records on disk. Memory holds their offsets, and none of their text.

A JSON Lines file in UTF-8 is read in place. Every other format is first spooled: its records are
written as JSON to a temporary file, which has no name and so vanishes when it is closed.
"""

import array
import codecs
import contextlib
import functools
import json
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Self

from tunix_like.data.readers import text_files
from tunix_like.data.readers.json_values import parse_json
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.data.readers.records import Record
from tunix_like.data.readers.storage import FileVersion, changed_in_use
from tunix_like.data.rows import blaming
from tunix_like.errors import UserError


class Spool:
    """A temporary file that holds the records of all the shards of one source."""

    def __init__(self) -> None:
        self.size = 0

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115  (the finalizer closes it)
        weakref.finalize(self, file.close)
        return file

    def append(self, text: bytes) -> None:
        self.size += self._file.write(text)

    def flush(self) -> None:
        self._file.flush()

    def read(self, start: int, size: int) -> bytes:
        # `pread` does not move the file's position, so threads can read at the same time.
        return os.pread(self._file.fileno(), size, start)


class _InPlace:
    """The user's own file, which is refused once it has been written to."""

    def __init__(self, file: LocalFile, keep_open: bool) -> None:
        self._name = file.name
        self._path = file.path.absolute()
        self._version = FileVersion.of(self._path)
        self._held = self._path.open("rb") if keep_open else None
        if self._held:
            weakref.finalize(self, self._held.close)

    def read(self, start: int, size: int) -> bytes:
        try:
            with (
                contextlib.nullcontext(self._held) if self._held else self._path.open("rb") as file
            ):
                if FileVersion.of(file.fileno()) != self._version:
                    raise changed_in_use(self._name)
                return os.pread(file.fileno(), size, start)
        except FileNotFoundError as error:
            raise changed_in_use(self._name) from error


class JsonLines:
    """The JSON records of one file, with an index. Make one with `open`, `spool` or `spool_json`.

    Args:
        store: What holds the records' text.
        name: What the records' places call the user's file.
        unit: What the records' numbers count: "line" or "row".
    """

    def __init__(self, store: Spool | _InPlace, name: str, unit: str) -> None:
        self._store = store
        self._name = name
        self._unit = unit
        self._numbers = array.array("q")  # each record's line or row in the user's file
        self._offsets = array.array("q")  # where each record starts, and then where the last ends

    @classmethod
    def open(cls, file: LocalFile, spool: Spool, keep_open: bool) -> Self:
        """Indexes the lines of a JSON Lines file that are not blank.

        Args:
            file: The file.
            spool: Where its lines go if they can't be read in place.
            keep_open: Whether the file stays open, and so can be read even after an editor has put
                another in its place. A process can't hold thousands of shards open.
        """
        first_line = next(text_files.lines_of(file), "")
        is_utf8 = text_files.encoding_of(file).startswith("utf-8")
        if not is_utf8 or first_line.endswith("\r"):
            # Its bytes can't be split at line feeds.
            lines = enumerate(text_files.lines_of(file), 1)
            texts = ((number, line.encode()) for number, line in lines if line.strip())
            return cls.spool_json(texts, spool, file.name, "line")
        if file.is_temporary:
            texts = ((number, line) for number, _, line in _filled_lines(file))
            return cls.spool_json(texts, spool, file.name, "line")

        records = cls(_InPlace(file, keep_open), file.name, "line")
        end = 0
        for number, offset, line in _filled_lines(file):
            records._add_to_index(number, offset, len(line))
            end = offset + len(line)
        records._offsets.append(end)
        return records

    @classmethod
    def spool(
        cls, values: Iterable[tuple[int, object]], spool: Spool, name: str, unit: str
    ) -> Self:
        """Writes `(number, record)` pairs to the spool, and indexes them."""
        encoder = json.JSONEncoder(default=_as_json, ensure_ascii=False)
        texts = ((number, encoder.encode(value).encode()) for number, value in values)
        return cls.spool_json(texts, spool, name, unit)

    @classmethod
    def spool_json(
        cls, texts: Iterable[tuple[int, bytes]], spool: Spool, name: str, unit: str
    ) -> Self:
        """Does what `spool` does, for records that are JSON text already."""
        records = cls(spool, name, unit)
        for number, text in texts:
            records._add_to_index(number, spool.size, len(text))
            spool.append(text)
        spool.flush()
        records._offsets.append(spool.size)
        return records

    def _add_to_index(self, number: int, offset: int, size: int) -> None:
        if size > text_files.MAX_ROW_BYTES:
            raise UserError(f"{self._place(number)}: {text_files.TOO_LONG}")
        self._numbers.append(number)
        self._offsets.append(offset)

    def _place(self, number: int) -> str:
        return f"{self._name}, {self._unit} {number}"

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Record:
        where = self._place(self._numbers[index])
        start = self._offsets[index]
        text = self._store.read(start, self._offsets[index + 1] - start)
        with blaming(where):
            try:
                return Record(where, parse_json(text.decode()))
            except UnicodeError as error:
                raise UserError(text_files.NOT_UNICODE) from error


def _filled_lines(file: LocalFile) -> Iterator[tuple[int, int, bytes]]:
    """Yields the number, the offset and the bytes of each line of UTF-8 that is not blank."""
    with file.path.open("rb") as binary:
        has_bom = binary.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        offset = len(codecs.BOM_UTF8) if has_bom else 0
        binary.seek(offset)
        number = 0
        while line := binary.readline(text_files.MAX_ROW_BYTES + 1):
            number += 1
            if not line.isspace():
                yield number, offset, line
            offset += len(line)


def _as_json(value: object) -> str | dict[str, int]:
    """Converts a Parquet value that JSON has no form for, such as a date or text in bytes."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return {"bytes": len(value)}  # This is not a string, so nothing can train on it.
