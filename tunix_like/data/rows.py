"""What a row and a data set are."""

import contextlib
import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tunix_like.data import grain_datasets
from tunix_like.errors import UserError, require

Row = Mapping[str, Any]
Columns = Mapping[str, str | Sequence[str]]

MOST_NAMES_SHOWN = 20
LONGEST_NAME_SHOWN = 60
# Each of these belongs to a layout that the others don't have.
LAYOUT_COLUMNS = frozenset(
    {"prompt", "messages", "conversations", "text", "instruction", "question"}
    | {"chosen", "answer_a", "preferred_output"}
)


class Rows(Protocol):
    """A list of dicts, a Grain or Hugging Face data set, or what `read` returns."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class ReadOptions:
    """The arguments that a file was read with. A message that suggests others starts from these."""

    columns: Columns
    prompt_template: str | None
    chat: bool
    system_prompt: str | None = None

    @property
    def sets_prompt(self) -> bool:
        return bool(self.prompt_template or self.columns.get("prompt"))


class LocatedRow(dict[str, Any]):
    """A row that knows where it came from.

    Attributes:
        where: Its file and line, or its number.
        derived: The columns that its layout added to those that it was given with.
        options: How its file was read, if it came from one.
    """

    def __init__(
        self,
        row: Row,
        where: str,
        derived: Collection[str] = (),
        options: ReadOptions | None = None,
    ) -> None:
        super().__init__(row)
        self.where = where
        self.derived = derived
        self.options = options


def listing(names: Collection[Any]) -> str:
    """Returns names for a message: on one short line, and with no terminal control characters."""
    shown = [str(name)[:LONGEST_NAME_SHOWN] for name in itertools.islice(names, MOST_NAMES_SHOWN)]
    text = ", ".join(name if name.isprintable() else repr(name) for name in shown)
    return text if len(shown) == len(names) else f"{text} and {len(names) - len(shown):,} more"


def is_blank(value: Any) -> bool:
    """Returns whether a field is null, white space, [] or NaN, which all stand for nothing."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Puts `where` in front of the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


def as_rows(rows: Rows | Iterable[Row]) -> Rows:
    """Returns the user's rows with random access. An iterable is read to its end."""
    is_path_or_table = isinstance(rows, str | Mapping | os.PathLike) or hasattr(rows, "iloc")
    require(
        not is_path_or_table,
        f"Rows must be a sequence of dicts, not a {type(rows).__name__}. "
        "For a file, use data.read(path).",
    )
    indexed: Any = rows
    if grain_datasets.is_grain(rows):
        indexed = grain_datasets.with_random_access(rows)
    elif not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")):
        indexed = list(rows)
    require(len(indexed), "There are no rows.")
    return indexed


def without_added_nulls(row: Row) -> dict[str, Any]:
    """Takes out the null values that Arrow gives an object for the keys of the others.

    A null column stays, as an empty cell, unless the table holds rows of several layouts.
    """

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    if _has_columns_of_other_layouts(row):
        return clean(dict(row))
    return {name: clean(value) for name, value in row.items()}


def _has_columns_of_other_layouts(row: Row) -> bool:
    null = {str(name).strip().lower() for name, value in row.items() if value is None}
    if not null:
        return False
    names = {str(name).strip().lower() for name in row}
    is_pair_among_answers = "completion" in null and "chosen" in names
    is_among_translations = {"source", "reference"} <= null
    return is_pair_among_answers or is_among_translations or not null.isdisjoint(LAYOUT_COLUMNS)
