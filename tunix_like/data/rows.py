"""What a row and a data set are."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from tunix_like.errors import UserError, require

Row = Mapping[str, Any]


class Rows(Protocol):
    """A list of dicts, a Grain or Hugging Face data set, or what `read` returns."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Located(dict[str, Any]):
    """A row that knows where it came from."""

    def __init__(self, row: Row, where: str) -> None:
        super().__init__(row)
        self.where = where


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Puts `where` in front of the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


def as_rows(rows: Rows | Iterable[Row]) -> Rows:
    require(
        not isinstance(rows, str | Mapping) and not hasattr(rows, "__fspath__") and not hasattr(rows, "iloc"),
        f"Rows must be a sequence of dicts, not a {type(rows).__name__}. For a file, use data.read(path).",
    )
    indexed: Any = rows if hasattr(rows, "__getitem__") and hasattr(rows, "__len__") else list(rows)
    require(len(indexed), "There are no rows.")
    return indexed


def without_added_nulls(row: Row) -> dict[str, Any]:
    """Arrow gives every nested object the keys of all the others, with null values. This takes them out again."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {name: clean(value) for name, value in row.items()}
