"""The order in which a run visits its rows."""

from collections.abc import Mapping

from tunix_like.data.layouts import standardize
from tunix_like.data.rows import LocatedRow, Rows, blaming, without_added_nulls
from tunix_like.errors import UserError


def row_at(rows: Rows, index: int) -> LocatedRow:
    """A row in the standard layout."""
    return locate(rows, index, f"Row {index + 1}")


def locate(rows: Rows, index: int, where: str) -> LocatedRow:
    """A row in the standard layout, whose place is `where` unless it knows its file and line."""
    row = rows[index]
    if isinstance(row, LocatedRow):
        return row
    if not isinstance(row, Mapping):
        raise UserError(f"{where} must be a dict, but is {row!r:.80}.")
    with blaming(where):
        standard = standardize(without_added_nulls(row) if hasattr(rows, "features") else row)
    given = {str(name).strip().lower() for name in row}
    return LocatedRow(
        standard, where, [name for name in standard if name not in row and name not in given]
    )


class Order:
    """An endless stream of rows that holds each row once an epoch."""

    def __init__(self, rows: Rows, seed: int, shuffle: bool) -> None:
        import grain  # takes a second, which sampling need not wait for

        indices = grain.MapDataset.range(len(rows))
        self.rows, self._indices = (
            rows,
            (indices.shuffle(seed % 2**32) if shuffle else indices).repeat(),
        )

    def row(self, position: int) -> LocatedRow:
        return row_at(self.rows, self._indices[position])
