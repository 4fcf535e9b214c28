"""Collects the columns that a method does not read by name, and finds out whether each is used."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tunix_like.data.columns import columns_flag
from tunix_like.data.contents import normalize_case_and_space, texts_in, trained_columns
from tunix_like.data.layouts.adapters import question_columns
from tunix_like.data.layouts.cells import as_structure
from tunix_like.data.layouts.names import REPLACED_PROMPT
from tunix_like.data.layouts.remapping import source_columns
from tunix_like.data.rows import MOST_NAMES_SHOWN, LocatedRow, Row, is_blank, listing
from tunix_like.data.unused_columns.names import snake_case
from tunix_like.errors import UserError

MAX_ROWS_PER_COLUMN = 100
# Thai, Chinese, Japanese and the scripts between them, many of which have no spaces to count.
UNSPACED_CHARACTER = re.compile("[\u0e00-\ud7ff]")


@dataclass
class ExtraColumn:
    """A column that the method does not read by name.

    Attributes:
        name: The column's key in the rows.
        rows: Some of the rows in which it is not blank. There is at least one.
        rows_using_it: In how many of `rows` its text is part of what the job reads.
    """

    name: str
    rows: list[LocatedRow] = field(default_factory=list)
    rows_using_it: int = 0

    @property
    def snake_name(self) -> str:
        return snake_case(self.name)

    @property
    def is_used(self) -> bool:
        return self.is_majority(self.rows_using_it)

    @functools.cached_property
    def texts(self) -> list[str]:
        """The column's text in each of `rows`."""
        return [" ".join(texts_in(row[self.name])) for row in self.rows]

    def is_majority(self, row_count: int) -> bool:
        """Returns whether `row_count` is more than half of `rows`."""
        return row_count > len(self.rows) / 2

    def is_prose(self) -> bool:
        """Returns whether the column holds sentences that differ from row to row."""
        if not all(isinstance(row[self.name], str) for row in self.rows):
            return False
        sentences = [text for text in self.texts if _is_sentence(text)]
        is_varied = len(set(self.texts)) > len(self.rows) / 10
        return is_varied and len(sentences) >= len(self.rows) / 2

    def repeats_the_row(self) -> bool:
        """Returns whether it holds the question and the answer again, as Alpaca's `text` does."""
        repeats = 0
        for row, text in zip(self.rows, self.texts, strict=True):
            if _holds_question_and_answer(text, row):
                repeats += 1
        return self.is_majority(repeats)


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 4 or len(UNSPACED_CHARACTER.findall(text)) >= 10


def _holds_question_and_answer(text: str, row: Row) -> bool:
    question = texts_in([row[name] for name in question_columns(row)])
    if not question:
        question = texts_in(row.get("prompt"))[-1:]
    answer = answer_texts(row)[-1:]
    if not question or not answer:
        return False
    return _contains_all(normalize_case_and_space(text), question + answer)


def answer_texts(row: Row) -> list[str]:
    """Returns the texts of the row's completion or, failing that, of its messages."""
    return texts_in(row.get("completion") or row.get("messages"))


def _contains_all(normalized_text: str, parts: list[str]) -> bool:
    return all(normalize_case_and_space(part) in normalized_text for part in parts)


def find_extra_columns(
    rows: Sequence[LocatedRow], method: str, used: Collection[str]
) -> list[ExtraColumn]:
    """Returns the columns that neither `method`, the user's code nor the user's options name."""
    named_by_options = set()
    if rows and rows[0].options:
        named_by_options = source_columns(rows[0].options)

    columns: dict[str, ExtraColumn] = {}
    for row in rows:
        read_names = _columns_read(row, method, used)
        read_text = None  # It is made only if a column needs it.
        for name, value in row.items():
            if name in read_names or name in named_by_options:
                continue
            if is_blank(value) or _duplicates_another_column(row, name):
                continue
            column = columns.setdefault(name, ExtraColumn(name))
            if len(column.rows) == MAX_ROWS_PER_COLUMN:
                continue
            if read_text is None:
                read_text = _normalized_text(row, read_names)
            column.rows.append(row)
            if _contains_all(read_text, texts_in(as_structure(value))):
                column.rows_using_it += 1
    return list(columns.values())


def _columns_read(row: Row, method: str, used: Collection[str]) -> set[str]:
    """Returns the columns that the job reads by name."""
    names = {*trained_columns(row, method), *used}
    if "text" not in names:
        names.add("tools")
    if method == "reward":
        names.add("margin")
    return names


def _normalized_text(row: Row, names: Collection[str]) -> str:
    """Returns all the text in the columns `names`, in a form to search in."""
    values = [value for name, value in row.items() if name in names]
    return normalize_case_and_space(" ".join(texts_in(values)))


def _duplicates_another_column(row: LocatedRow, name: str) -> bool:
    """Returns whether a layout made this column from another, or another from this one.

    Only the other column is then judged.
    """
    if name == "reward_model":
        return "answer" in row
    if name == REPLACED_PROMPT:
        return False
    if name in row.derived or (name == "messages" and "prompt" in row):
        return True
    lower_case_name = str(name).strip().lower()
    if lower_case_name != name and lower_case_name in row:
        return True
    return name == "completion" and source_of_completion(row) is not None


def source_of_completion(row: Row) -> str | None:
    """Returns the column from which a layout took the row's completion, if there is one."""
    for name in ("output", "response", "answer"):
        if name in row and row[name] is row.get("completion"):
            return name
    return None


def unused_columns_error(columns: Sequence[ExtraColumn], problem: str, remedy: str) -> UserError:
    """Returns an error that names the columns and the problem, and says how to use or drop them."""
    row = columns[0].rows[0]
    names = [column.name for column in columns]
    subject = "The column" if len(names) == 1 else "Each of the columns"
    if row.options is None:
        leave_out = "remove it from the rows."
    else:
        flag = columns_flag(row, {name: [] for name in names[:MOST_NAMES_SHOWN]})
        leave_out = f"give {flag}. (In Python, data.read takes these flags as arguments.)"
    return UserError(
        f"{row.where}: {subject} {listing(names)} {problem}. {remedy} "
        f"To train without it, {leave_out}"
    )
