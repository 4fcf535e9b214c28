"""Reads the user's files as rows in the standard layout."""

import functools
from collections.abc import Mapping
from typing import Any

from tunix_like.data.layouts import standardize
from tunix_like.data.layouts.names import KNOWN_COLUMNS
from tunix_like.data.layouts.remapping import remap, source_columns
from tunix_like.data.readers import hub
from tunix_like.data.readers.files import FileRecords, PathLike, explaining_os_errors
from tunix_like.data.readers.json_values import check_nesting
from tunix_like.data.readers.records import Record, Records
from tunix_like.data.rows import Columns, LocatedRow, ReadOptions, blaming
from tunix_like.data.system_prompts import require_some_prompt
from tunix_like.errors import UserError, require


def read(
    path: PathLike | Mapping[str, PathLike],
    *,
    columns: Columns | None = None,
    prompt_template: str | None = None,
    chat: bool = False,
    system_prompt: str | None = None,
    streaming: bool = False,
) -> Any:
    """Returns a Grain `MapDataset`, whose rows are parsed when they are used.

    It can be pickled, as Grain's worker processes need. A copy reads the same files again.

    Args:
        path: A file, a folder or a glob, on disk or at `gs://`, where a last `@NAME` picks a split
            or a sheet; `hf:NAME[:CONFIG][@SPLIT]` for a hub data set; or aligned text files by
            column name, such as `{"source": "en.txt", "reference": "de.txt"}`.
        columns: `{new name: column}`. "a.b" and "a.0" look inside a column, and a list gathers
            several columns. An empty list, as in `{"category": []}`, leaves that column out.
        prompt_template: Makes the prompt from columns, as in "Translate into German: {source}".
        chat: Whether a prompt that is a string becomes a user's message, and so goes through the
            chat template.
        system_prompt: The system message of each row that has none of its own. A prompt that is a
            string then becomes a user's message.
        streaming: Whether a hub data set is read as it is used, and not downloaded first. The
            result is then an `IterDataset`, unless the split is cut short as in `@train[:10000]`.
    """
    import grain  # Importing it takes a second, which sampling need not wait for.

    columns = {name.strip().lower(): source for name, source in (columns or {}).items()}
    options = ReadOptions(columns, prompt_template, chat, system_prompt)
    name = str(path)
    is_hub = name.startswith(hub.HUB_PREFIX)
    require(
        is_hub or not streaming,
        f"Only a hub data set (hf:NAME) is streamed. {path} is never held in memory anyway.",
    )
    if streaming and not hub.names_first_rows(name):
        from tunix_like.data.streams import HubStream  # It imports Grain.

        to_row = functools.partial(_standard_row, options)
        return HubStream(hub.load(name, streaming=True), name, to_row)

    records: Records
    with explaining_os_errors(path):
        if is_hub:
            records = hub.StreamedRecords(name) if streaming else hub.HubRecords(name)
        else:
            records = FileRecords(path, KNOWN_COLUMNS | source_columns(options))
    require(len(records), f"{path} has no rows.")

    rows = _StandardRows(records, options)
    rows[0]  # Parsing one row now refuses a file of the wrong kind at once.
    if system_prompt:
        require_some_prompt(rows)
    return grain.MapDataset.source(rows)


class _StandardRows:
    """A view of records as rows in the standard layout."""

    def __init__(self, records: Records, options: ReadOptions) -> None:
        self._records = records
        self._options = options

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> LocatedRow:
        return _standard_row(self._options, self._records[index])


def _standard_row(options: ReadOptions, record: Record) -> LocatedRow:
    where, value = record
    with blaming(where):
        if not isinstance(value, dict):
            raise UserError(
                f"A row must be an object with named columns, but this is {value!r:.60}."
            )
        check_nesting(value)
        remapped = remap(value, options)
        row = standardize(remapped, options.chat, options.sets_prompt, options.system_prompt)
    derived = row.keys() - remapped.keys()
    return LocatedRow(row, where, derived, options)
