"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from tunix_like.data import text_files
from tunix_like.errors import UserError, require

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20


def records(path: Path, known_names: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the number of its first line."""
    csv.field_size_limit(text_files.MAX_ROW_BYTES)
    delimiter, header_line, header = _find_header(path, known_names)
    names = [name.strip() for name in header]
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # so the rows will be too
    repeated = [name for name in names if name and names.count(name) > 1]
    require(not repeated, f"{path}, line {header_line}: The column {repeated[:1]} stands twice.")
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in _parse(path, delimiter, header_line, spaced):
        if line == header_line or cells in (header, names):
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{path}, line {line}: The row has {len(cells)} cells, but the header has {width}. "
                f"A cell that holds {delimiter!r} or a line break needs quotes around it."
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _parse(path: Path, delimiter: str, first_line: int, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(text_files.lines_of(path), first_line - 1, None),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=spaced,
    )
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell that opens a quote must close it, and double those inside."
        ) from error


def _find_header(path: Path, known_names: Collection[str]) -> tuple[str, int, list[str]]:
    """The first row with the most known column names in it. Failing that, the first that is as full as any."""
    candidates = []
    for delimiter in sorted(DELIMITERS, key=lambda d: d != ("\t" if path.suffix.lower() == ".tsv" else ",")):
        rows: list[tuple[int, list[str]]] = []
        with contextlib.suppress(csv.Error):
            reader, line = csv.reader(text_files.lines_of(path), delimiter=delimiter), 1
            for cells in itertools.islice(reader, HEADER_WITHIN):
                rows.append((line, cells))
                line = reader.line_num + 1
        for i, (line, cells) in enumerate(rows):
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            known = sum(name in known_names for name in names)
            alike = sum(len(other) == len(cells) for _, other in rows[i:]) if len(names) > 1 else 0
            if names:
                candidates.append(((known, alike, -line), delimiter, line, cells))
    require(candidates, f"{path} is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]
