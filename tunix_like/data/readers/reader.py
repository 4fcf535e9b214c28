"""Reads the user's files as rows in the standard layout."""

import collections
import errno
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunix_like.data.layouts import KNOWN_COLUMNS, standardize
from tunix_like.data.readers import json_arrays, tables, text_files
from tunix_like.data.readers.json_lines import JsonLines
from tunix_like.data.remapping import remap, source_columns
from tunix_like.data.rows import (
    Columns,
    LocatedRow,
    ReadOptions,
    Rows,
    blaming,
    without_added_nulls,
)
from tunix_like.errors import UserError, require

if TYPE_CHECKING:
    import grain

PathLike = str | os.PathLike[str]

FORMATS = ".jsonl, .json, .csv, .tsv, .parquet and .txt"
HUB_PREFIX = "hf:"


def read(
    path: PathLike | Mapping[str, PathLike],
    *,
    columns: Columns | None = None,
    prompt_template: str | None = None,
    chat: bool = False,
) -> "grain.MapDataset":
    """A data set with random access, whose rows are parsed when they are used.

    Args:
        path: A file; `hf:NAME[:CONFIG][@SPLIT]` for a hub data set; or aligned text files by column name, such as
            `{"source": "en.txt", "reference": "de.txt"}`.
        columns: `{new name: column}`. "a.b" and "a.0" look inside a column, and a list gathers several columns.
            An empty list, as in `{"category": []}`, leaves that column out.
        prompt_template: Makes the prompt from columns, as in "Translate into German: {source}".
        chat: Whether a prompt that is a string becomes a user's message, to go through the chat template.
    """
    import grain  # takes a second, which sampling need not wait for

    columns = {name.strip().lower(): source for name, source in (columns or {}).items()}
    options = ReadOptions(columns, prompt_template, chat)
    try:
        source = _Standardized(_open(path, options), options)
    except OSError as error:
        remedy = f" A copy goes to {tempfile.gettempdir()}: make room there, or set TMPDIR."
        raise UserError(
            f"{path} can't be read: {error.strerror or error}.{remedy if error.errno == errno.ENOSPC else ''}"
        ) from error
    require(len(source), f"{path} has no rows.")
    source[0]  # a file of the wrong kind is refused at once
    return grain.MapDataset.source(source)


class _Standardized:
    """The records of a source as rows in the standard layout."""

    def __init__(self, records: Rows, options: ReadOptions) -> None:
        self._records = records
        self._options = options

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> LocatedRow:
        where, record = self._records[index]
        with blaming(where):
            if not isinstance(record, dict):
                raise UserError(
                    f"A row must be an object with named columns, but this is {record!r:.60}."
                )
            text_files.check_nesting(record)
            row = remap(record, self._options)
            standard = standardize(row, self._options.chat, keep_prompt=self._options.sets_prompt)
        return LocatedRow(standard, where, standard.keys() - row.keys(), self._options)


def _open(source: PathLike | Mapping[str, PathLike], options: ReadOptions) -> Rows:
    """Pairs of a place and a record."""
    if isinstance(source, Mapping):
        paths = {name: _existing(path) for name, path in source.items()}
        return JsonLines.spool(_aligned(paths), " and ".join(map(str, paths.values())), "line")
    if str(source).startswith(HUB_PREFIX):
        return _HubRecords(str(source))
    path = _existing(source)
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json(path)
        case ".csv" | ".tsv":
            return JsonLines.spool(
                tables.records(path, KNOWN_COLUMNS | source_columns(options)), str(path), "line"
            )
        case ".parquet":
            return JsonLines.spool(enumerate(_parquet(path), 1), str(path), "row")
        case ".txt":
            return JsonLines.spool(_aligned({"text": path}), str(path), "line")
    raise UserError(f"{path} is not of a known kind. Files that can be read: {FORMATS}.")


def _existing(name: PathLike) -> Path:
    path = Path(name).expanduser()
    require(
        path.is_file(), f"There is no file {path}. (A hub data set is written {HUB_PREFIX}NAME.)"
    )
    return path


def _json(path: Path) -> Rows:
    """An array or lines, whatever the file's name says."""
    with text_files.open_text(path) as file:
        start = file.read(2**16).lstrip()
        if not start.startswith("["):
            require(
                start.partition("\n")[0].strip() != "{",
                f"{path} holds an object that spans lines. It needs an array of rows, or one row on each line.",
            )
            return JsonLines.open(path)
        file.seek(0)
        return JsonLines.spool_json(json_arrays.items(file, str(path)), str(path), "row")


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        for name, count in collections.Counter(file.schema_arrow.names).items():
            require(count == 1, f"{path}: The column {name!r:.60} stands twice.")
        for batch in file.iter_batches(1024):
            yield from map(without_added_nulls, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} can't be read as Parquet: {error}") from error


def _aligned(paths: Mapping[str, Path]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, lines in enumerate(
        itertools.zip_longest(*map(text_files.lines_of, paths.values()), fillvalue=""), 1
    ):
        blank = [
            str(path) for path, line in zip(paths.values(), lines, strict=True) if not line.strip()
        ]
        if not blank:
            yield number, {name: line.strip() for name, line in zip(paths, lines, strict=True)}
        elif len(blank) < len(paths):
            raise UserError(
                f"The files are not aligned: line {number} is blank or missing in {blank[0]}, but not in all."
            )


class _HubRecords:
    def __init__(self, source: str) -> None:
        try:
            import datasets
        except ImportError as error:
            raise UserError(
                "A hub data set needs the `datasets` extra: pip install datasets"
            ) from error
        location, _, split = source.removeprefix(HUB_PREFIX).partition("@")
        name, _, config = location.partition(":")
        try:
            self._rows, self._source = (
                datasets.load_dataset(name, config or None, split=split or "train"),
                source,
            )
        except (OSError, ValueError) as error:
            raise UserError(f"{source} could not be loaded: {error}") from error

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[str, dict[str, Any]]:
        return f"{self._source}, row {index + 1}", without_added_nulls(self._rows[index])
