"""The order in which a run visits its rows."""

from collections.abc import Mapping

from tunix_like.data.layouts import standardize
from tunix_like.data.rows import LocatedRow, Rows, blaming, without_added_nulls
from tunix_like.errors import UserError


def row_at(rows: Rows, index: int) -> LocatedRow:
    """Returns a row in the standard layout."""
    return locate(rows, index, f"Row {index + 1}")


def locate(rows: Rows, index: int, where: str) -> LocatedRow:
    """Returns a row in the standard layout. Its place is `where`, unless it knows its own."""
    row = rows[index]
    if isinstance(row, LocatedRow):
        return row
    if not isinstance(row, Mapping):
        raise UserError(f"{where} must be a dict, but is {row!r:.80}.")
    is_arrow = hasattr(rows, "features")
    with blaming(where):
        standard = standardize(without_added_nulls(row) if is_arrow else row)
    given = {*row, *(str(name).strip().lower() for name in row)}
    return LocatedRow(standard, where, derived=[name for name in standard if name not in given])


class Order:
    """An endless sequence of rows that holds each row once in each epoch."""

    def __init__(self, rows: Rows, seed: int, shuffle: bool) -> None:
        import grain  # It takes a second to import, which sampling need not wait for.

        indices = grain.MapDataset.range(len(rows))
        if shuffle:
            indices = indices.shuffle(seed % 2**32)
        self.rows = rows
        self._indices = indices.repeat()

    def row(self, position: int) -> LocatedRow:
        return row_at(self.rows, self._indices[position])
