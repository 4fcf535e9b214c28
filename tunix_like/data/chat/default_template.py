"""Gives a base model the default chat template, but only once it meets conversations."""

import contextlib
import copy
from collections.abc import Iterable

from tunix_like.data.order import row_at
from tunix_like.data.rows import Row, Rows
from tunix_like.errors import UserError
from tunix_like.models import notices
from tunix_like.models.hf import template_choice
from tunix_like.models.hf.folder import Tokenizer

ROWS_SEARCHED = 128
# The columns of the standard layout that hold either a text or a list of messages.
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected", "answer_a", "answer_b")
NOTICE = (
    "The model has no chat template, so it gets the default one: '### User:' and '### Assistant:' "
    "head the turns, and {eos} ends an answer. --chat_template (chat_template=) names another."
)


def set_if_needed(tokenizer: Tokenizer, *data_sets: Rows | None) -> None:
    """Sets the default template, in place, if the tokenizer has none and rows hold messages.

    The rows that are looked at are spread evenly, so every host and every rerun decides alike.
    """
    if tokenizer.chat_template:
        return
    if any(_has_messages(row) for rows in data_sets if rows for row in _spread(rows)):
        _set_and_say_so(tokenizer)


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a copy of the tokenizer with the default template, for what trains nothing."""
    tokenizer = copy.copy(tokenizer)
    _set_and_say_so(tokenizer)
    return tokenizer


def _set_and_say_so(tokenizer: Tokenizer) -> None:
    template_choice.set_default(tokenizer)
    notices.say(NOTICE.format(eos=tokenizer.eos_token))


def _spread(rows: Rows) -> Iterable[Row]:
    last = len(rows) - 1
    for index in sorted({last * i // (ROWS_SEARCHED - 1) for i in range(ROWS_SEARCHED)}):
        with contextlib.suppress(UserError):  # Whatever uses a bad row reports it.
            yield row_at(rows, index)


def _has_messages(row: Row) -> bool:
    values = [row.get(name) for name in MESSAGE_COLUMNS]
    return any(isinstance(value, list) and value and isinstance(value[0], dict) for value in values)
