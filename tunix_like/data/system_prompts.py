"""Gives a system prompt to rows that were not read from a file with one."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from tunix_like.data import grain_datasets
from tunix_like.data.concatenation import Concatenation
from tunix_like.data.locating import locate, located
from tunix_like.data.mixing import Mix
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.errors import UserError, require

ROWS_SEARCHED_FOR_A_PROMPT = 1_000


def with_system_prompt(rows: Rows | Iterable[Row], system_prompt: str) -> Any:
    """Returns the rows, with this system message in each that has none of its own.

    A prompt that is a string becomes a user's message. Plain `text` stays as it is.
    """
    if isinstance(rows, Mix | Concatenation):
        sources = [_WithSystemPrompt(source, system_prompt) for source in rows.sources]
        return Mix(sources, rows.weights) if isinstance(rows, Mix) else Concatenation(sources)
    if grain_datasets.may_be_endless(rows):
        to_row = functools.partial(located, where="A row", system_prompt=system_prompt)
        return grain_datasets.as_grain(rows).map(to_row)
    view = _WithSystemPrompt(as_rows(rows), system_prompt)
    require_some_prompt(view)
    return view


def require_some_prompt(rows: Rows) -> None:
    """Refuses plain text throughout, in which a system prompt would have no effect."""
    first_rows = (rows[index] for index in range(len(rows)))
    try:
        for row in itertools.islice(first_rows, ROWS_SEARCHED_FOR_A_PROMPT):
            if row.get("prompt") is not None or "text" not in row:
                return
    except UserError:  # Training reports a malformed row if it gets there.
        return
    require(
        len(rows) > ROWS_SEARCHED_FOR_A_PROMPT and rows[len(rows) - 1].get("prompt") is not None,
        f"{rows[0].where}: The rows are plain text, which has no place for a system prompt. "
        """If `text` is the prompt, say so with --columns '{"prompt": "text"}'. """
        """Otherwise leave out --system_prompt, or give this source "system_prompt": "".""",
    )


class _WithSystemPrompt:
    def __init__(self, rows: Rows, system_prompt: str) -> None:
        self._rows = rows
        self._system_prompt = system_prompt

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> LocatedRow:
        index = range(len(self))[index]  # Grain's data sets never raise an IndexError.
        return locate(self._rows, index, f"Row {index + 1}", self._system_prompt)
