"""Reads the user's files as rows in the standard layout."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tunix_like.data.layouts import standardize
from tunix_like.data.layouts.names import KNOWN_COLUMNS
from tunix_like.data.layouts.remapping import remap, source_columns
from tunix_like.data.readers.files import FileRecords, PathLike, explaining_os_errors
from tunix_like.data.readers.hub import HUB_PREFIX, HubRecords
from tunix_like.data.readers.json_values import check_nesting
from tunix_like.data.readers.records import Records
from tunix_like.data.rows import Columns, LocatedRow, ReadOptions, blaming
from tunix_like.errors import UserError, require

if TYPE_CHECKING:
    import grain


def read(
    path: PathLike | Mapping[str, PathLike],
    *,
    columns: Columns | None = None,
    prompt_template: str | None = None,
    chat: bool = False,
) -> "grain.MapDataset":
    """Returns a data set with random access, whose rows are parsed when they are used.

    It can be pickled, as Grain's worker processes need. A copy reads the same files again.

    Args:
        path: A file; `hf:NAME[:CONFIG][@SPLIT]` for a hub data set; or aligned text files by
            column name, such as `{"source": "en.txt", "reference": "de.txt"}`.
        columns: `{new name: column}`. "a.b" and "a.0" look inside a column, and a list gathers
            several columns. An empty list, as in `{"category": []}`, leaves that column out.
        prompt_template: Makes the prompt from columns, as in "Translate into German: {source}".
        chat: Whether a prompt that is a string becomes a user's message, and so goes through the
            chat template.
    """
    import grain  # Importing it takes a second, which sampling need not wait for.

    columns = {name.strip().lower(): source for name, source in (columns or {}).items()}
    options = ReadOptions(columns, prompt_template, chat)

    records: Records
    with explaining_os_errors(path):
        if str(path).startswith(HUB_PREFIX):
            records = HubRecords(str(path))
        else:
            records = FileRecords(path, KNOWN_COLUMNS | source_columns(options))
    require(len(records), f"{path} has no rows.")

    rows = _StandardRows(records, options)
    rows[0]  # Parsing one row now refuses a file of the wrong kind at once.
    return grain.MapDataset.source(rows)


class _StandardRows:
    """A view of records as rows in the standard layout."""

    def __init__(self, records: Records, options: ReadOptions) -> None:
        self._records = records
        self._options = options

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> LocatedRow:
        where, record = self._records[index]
        options = self._options
        with blaming(where):
            if not isinstance(record, dict):
                raise UserError(
                    f"A row must be an object with named columns, but this is {record!r:.60}."
                )
            check_nesting(record)
            remapped = remap(record, options)
            row = standardize(remapped, options.chat, keep_prompt=options.sets_prompt)
        derived = row.keys() - remapped.keys()
        return LocatedRow(row, where, derived, options)
