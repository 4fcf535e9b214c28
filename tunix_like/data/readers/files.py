"""Opens the user's files as records, choosing the parser by the file's suffix."""

import collections
import contextlib
import errno
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunix_like.data.readers import json_arrays, tables, text_files
from tunix_like.data.readers.hub import HUB_PREFIX
from tunix_like.data.readers.json_lines import FileVersion, JsonLines, changed_in_use
from tunix_like.data.readers.records import Record
from tunix_like.data.rows import without_added_nulls
from tunix_like.errors import UserError, require

PathLike = str | os.PathLike[str]
# One file, or aligned text files by column name.
Files = Path | dict[str, Path]

FORMATS = ".jsonl, .json, .csv, .tsv, .parquet and .txt"
JSON_SNIFF_CHARACTERS = 2**16
PARQUET_BATCH_ROWS = 1024


class FileRecords:
    """The records of one file, or of aligned text files.

    A pickle holds the paths of the user's files, and none of their text. Unpickling reads them
    again, so the copy depends neither on this object nor on its temporary file.

    Args:
        source: A path, or the paths of aligned text files by column name.
        known_columns: Names by which the header of a table is recognised.
    """

    def __init__(
        self, source: PathLike | Mapping[str, PathLike], known_columns: Collection[str]
    ) -> None:
        files: Files
        if isinstance(source, Mapping):
            files = {column: _existing_file(path) for column, path in source.items()}
        else:
            files = _existing_file(source)
        self._name = " and ".join(map(str, _paths(files)))
        self._known_columns = known_columns
        self._files = _absolute(files)  # A copy may be made in another working directory.
        self._versions = _versions(files)
        self._records = _open(files, self._name, known_columns)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        del state["_records"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with explaining_os_errors(self._name):
            self._require_unchanged()
            self._records = _open(self._files, self._name, self._known_columns)

    def _require_unchanged(self) -> None:
        """Makes sure that a copy will have the same records as the object that was pickled."""
        if _versions(self._files) != self._versions:
            raise changed_in_use(self._name)


@contextlib.contextmanager
def explaining_os_errors(source: object) -> Iterator[None]:
    """Turns an `OSError` into a `UserError` that names `source`."""
    try:
        yield
    except OSError as error:
        message = f"{source} can't be read: {error.strerror or error}."
        if error.errno == errno.ENOSPC:
            message += f" A copy goes to {tempfile.gettempdir()}: make room there, or set TMPDIR."
        raise UserError(message) from error


def _existing_file(name: PathLike) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"There is no file {path}. (A hub data set is written {HUB_PREFIX}NAME.)")
    return path


def _paths(files: Files) -> list[Path]:
    return [files] if isinstance(files, Path) else list(files.values())


def _versions(files: Files) -> list[FileVersion]:
    return [FileVersion.of(path) for path in _paths(files)]


def _absolute(files: Files) -> Files:
    if isinstance(files, Path):
        return files.absolute()
    return {column: path.absolute() for column, path in files.items()}


def _open(files: Files, name: str, known_columns: Collection[str]) -> JsonLines:
    """Parses and indexes `files`. Each record's place calls them `name`."""
    if not isinstance(files, Path):
        return JsonLines.spool(_aligned_lines(files), name, "line")
    path = files
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _open_json(path, name)
        case ".csv" | ".tsv":
            return JsonLines.spool(tables.records(path, known_columns), name, "line")
        case ".parquet":
            return JsonLines.spool(enumerate(_parquet_records(path), 1), name, "row")
        case ".txt":
            return JsonLines.spool(_aligned_lines({"text": path}), name, "line")
    raise UserError(f"{path} is not of a known kind. Files that can be read: {FORMATS}.")


def _open_json(path: Path, name: str) -> JsonLines:
    """Opens a JSON array or JSON Lines. It goes by the text, since suffixes are often wrong."""
    with text_files.open_text(path) as file:
        start = file.read(JSON_SNIFF_CHARACTERS).lstrip()
        if start.startswith("["):
            file.seek(0)
            return JsonLines.spool_json(json_arrays.items(file, name), name, "row")

        first_line = start.partition("\n")[0].strip()
        if first_line == "{":
            raise UserError(
                f"{path} holds an object that spans lines. "
                "It needs an array of rows, or one row on each line."
            )
        return JsonLines.open(path, name)


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        for column, count in collections.Counter(file.schema_arrow.names).items():
            require(count == 1, f"{path}: The column {column!r:.60} stands twice.")
        for batch in file.iter_batches(PARQUET_BATCH_ROWS):
            yield from map(without_added_nulls, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} can't be read as Parquet: {error}") from error


def _aligned_lines(paths: Mapping[str, Path]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each line's number, and a record with that line of every file.

    A line that is blank in all the files is skipped.
    """
    files = [text_files.lines_of(path) for path in paths.values()]
    for number, lines in enumerate(itertools.zip_longest(*files, fillvalue=""), 1):
        record = {column: line.strip() for column, line in zip(paths, lines, strict=True)}
        blank_columns = [column for column, text in record.items() if not text]
        if not blank_columns:
            yield number, record
        elif len(blank_columns) < len(paths):
            raise UserError(
                f"The files are not aligned: line {number} is blank or missing in "
                f"{paths[blank_columns[0]]}, but not in all."
            )
