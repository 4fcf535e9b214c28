"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import collections
import contextlib
import csv
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunix_like.data.readers import text_files
from tunix_like.errors import UserError

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 20
HEADER_WITHIN_CHARACTERS = 2**18


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())


class _BadQuotes(UserError):
    """The quotes of a table don't follow the rules of CSV."""


def records(path: Path, known_names: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the number of its first line."""
    csv.field_size_limit(text_files.MAX_ROW_BYTES)
    header = _find_header(path, known_names)
    width = header.width
    names = [cell.strip() for cell in header.cells]
    name, count = collections.Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path}, line {header.line}: The column {name!r:.60} stands twice.")
    unnamed = [index for index in range(width) if not names[index]]

    rows = (
        _unquoted_rows(path, header)
        if _is_unquoted_tsv(path, header)
        else _quoted_rows(path, header)
    )
    for line, cells in rows:
        if line == header.line or cells in (header.cells, names):
            continue
        if not _fits(cells, width):
            raise UserError(
                f"{path}, line {line}: The row has {len(cells)} cells, but the header has {width}. "
                f"A cell that holds {header.delimiter!r} or a line break needs quotes around it."
            )
        record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        for index in unnamed:
            is_row_number = index == 0 and cells[index].strip().isdigit()  # as pandas writes it
            if cells[index].strip() and not is_row_number:
                record.setdefault(f"column_{index + 1}", cells[index])
        yield line, record


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _lines_from_header(path: Path, header: _Header) -> Iterator[str]:
    return itertools.islice(text_files.lines_of(path), header.line - 1, None)


def _quoted_rows(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, where quotes go around a cell as in CSV."""
    line = header.line
    row_lines: list[str] = []
    row_size = 0

    def lines() -> Iterator[str]:
        nonlocal row_size
        for text in _lines_from_header(path, header):
            row_lines.append(text)
            row_size += len(text)
            if row_size > text_files.MAX_ROW_BYTES:
                raise _BadQuotes(
                    f"{path}, line {line}: {text_files.TOO_LONG} Is a quote left open?"
                )
            yield text

    # If a space follows each delimiter in the header, it does so in the rows too.
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    width = header.width
    try:
        for cells in csv.reader(
            lines(), delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced
        ):
            if header.delimiter == "\t" and _could_be_several_rows(row_lines, width):
                raise UserError(
                    f"{path}, line {line}: A quote opens here and closes on line {line + len(row_lines) - 1}, but "
                    "those lines look like rows of their own. If they are, put quotes around each cell that has one, "
                    "and double those inside. If they are one row, save the file as CSV or JSON Lines."
                )
            if "".join(cells).strip():
                yield line, cells
            line += len(row_lines)
            row_lines.clear()
            row_size = 0
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise _BadQuotes(
            f"{path}, line {line}: {reason}. A cell that opens a quote must close it, and double those inside."
        ) from error


def _could_be_several_rows(lines: list[str], width: int) -> bool:
    """Whether a row of TSV that spans lines is more likely rows whose text has stray quotes.

    Many programs write TSV without quoting. A line that starts with a tab is taken for indented code, not for a row.
    """
    if len(lines) == 1 or width == 1 or not _fits(_split_at_tabs(lines[0]), width):
        return False
    return any(
        not line.startswith("\t") and _fits(_split_at_tabs(line), width) for line in lines[1:]
    )


def _split_at_tabs(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _unquoted_rows(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, where each line is a row and quotes are text."""
    for line, text in enumerate(_lines_from_header(path, header), header.line):
        if text.strip():
            yield line, _split_at_tabs(text)


def _is_unquoted_tsv(path: Path, header: _Header) -> bool:
    """Whether the file can only be TSV without quoting: its quotes break the rules, and every line is a whole row."""
    if header.delimiter != "\t":
        return False
    width = header.width
    try:
        for _ in _quoted_rows(path, header):
            pass
    except _BadQuotes:
        rows = _unquoted_rows(path, header)
        _, first = next(rows)
        return first == header.cells and all(_fits(cells, width) for _, cells in rows)
    return False


def _find_header(path: Path, known_names: Collection[str]) -> _Header:
    """The first row with the most known column names in it. Failing that, the first that is as full as any."""
    lines = _first_lines(path)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    best: tuple[tuple[int, int, int], _Header] | None = None
    for delimiter in [usual, *DELIMITERS.replace(usual, "")]:
        rows = _first_rows(lines, delimiter)
        width_above = (
            0  # of a row with a known name, if no blank line stands between it and this one
        )
        for index, row in enumerate(rows):
            names = [cell.strip().lower() for cell in row.cells if cell.strip()]
            if not names:
                width_above = 0
                continue
            if len(names) <= width_above:
                continue  # This is data, even if its cells are words such as "question" and "answer".
            known = sum(name in known_names for name in names)
            alike = (
                sum(len(other.cells) == len(row.cells) for other in rows[index:])
                if len(names) > 1
                else 0
            )
            if known:
                width_above = len(names)
            rank = (known, alike, -row.line)
            if best is None or rank > best[0]:
                best = (rank, row)
    if best is None:
        raise UserError(f"{path} is empty.")
    return best[1]


def _first_lines(path: Path) -> list[str]:
    """Enough of a file's start to find the header in."""
    lines = []
    size = 0
    for line in text_files.lines_of(path):
        lines.append(line)
        size += len(line)
        if size > HEADER_WITHIN_CHARACTERS:
            break
    return lines


def _first_rows(lines: list[str], delimiter: str) -> list[_Header]:
    rows = []
    reader = csv.reader(lines, delimiter=delimiter)
    line = 1
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(reader, HEADER_WITHIN_ROWS):
            rows.append(_Header(delimiter, line, cells))
            line = reader.line_num + 1
    return rows
