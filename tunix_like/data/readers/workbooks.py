"""Reads the sheets of an Excel workbook as tables. Every cell becomes the text that it shows."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

from tunix_like.data.readers import splits, tables
from tunix_like.data.readers.cell_formats import cell_text
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.data.readers.table_headers import HEADER_WITHIN_ROWS, Header, header_among
from tunix_like.errors import UserError, require

# openpyxl is slow to import, so its types are not named here.
Workbook = Any
Cell = Any

# Sheets are streamed. The texts that their cells share are held in memory, and the styles are held
# as objects that take many times the size of their XML.
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_SHARED_TEXT_BYTES = 128 * 2**20
MAX_STYLE_BYTES = 8 * 2**20
MAX_ROWS = 2**20  # This is Excel's own limit.

FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})""")
CHUNK_BYTES = 2**20
LONGEST_MATCH = 100

NumberedRecords = Iterator[tuple[int, dict[str, str]]]


def sheets(
    file: LocalFile, wanted: str | None, known_columns: Collection[str]
) -> Iterator[tuple[str, NumberedRecords]]:
    """Yields the place and the records of each sheet that is to be read.

    Without a `wanted` sheet, that is the only one with cells, the one that is named for training,
    or the only one whose header has a known column.
    """
    with contextlib.ExitStack() as stack:
        with _explaining_errors(file):
            book = _Book(file, stack)
            headers = {}
            for sheet in book.values.worksheets:
                if sheet.sheet_state == "visible" or sheet.title == wanted:
                    header = book.header(sheet.title, known_columns)
                    if header:
                        headers[sheet.title] = header
        require(headers, f"{file} is empty.")

        usual = [
            title
            for title, header in headers.items()
            if any(cell.strip().lower() in known_columns for cell in header.cells)
        ]
        for title in splits.choose_parts(file.name, list(headers), wanted, "sheet", usual):
            place = f"{file}, sheet {title}"
            yield place, book.records(title, place, headers[title], known_columns)


@contextlib.contextmanager
def _explaining_errors(file: LocalFile) -> Iterator[None]:
    """Reports a damaged workbook, and hides openpyxl's warnings about features that it skips."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")
            yield
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        reason, _, _ = str(error).partition("\n")
        raise UserError(
            f"{file} can't be read as a workbook ({reason:.200}). "
            "Save it again as .xlsx without a password, or as CSV."
        ) from error


class _Book:
    """An open workbook. Its files are closed with `stack`."""

    def __init__(self, file: LocalFile, stack: contextlib.ExitStack) -> None:
        self._file = file
        self._stack = stack
        self._archive = stack.enter_context(zipfile.ZipFile(file.path))
        self._require_within_limits()
        self.values = self._load(data_only=True)

    def _require_within_limits(self) -> None:
        # `zipfile` reads no more of a member than the size that the archive states.
        sizes = {member.filename: member.file_size for member in self._archive.infolist()}
        measured = [("cells", sum(sizes.values()), MAX_UNPACKED_BYTES)]
        for name, size in sizes.items():
            if "sharedstrings" in name.lower():
                measured.append(("texts", size, MAX_SHARED_TEXT_BYTES))
            elif re.search(r"(styles|workbook|_Types\]|theme\d*)\.xml|\.rels", name):
                measured.append(("styles and settings", size, MAX_STYLE_BYTES))
        for content, size, limit in measured:
            require(
                size <= limit,
                f"{self._file}: Its {content} unpack to {size / 2**20:,.1f} MiB, and the limit is "
                f"{limit // 2**20} MiB. Save the sheet as CSV, which has no limit.",
            )

    def _load(self, data_only: bool) -> Workbook:
        """Opens the workbook for streaming. With `data_only`, a formula gives its saved result."""
        import openpyxl

        binary = self._stack.enter_context(self._file.path.open("rb"))
        book = openpyxl.load_workbook(binary, read_only=True, data_only=data_only, keep_links=False)
        self._stack.callback(book.close)
        # Some programs state too small a range, which would lose rows.
        for sheet in book.worksheets:
            sheet.reset_dimensions()
        return book

    def header(self, title: str, known_columns: Collection[str]) -> Header | None:
        """Returns a sheet's header, or None if the sheet is empty."""
        rows = ((number, list(map(_text, cells))) for number, cells in self._rows(title))
        from_first_cell = itertools.dropwhile(lambda row: not "".join(row[1]).strip(), rows)
        first_rows = list(itertools.islice(from_first_cell, HEADER_WITHIN_ROWS))
        width = max((len(texts) for _, texts in first_rows), default=0)
        padded = [
            Header("", number, texts + [""] * (width - len(texts))) for number, texts in first_rows
        ]
        return header_among([padded], known_columns)

    def records(
        self, title: str, place: str, header: Header, known_columns: Collection[str]
    ) -> NumberedRecords:
        names = tables.column_names(header, f"{place}, row {header.line}")
        known = {index for index, name in enumerate(names) if name.lower() in known_columns}
        with _explaining_errors(self._file):
            for number, texts in self._texts(title, place, header.line + 1, known):
                texts += [""] * (len(names) - len(texts))
                if "".join(texts).strip() and texts != header.cells:
                    yield number, tables.named_cells(names, texts)

    def _rows(self, title: str) -> Iterator[tuple[int, tuple[Cell, ...]]]:
        for number, cells in enumerate(self.values[title].iter_rows(), 1):
            require(number <= MAX_ROWS, f"{self._file} has a row past the limit of {MAX_ROWS:,}.")
            yield number, cells

    def _texts(
        self, title: str, place: str, first_row: int, known: Collection[int]
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields the texts of each row from `first_row` on. Merged rows each get the cell's text.

        It refuses a formula without a result, and an error value in one of the `known` columns.
        """
        has_formulas, merges = self._scan(title)
        formula_rows: Iterator[tuple[Cell, ...]] = itertools.repeat(())
        if has_formulas:
            formula_rows = self._load(data_only=False)[title].iter_rows()
        has_placeholders = has_formulas and self._asks_for_calculation()

        merged: dict[int, tuple[int, str]] = {}  # A column's merged text, with its last row.
        for (number, cells), formulas in zip(self._rows(title), formula_rows, strict=False):
            if number < first_row:
                continue
            for cell, formula in zip(cells, formulas, strict=False):
                if formula.data_type == "f" and _lacks_result(cell, has_placeholders):
                    raise UserError(
                        f"{place}, cell {formula.coordinate}: The formula has no saved result. Let "
                        "a spreadsheet program calculate and save the workbook. If it is meant as "
                        "text that starts with '=', write the rows as CSV."
                    )
            for column, cell in enumerate(cells):
                if cell.data_type == "e" and column in known:
                    raise UserError(f"{place}, cell {cell.coordinate}: It shows {cell.value}.")

            texts = list(map(_text, cells))
            for column, last_row in merges.get(number, ()):
                merged[column] = last_row, texts[column] if column < len(texts) else ""
            for column, (last_row, text) in merged.items():
                if number <= last_row:
                    texts += [""] * (column + 1 - len(texts))
                    texts[column] = text
            yield number, texts

    def _scan(self, title: str) -> tuple[bool, dict[int, set[tuple[int, int]]]]:
        """Searches a sheet's XML for what openpyxl does not tell while it streams.

        Returns:
            Whether the sheet has a formula, and the column and the last row of each cell that is
            merged downwards, by its first row.
        """
        from openpyxl.utils import column_index_from_string

        has_formulas = False
        merges: dict[int, set[tuple[int, int]]] = {}
        with self._archive.open(self.values[title]._worksheet_path) as xml:
            text = b""
            while chunk := xml.read(CHUNK_BYTES):
                text = text[-LONGEST_MATCH:] + chunk
                has_formulas = has_formulas or FORMULA.search(text) is not None
                for letters, first_row, last_row in MERGED_RANGE.findall(text):
                    if int(last_row) > int(first_row):
                        column = column_index_from_string(letters.decode()) - 1
                        merges.setdefault(int(first_row), set()).add((column, int(last_row)))
        return has_formulas, merges

    def _asks_for_calculation(self) -> bool:
        """Returns whether the program that wrote the workbook left its formulas to the next one."""
        # openpyxl's own attribute is true even if the file does not have it.
        names = [name for name in self._archive.namelist() if name.endswith("workbook.xml")]
        return any(b'fullCalcOnLoad="1"' in self._archive.read(name) for name in names)


def _lacks_result(cell: Cell, has_placeholders: bool) -> bool:
    """XlsxWriter, which pandas uses, saves 0 as the result of each formula. openpyxl saves none."""
    if cell.value is None:
        return cell.data_type != "str"  # This is a formula whose result is empty text.
    return has_placeholders and cell.data_type == "n" and cell.value == 0


def _text(cell: Cell) -> str:
    if isinstance(cell.value, str):
        # XML can't hold a carriage return, so Excel writes one as "_x000D_".
        return cell.value.replace("_x000D_", "\r")
    return cell_text(cell.value, cell.number_format)
