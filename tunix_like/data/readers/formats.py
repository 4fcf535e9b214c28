"""Parses one file into records, choosing the parser by the file's suffix."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from tunix_like.data.readers import arrow_files, json_files, tables, text_files, workbooks
from tunix_like.data.readers.json_lines import JsonLines, Spool
from tunix_like.data.readers.local_files import LocalFile, format_suffix
from tunix_like.errors import UserError, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow", ".txt")
FORMATS = ".jsonl, .json, .csv, .tsv, .xlsx, .parquet, .arrow and .txt, each also as .gz or .zst"
REMEDIES = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar"], "Unpack it, and give the folder."),
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], "Save it as .xlsx or .csv."),
}


def is_known_format(name: str) -> bool:
    return format_suffix(name) in SUFFIXES


def require_known_format(name: str) -> None:
    remedy = REMEDIES.get(format_suffix(name), f"Files that can be read: {FORMATS}.")
    require(is_known_format(name), f"{name} is not of a known kind. {remedy}")


def parse(
    file: LocalFile, part: str | None, known_columns: Collection[str], spool: Spool, is_shard: bool
) -> list[JsonLines]:
    """Returns the records of a file. A workbook has those of each sheet apart.

    Args:
        file: A file of a known format.
        part: The sheet or the list that the user named.
        known_columns: Names by which the header of a table is recognised.
        spool: Where the records go that can't be read in place.
        is_shard: Whether it is one of several files.
    """
    if is_shard and not file.path.stat().st_size:
        return []  # Spark writes a file for each partition, even an empty one.
    if file.suffix in JSON_SUFFIXES:
        return [json_files.open_json(file, part, known_columns, spool, keep_open=not is_shard)]
    if file.suffix in WORKBOOK_SUFFIXES:
        sheets = workbooks.sheets(file, part, known_columns)
        return [JsonLines.spool(records, spool, name, "row") for name, records in sheets]

    require(part is None, f"{file} has no splits or sheets. Leave out @{part}.")
    if file.suffix in (".csv", ".tsv"):
        return [JsonLines.spool(tables.records(file, known_columns), spool, file.name, "line")]
    if file.suffix == ".txt":
        return [JsonLines.spool(aligned_lines({"text": file}), spool, file.name, "line")]
    return [JsonLines.spool(enumerate(arrow_files.records(file), 1), spool, file.name, "row")]


def aligned_lines(files: Mapping[str, LocalFile]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each line's number, and a record with that line of every file.

    A line that is blank in all the files is skipped.
    """
    readers = [text_files.lines_of(file) for file in files.values()]
    for number, lines in enumerate(itertools.zip_longest(*readers, fillvalue=""), 1):
        record = {column: line.strip() for column, line in zip(files, lines, strict=True)}
        blank_columns = [column for column, text in record.items() if not text]
        if not blank_columns:
            yield number, record
        elif len(blank_columns) < len(files):
            raise UserError(
                f"The files are not aligned: line {number} is blank or missing in "
                f"{files[blank_columns[0]]}, but not in all."
            )
