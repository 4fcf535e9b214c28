"""Runs the steps that bring one row to the standard layout."""

import re
from collections.abc import Mapping
from typing import Any

from tunix_like.data.layouts import context_columns
from tunix_like.data.layouts.adapters import ADAPTERS
from tunix_like.data.layouts.cells import as_messages, as_structure, is_messages
from tunix_like.data.layouts.implied_prompts import split_off_prompt
from tunix_like.data.layouts.names import ANSWER_COLUMNS, KNOWN_COLUMNS
from tunix_like.data.messages import conversation
from tunix_like.data.messages.fields import TRAINED_IF_TRUE, TRUTH_VALUES
from tunix_like.data.messages.tools import tool_schemas
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError

MEDIA_COLUMN = re.compile(r"(image|audio|video)s?(_?\d+)?|pixel_values")


def standardize(
    original: Row, chat: bool = False, keep_prompt: bool = False, system_prompt: str | None = None
) -> dict[str, Any]:
    """Returns a copy of a row in the standard layout.

    Args:
        original: A row in any known layout. It is not changed.
        chat: Whether a prompt that is a string becomes a user's message.
        keep_prompt: Whether a string prompt is kept even beside `messages`, because the user made
            it with `columns` or `prompt_template`.
        system_prompt: The system message of a row that has none of its own.
    """
    row = _with_lower_case_names(original)
    for adapt in ADAPTERS:
        adapt(row)
    _parse_standard_columns(row)
    if row.get("messages"):
        _move_mask_into_messages(row)
        _find_answer_to_last_message(row)

    system = context_columns.system_text(row)
    chat = chat or context_columns.needs_chat(row, system_prompt or system)
    split_off_prompt(row, chat, keep_prompt)
    if isinstance(row.get("prompt"), str):
        if chat:
            row["prompt"] = context_columns.chat_prompt(row, row["prompt"])
        else:
            context_columns.require_context_in_prompt(row, system)
            if system_prompt and not system and not row.get("messages"):
                context_columns.require_system_prompt_in(row["prompt"], system_prompt)

    for name in ("messages", "prompt"):
        if isinstance(row.get(name), list) and row[name]:
            if system:
                row[name] = context_columns.with_system_message(row[name], system, row)
            elif system_prompt:
                row[name] = context_columns.with_default_system_message(row[name], system_prompt)
    return row


def _with_lower_case_names(original: Row) -> dict[str, Any]:
    """Returns a copy that also has each known column under its lower-case name. Refuses media."""
    row = dict(original)
    for key, value in original.items():
        if not isinstance(key, str):
            continue
        name = key.strip().lower()
        if name in KNOWN_COLUMNS:
            row.setdefault(name, value)
        elif MEDIA_COLUMN.fullmatch(name) and not is_blank(as_structure(value)):
            raise UserError(
                f"The row has an image, audio or video in {name!r}. Only text can be trained on. "
                "If the text stands without it, remove that column from the rows, "
                f'or add "{name}": [] to --columns.'
            )
    return row


def _parse_standard_columns(row: dict[str, Any]) -> None:
    """Converts the messages, tools and votes in the standard columns to their standard form."""
    if row.get("messages") is not None:
        messages = as_structure(as_messages(row["messages"], "messages"))
        row["messages"] = [] if is_blank(messages) else conversation(messages, "messages")

    for name in ("prompt", *ANSWER_COLUMNS):
        if name in row:
            value = as_messages(row[name], name)
            if isinstance(value, list | tuple | Mapping):
                row[name] = conversation(value, name)

    if "tools" in row:
        tools = as_structure(row["tools"])
        if isinstance(tools, str) and not is_blank(tools):
            raise UserError(
                f"The column 'tools' must hold a list of schemas in JSON, but is {tools!r:.60}. "
                'If it means something else, rename it, or add "tools": [] to --columns to leave '
                "it out."
            )
        row["tools"] = [] if is_blank(tools) else tool_schemas(tools)

    if "winner" in row and "answer_a" in row:
        row["winner"] = as_structure(row["winner"])


def _move_mask_into_messages(row: dict[str, Any]) -> None:
    """Turns a column such as `loss_mask`, with a 0 or 1 for each message, into their weights."""
    messages = row["messages"]
    for name in TRAINED_IF_TRUE:
        marks = as_structure(row.get(name))
        if not isinstance(marks, list | tuple) or len(marks) != len(messages):
            continue
        mask = [TRUTH_VALUES.get(str(mark).lower()) for mark in marks]
        if None in mask:
            continue
        for message, is_trained in zip(messages, mask, strict=True):
            if is_trained:
                message.setdefault("weight", 1)
            else:
                message["weight"] = 0
        del row[name]


def _find_answer_to_last_message(row: dict[str, Any]) -> None:
    """Makes `response` or `output` the completion, if the messages end in a question."""
    if row["messages"][-1]["role"] == "assistant":
        return
    for name in ("response", "output"):
        if is_blank(row.get(name)):
            continue
        if any(not is_blank(row.get(column)) for column in ANSWER_COLUMNS):
            return
        answer = as_messages(row[name], name)
        if is_messages(answer):
            row["completion"] = conversation(answer, name)
        elif not isinstance(answer, list | Mapping):
            row["completion"] = answer
