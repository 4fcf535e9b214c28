"""Finds the header of a table, and the delimiter of a CSV or TSV. Titles may stand above it."""

import contextlib
import csv
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tunix_like.data.readers import text_files
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.errors import UserError

DELIMITERS = ",;\t|"
# The header is looked for among this many rows, and this many characters, at the file's start.
HEADER_WITHIN_ROWS = 20
HEADER_WITHIN_CHARACTERS = 2**18


@dataclass(frozen=True)
class Header:
    """A row that is, or may be, the header: its cells, as split at `delimiter`, and its line."""

    delimiter: str
    line: int
    cells: list[str]

    @functools.cached_property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())


class _Candidate(NamedTuple):
    """A possible header, with the evidence for it."""

    header: Header
    known_names: int  # how many of its cells are names of known columns
    matching_rows: int  # how many rows, from this one on, have as many cells as it has

    def rank(self) -> tuple[int, int, int]:
        return self.known_names, self.matching_rows, -self.header.line


def find_header(file: LocalFile, known_columns: Collection[str]) -> Header:
    """Returns a text file's header. It tries every delimiter, and first that of the suffix."""
    lines = _first_lines(file)
    usual_delimiter = "\t" if file.suffix == ".tsv" else ","
    delimiters = usual_delimiter + DELIMITERS.replace(usual_delimiter, "")
    header = header_among((_first_rows(lines, mark) for mark in delimiters), known_columns)
    if header is None:
        raise UserError(f"{file} is empty.")
    return header


def header_among(readings: Iterable[list[Header]], known_columns: Collection[str]) -> Header | None:
    """Returns the row with the most known column names, in any reading of a table's first rows.

    A tie goes to the row whose number of cells the most rows share, then to the earlier row, and
    then to the earlier reading.
    """
    candidates = [found for rows in readings for found in _candidates(rows, known_columns)]
    return max(candidates, key=_Candidate.rank).header if candidates else None


def _candidates(rows: list[Header], known_columns: Collection[str]) -> Iterator[_Candidate]:
    """Yields those of a table's first rows that could be its header."""
    # The width of the last row with a known name. A blank line resets it.
    width_above = 0
    for index, row in enumerate(rows):
        names = [cell.strip().lower() for cell in row.cells if cell.strip()]
        if not names:
            width_above = 0
            continue
        if len(names) <= width_above:
            continue  # This is data, even if its cells are words such as "question" and "answer".

        known_names = [name for name in names if name in known_columns]
        if known_names:
            width_above = len(names)
        matching_rows = []
        if len(names) > 1:  # With a wrong delimiter, every row has one cell.
            matching_rows = [other for other in rows[index:] if len(other.cells) == len(row.cells)]
        yield _Candidate(row, len(known_names), len(matching_rows))


def _first_lines(file: LocalFile) -> list[str]:
    """Returns enough of a file's start to find the header in."""
    lines = []
    size = 0
    for line in text_files.lines_of(file):
        lines.append(line)
        size += len(line)
        if size > HEADER_WITHIN_CHARACTERS:
            break
    return lines


def _first_rows(lines: list[str], delimiter: str) -> list[Header]:
    """Returns the first rows, as far as they can be parsed with `delimiter`."""
    rows = []
    reader = csv.reader(lines, delimiter=delimiter)
    line = 1
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(reader, HEADER_WITHIN_ROWS):
            rows.append(Header(delimiter, line, cells))
            line = reader.line_num + 1
    return rows
