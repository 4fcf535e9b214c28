"""Brings a row that the user gave in Python to the standard layout, and notes its place."""

from collections.abc import Mapping

from tunix_like.data.layouts import standardize
from tunix_like.data.rows import LocatedRow, Rows, blaming, without_added_nulls
from tunix_like.errors import UserError


def locate(rows: Rows, index: int, where: str, system_prompt: str | None = None) -> LocatedRow:
    """Returns a row in the standard layout. Its place is `where`, unless it knows its own."""
    return located(rows[index], where, hasattr(rows, "features"), system_prompt)


def located(
    row: object, where: str, is_arrow: bool = False, system_prompt: str | None = None
) -> LocatedRow:
    """Does what `locate` does, for a row that has been read from a data set already."""
    if isinstance(row, LocatedRow):
        if not system_prompt:
            return row
        with blaming(row.where):
            standard = standardize(row, keep_prompt=True, system_prompt=system_prompt)
        return LocatedRow(standard, row.where, row.derived, row.options)

    if not isinstance(row, Mapping):
        raise UserError(f"{where} must be a dict, but is {row!r:.80}.")
    with blaming(where):
        cleaned = without_added_nulls(row) if is_arrow else row
        standard = standardize(cleaned, system_prompt=system_prompt)
    given = {*row, *(str(name).strip().lower() for name in row)}
    return LocatedRow(standard, where, derived=[name for name in standard if name not in given])
