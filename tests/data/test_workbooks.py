import datetime
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

import tunix_like as tl
from tunix_like.data.readers import workbooks
from tunix_like.data.readers.cell_formats import cell_text

TABLE = [["prompt", "completion"], ["007", "NA"], ['Say "é",\nplease', " b "]]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(**tables):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, table in tables.items():
        sheet = book.create_sheet(title)
        for cells in table:
            sheet.append(cells)
    book.save("a.xlsx")
    return book


def rewrite(member, pattern, replacement):
    """Changes the XML in a.xlsx, to what another program would have written."""
    with zipfile.ZipFile("a.xlsx") as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    members[member], count = re.subn(pattern, replacement, members[member])
    assert count
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)


def read(path="a.xlsx"):
    return list(tl.data.read(path))


def refused(message):
    return pytest.raises(tl.UserError, match=re.escape(message))


def test_a_sheet_with_a_title_gaps_and_a_wrong_range_gives_the_clean_rows():
    shifted = [[None, *cells] for cells in TABLE]
    workbook(Empty=[], Data=[["Exported on Monday"], [], *shifted[:2], [], shifted[0], shifted[2]])
    rewrite("xl/worksheets/sheet2.xml", '<dimension ref="[^"]*"', '<dimension ref="A1:B2"')
    assert read() == ROWS
    assert read()[1].where == "a.xlsx, sheet Data, row 7"


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "000", "007"),
        (1234, "000", "1234"),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (12345678901234, "General", "12345678901234"),
        (2.5, "0", "3"),
        (2.675, "0.00", "2.68"),
        (-3.1, "0.00", "-3.10"),
        (0.5, "0.0#", "0.5"),
        (0.256, "0.0%", "25.6%"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (0, "#,##0", "0"),
        (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (0, '0;-0;"none"', "none"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (3, '0 "e+ days"', "3 e+ days"),
        (12345.5, "0.00E+00", "12345.5"),
        (1.5, "# ?/?", "1.5"),
        (7, "@", "7"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 1, 2), "mm-dd-yy", "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 3, 4, 5), "m/d/yy h:mm", "2024-01-02 03:04"),
        (datetime.time(3, 4, 5), "h:mm:ss", "03:04:05"),
        (datetime.timedelta(hours=30, seconds=5), "[h]:mm:ss", "30:00:05"),
    ],
    ids=str,
)
def test_a_cell_is_the_text_that_it_shows(value, number_format, shown):
    assert cell_text(value, number_format) == shown


def test_formats_dates_and_merged_cells_are_read_from_the_file():
    day = datetime.date(2024, 1, 2)
    book = workbook(A=[["prompt", "answer"], ["a_x000D_\nb", 7], [None, day], ["c", None, "note"]])
    book["A"]["B2"].number_format = "000"
    book["A"].merge_cells("A2:A3")
    book.save("a.xlsx")
    assert read() == [
        {"prompt": "a\r\nb", "answer": "007"},
        {"prompt": "a\r\nb", "answer": "2024-01-02"},
        {"prompt": "c", "answer": "", "column_3": "note"},
    ]


def test_a_formula_gives_its_saved_result_and_is_refused_without_one():
    workbook(A=[["prompt", "answer"], ["a", "=6*7"]])
    cell = r'<c r="B2".*?</c>'
    for saved in ("<v/>", "<v>0</v>"):  # These are what openpyxl and XlsxWriter leave.
        rewrite(SHEET, cell, f'<c r="B2"><f>6*7</f>{saved}</c>')
        with refused("a.xlsx, sheet A, cell B2: The formula has no saved result"):
            read()
    rewrite("xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    for kind, saved in (("n", "42"), ("n", "0"), ("str", "")):
        rewrite(SHEET, cell, f'<c r="B2" t="{kind}"><f>6*7</f><v>{saved}</v></c>')
        assert read() == [{"prompt": "a", "answer": saved}]


def test_an_error_value_is_refused_only_in_a_column_that_is_read():
    workbook(A=[["prompt", "ratio"], ["a", "#DIV/0!"]], B=[["prompt"], ["#N/A"]])
    assert read("a.xlsx@A") == [{"prompt": "a", "ratio": "#DIV/0!"}]
    with refused("sheet B, cell A2: It shows #N/A."):
        read("a.xlsx@B")


def test_one_of_several_sheets_is_read_only_if_it_is_clear_which(caplog):
    workbook(Notes=[["Made by", "us"]], Data=TABLE)
    assert read() == ROWS
    assert caplog.messages == ["a.xlsx: Reading the sheet Data, and leaving out Notes."]
    workbook(Test=TABLE[:2], Train=TABLE)
    assert read() == ROWS and read("a.xlsx@test") == ROWS[:1]

    book = workbook(May=TABLE[:2], June=[TABLE[0], TABLE[2]])
    with refused("several sheets: May, June. Name one, as in 'a.xlsx@May'"):
        read()
    with refused("has no sheet 'July'. It has: May, June."):
        read("a.xlsx@July")
    assert read("a.xlsx@all") == ROWS
    book["May"].sheet_state = "hidden"
    book.active = 1
    book.save("a.xlsx")
    assert read() == ROWS[1:] and read("a.xlsx@May") == ROWS[:1]


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_SHARED_TEXT_BYTES"])
def test_a_workbook_past_a_limit_is_refused(limit, monkeypatch):
    workbook(A=TABLE)
    with zipfile.ZipFile("a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", " " * 2**21)
    monkeypatch.setattr(workbooks, limit, 2**20)
    with refused("unpack to 2.0 MiB, and the limit is 1 MiB. Save the sheet as CSV"):
        read()


def test_a_damaged_workbook_is_one_line():
    workbook(A=TABLE)
    rewrite(SHEET, "<worksheet", '<!DOCTYPE a [<!ENTITY b "c">]><worksheet')
    with refused("a.xlsx can't be read as a workbook"):
        read()
    workbook(A=TABLE)
    rewrite(SHEET, "</sheetData>.*", "")
    with refused("a.xlsx can't be read as a workbook"):
        read()
    Path("a.xlsx").write_text("prompt,completion")
    with refused("a.xlsx can't be read as a workbook (File is not a zip file)"):
        read()
