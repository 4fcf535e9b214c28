"""What an evaluation found for each row, and the files that it is written to."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from jaxtyping import Float

from tunix_like import digests
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import require
from tunix_like.metrics import Metrics

Record = dict[str, Any]

# A file with such a name would not open in the program that its name suggests.
OTHER_FORMATS = (".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zst")
# A spreadsheet runs a cell that starts like this, unless the cell is just a number.
FORMULA_START = re.compile(r"[\t\r]|\s*+[-+=@]")
NUMBER = re.compile(r"\s*+[-+]?[0-9]++(\.[0-9]++)?\s*+")


class RowValues(NamedTuple):
    """One metric, row by row. The metric itself is the weighted mean of the values.

    A row that was dropped or not scored has a weight of 0.
    """

    values: Float[np.ndarray, " rows"]
    weights: Float[np.ndarray, " rows"]

    @classmethod
    def empty(cls, row_count: int) -> "RowValues":
        return cls(np.zeros(row_count), np.zeros(row_count))


@dataclass
class Evaluation:
    """The result of `evaluate_answers`, `evaluate_loss` or `compare`.

    Attributes:
        metrics: The figures over all rows.
        records: A dict for each answer or, for a loss, for each row. Its "row" counts from 1.
        by_row: Each row's share of the metrics that two models can be compared on.
        rows_digest: Tells whether another evaluation was made on the same rows.
    """

    metrics: Metrics
    records: list[Record]
    by_row: dict[str, RowValues]
    rows_digest: int

    def __repr__(self) -> str:
        return f"Evaluation({len(self.records)} records, metrics={self.metrics})"

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Writes the records to a new file: as CSV if its name ends in .csv, or as JSON Lines."""
        target = prepare_results_file(path)
        is_csv = target.suffix.lower() == ".csv"
        # Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
        encoding = "utf-8-sig" if is_csv else "utf-8"
        with target.open("x", encoding=encoding, errors="backslashreplace", newline="") as file:
            if is_csv:
                _write_csv(self.records, file)
            else:
                for record in self.records:
                    print(json.dumps(record, ensure_ascii=False, default=str), file=file)
        return target


def digest_of(rows: Iterable[LocatedRow]) -> int:
    return digests.of_data([digests.of_row(row) for row in rows])


def kept_rows(losses: Evaluation) -> list[int]:
    """Returns the indices of the rows that `evaluate_loss` did not drop."""
    return [index for index, record in enumerate(losses.records) if "dropped" not in record]


def with_losses(answers: Evaluation, losses: Evaluation) -> Evaluation:
    """Joins a model's loss on some rows with its answers to those of them that were kept."""
    kept = kept_rows(losses)
    records = [record for record in losses.records if "dropped" in record]
    for answer in answers.records:
        of_row = losses.records[kept[answer["row"] - 1]]
        records.append(answer | {name: of_row[name] for name in ("row", *losses.by_row)})
    records.sort(key=lambda record: record["row"])

    by_row = {name: RowValues.empty(len(losses.records)) for name in answers.by_row}
    for name, of_kept in answers.by_row.items():
        by_row[name].values[kept] = of_kept.values
        by_row[name].weights[kept] = of_kept.weights
    metrics = losses.metrics | answers.metrics
    metrics["tokens"] += losses.metrics["tokens"]
    return Evaluation(metrics, records, by_row | losses.by_row, losses.rows_digest)


def prepare_new_file(name: str | os.PathLike[str]) -> Path:
    """Makes sure, before any slow work, that a new file can be written at this path."""
    require("://" not in str(name), f"{name} is a URL. Name a file on this machine.")
    path = Path(name).expanduser()
    require(not os.path.lexists(path), f"{path} already exists.")
    path.parent.mkdir(parents=True, exist_ok=True)
    require(os.access(path.parent, os.W_OK), f"Can't write to {path.parent}.")
    return path


def prepare_results_file(name: str | os.PathLike[str]) -> Path:
    """Makes sure that `Evaluation.write` will take this path."""
    suffix = Path(name).suffix.lower()
    require(
        suffix not in OTHER_FORMATS,
        f"Results can't be written as {suffix}. End the name of {name} in .jsonl or .csv.",
    )
    return prepare_new_file(name)


def _write_csv(records: list[Record], file: TextIO) -> None:
    lines = [_cells(record) for record in records]
    columns = list(dict.fromkeys(name for line in lines for name in line))
    writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow({name: _cell(name) for name in columns})
    writer.writerows(lines)


def _cells(record: Record) -> Record:
    """Returns a record as a line of a table, in which each function's score has a column."""
    cells: Record = {}
    for name, value in record.items():
        if name.endswith("scores"):
            cells |= {f"{name}/{function}": score for function, score in value.items()}
        else:
            cells[name] = _cell(value)
    return cells


def _cell(value: object) -> object:
    """Returns a number, or a text that no spreadsheet will take for a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = _readable(value)
    is_formula = FORMULA_START.match(text) and not NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _readable(value: object) -> str:
    """Returns a conversation with each message after its role, and any other structure as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(_is_plain_message, value)):
        return "\n".join(f"{message['role']}: {message['content']}" for message in value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_plain_message(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"role", "content"}
