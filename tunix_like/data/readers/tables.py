"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import collections
import csv
import itertools
from collections.abc import Collection, Iterator

from tunix_like.data.readers import text_files
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.data.readers.table_headers import Header, find_header
from tunix_like.errors import UserError

# The number of each row's first line, and the row's cells.
NumberedRows = Iterator[tuple[int, list[str]]]


class _BadQuotes(UserError):
    """The quotes of a table don't follow the rules of CSV."""


def records(
    file: LocalFile, known_columns: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields, for each row under the header, the number of its first line and its named cells."""
    csv.field_size_limit(text_files.MAX_ROW_BYTES)
    header = find_header(file, known_columns)
    names = column_names(header, f"{file}, line {header.line}")

    read_rows = _unquoted_rows if _is_unquoted_tsv(file, header) else _quoted_rows
    for line, cells in read_rows(file, header):
        # Files that were joined together repeat their header.
        if line == header.line or cells in (header.cells, names):
            continue
        if not _has_width(cells, header.width):
            raise UserError(
                f"{file}, line {line}: The row has {len(cells)} cells, "
                f"but the header has {header.width}. "
                f"A cell that holds {header.delimiter!r} or a line break needs quotes around it."
            )
        yield line, named_cells(names, cells)


def column_names(header: Header, place: str) -> list[str]:
    """Returns the header's names, with "" for a column that has none."""
    names = [cell.strip() for cell in header.cells]
    commonest_name, count = collections.Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise UserError(f"{place}: The column {commonest_name!r:.60} stands twice.")
    return names


def named_cells(names: list[str], cells: list[str]) -> dict[str, str]:
    """Returns a row's cells by name. A filled cell without a name is called `column_N`."""
    record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if len(record) == len(cells):
        return record
    for index, cell in enumerate(cells):
        has_name = index < len(names) and names[index]
        is_pandas_index = index == 0 and cell.strip().isdigit()
        if not has_name and cell.strip() and not is_pandas_index:
            record.setdefault(f"column_{index + 1}", cell)
    return record


def _has_width(cells: list[str], width: int) -> bool:
    """Returns whether a row has `width` cells, not counting blank ones after those."""
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _lines_from_header(file: LocalFile, header: Header) -> Iterator[str]:
    return itertools.islice(text_files.lines_of(file), header.line - 1, None)


def _quoted_rows(file: LocalFile, header: Header) -> NumberedRows:
    """Yields the rows that are not blank, from the header on, with quotes read as in CSV."""
    line = header.line  # on which the current row starts
    row_lines: list[str] = []
    row_size = 0

    def recorded_lines() -> Iterator[str]:
        """Feeds the CSV reader, and keeps the lines that it has taken for the current row."""
        nonlocal row_size
        for text in _lines_from_header(file, header):
            row_lines.append(text)
            row_size += len(text)
            if row_size > text_files.MAX_ROW_BYTES:
                raise _BadQuotes(
                    f"{file}, line {line}: {text_files.TOO_LONG} Is a quote left open?"
                )
            yield text

    # If a space follows each delimiter in the header, it does so in the rows too.
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(
        recorded_lines(), delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced
    )
    try:
        for cells in reader:
            if header.delimiter == "\t" and _could_be_several_rows(row_lines, header.width):
                last_line = line + len(row_lines) - 1
                raise UserError(
                    f"{file}, line {line}: A quote opens here and closes on line {last_line}, but "
                    "those lines look like rows of their own. If they are, put quotes around each "
                    "cell that has one, and double those inside. If they are one row, save the "
                    "file as CSV or JSON Lines."
                )
            if "".join(cells).strip():
                yield line, cells
            line += len(row_lines)
            row_lines.clear()
            row_size = 0
    except csv.Error as error:
        reason = str(error).replace("\t", "\\t")
        raise _BadQuotes(
            f"{file}, line {line}: {reason}. "
            "A cell that opens a quote must close it, and double those inside."
        ) from error


def _could_be_several_rows(lines: list[str], width: int) -> bool:
    """Returns whether a TSV row that spans `lines` may be several rows with stray quotes.

    Many programs write TSV without quoting, so a quote may be ordinary text.
    """
    if len(lines) == 1 or width == 1 or not _has_width(_split_at_tabs(lines[0]), width):
        return False
    for line in lines[1:]:
        is_indented_code = line.startswith("\t")
        if not is_indented_code and _has_width(_split_at_tabs(line), width):
            return True
    return False


def _split_at_tabs(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _unquoted_rows(file: LocalFile, header: Header) -> NumberedRows:
    """Yields the lines that are not blank, from the header on, with quotes read as text."""
    for line, text in enumerate(_lines_from_header(file, header), header.line):
        if text.strip():
            yield line, _split_at_tabs(text)


def _is_unquoted_tsv(file: LocalFile, header: Header) -> bool:
    """Returns whether the quotes of a TSV break the rules, while each line is a whole row."""
    if header.delimiter != "\t" or _has_valid_quotes(file, header):
        return False
    rows = _unquoted_rows(file, header)
    _, header_cells = next(rows)
    if header_cells != header.cells:
        return False
    return all(_has_width(cells, header.width) for _, cells in rows)


def _has_valid_quotes(file: LocalFile, header: Header) -> bool:
    try:
        for _ in _quoted_rows(file, header):
            pass
    except _BadQuotes:
        return False
    return True
