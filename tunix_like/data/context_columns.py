"""Columns that hold what comes before the user's message: the system text, tools, and earlier exchanges."""

from collections.abc import Mapping
from typing import Any

from tunix_like.data.cells import as_messages, as_structure, is_messages
from tunix_like.data.formatted import is_formatted
from tunix_like.data.messages import conversation
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError

Messages = list[dict[str, Any]]

SYSTEM_COLUMNS = (
    "system",
    "system_prompt",
    "system prompt",
    "systemprompt",
    "sys_prompt",
    "system_message",
    "system message",
    "system_instruction",
)


def system_text(row: Row) -> str | None:
    """The row's system text: empty if its column is blank, and None if it has no such column."""
    texts = {
        name: text
        for name in SYSTEM_COLUMNS
        if name in row and (text := _text_of(row[name], name)) is not None
    }
    if not texts:
        return None
    given = {name: text for name, text in texts.items() if text}
    if len({text.strip() for text in given.values()}) > 1:
        first, second = list(given)[:2]
        raise UserError(
            f"{first!r} and {second!r} hold different system texts. {_how_to_leave_out(second)}"
        )
    return next(iter(given.values()), "")


def _text_of(value: Any, name: str) -> str | None:
    """It may be text, a message, or a list of parts. Anything else is some other column of the same name."""
    value = as_messages(value, name)
    if is_blank(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(
        isinstance(part, Mapping) and "type" in part for part in value
    ):
        value = {"role": "system", "content": value}
    if is_messages(value):
        return "\n\n".join(message["content"] for message in conversation(value, name))
    return None


def with_system(messages: Messages, text: str, row: Row) -> Messages:
    """The messages, opened by the system text unless they have it already."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if is_blank(messages[0]["content"]):
        return [messages[0] | {"content": text}, *messages[1:]]
    if " ".join(text.split()) in " ".join(messages[0]["content"].split()):
        return messages
    name = next(name for name in SYSTEM_COLUMNS if not is_blank(row.get(name)))
    raise UserError(
        f"The column {name!r} and the system message hold different texts. {_how_to_leave_out(name)}"
    )


def _how_to_leave_out(name: str) -> str:
    return f"""Remove one of them from the rows, or add "{name}": [] to --columns to leave that one out."""


def history_of(row: Row) -> Messages | None:
    """The exchanges in `history`, which holds [user, assistant] pairs or messages. None if it holds anything else."""
    history = as_structure(row.get("history"))
    if is_blank(history):
        return []
    if is_messages(history):
        return conversation(history, "history")
    if not isinstance(history, list | tuple) or not all(map(_is_exchange, history)):
        return None
    return [
        {"role": role, "content": text}
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _is_exchange(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and all(isinstance(text, str) for text in value)
    )


def ask(row: Row, text: str) -> Messages:
    """The row's earlier exchanges, and then `text` from the user."""
    history = history_of(row)
    if history is None:
        raise UserError("'history' must be a list of messages, or of [user, assistant] pairs.")
    return [*history, {"role": "user", "content": text}]


def needs_chat(row: Row, system: str | None) -> bool:
    """Whether the row has context that only messages have a place for.

    A blank system or tools column counts too, so that all the rows of a table get the same form. A prompt that a
    template has already formatted stays a string.
    """
    has_context = system is not None or "tools" in row or bool(history_of(row))
    return has_context and not is_formatted(row.get("prompt") or row.get("chosen"))


def check_written_out(row: Row, system: str | None) -> None:
    """A prompt that stays a string must hold the row's context, since nothing else shows that to the model."""
    context = {
        "history": [message["content"] for message in history_of(row) or []],
        "tools": [
            str(tool["function"].get("name", ""))
            for tool in row.get("tools", ())
            if _is_schema(tool)
        ],
    }
    if system:
        context[next(name for name in SYSTEM_COLUMNS if not is_blank(row.get(name)))] = [system]
    for name, texts in context.items():
        written = " ".join(row["prompt"].split()) if texts else ""
        if not all(" ".join(text.split()) in written for text in texts):
            raise UserError(
                f"The prompt is already formatted by a template, but lacks what the column {name!r} holds. Write that "
                f"""into the prompt, give the prompt as plain text, or add "{name}": [] to --columns to leave it out."""
            )


def _is_schema(tool: Any) -> bool:
    return isinstance(tool, Mapping) and isinstance(tool["function"], Mapping)
