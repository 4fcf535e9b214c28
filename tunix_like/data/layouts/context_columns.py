"""Reads the columns that precede the user's message: the system text, `tools` and `history`."""

from collections.abc import Mapping

from tunix_like.data.contents import normalize_space
from tunix_like.data.layouts.cells import as_messages, as_structure, is_messages
from tunix_like.data.layouts.formatted import is_formatted
from tunix_like.data.layouts.names import SYSTEM_COLUMNS
from tunix_like.data.messages import Messages, conversation
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError


def system_text(row: Row) -> str | None:
    """Returns the row's system text: "" if its column is blank, and None if it has no column."""
    has_column = False
    texts = {}
    for name in SYSTEM_COLUMNS:
        text = _parse_system_cell(row[name], name) if name in row else None
        if text is not None:
            has_column = True
        if text:
            texts[name] = text
    if not has_column:
        return None

    if len({text.strip() for text in texts.values()}) > 1:
        first, second = list(texts)[:2]
        raise UserError(
            f"{first!r} and {second!r} hold different system texts. {_how_to_leave_out(second)}"
        )
    return next(iter(texts.values()), "")


def _parse_system_cell(cell: object, name: str) -> str | None:
    """Returns the text of a string, a message or a list of typed parts.

    For any other value it returns None: that is an unrelated column with the same name.
    """
    value = as_messages(cell, name)
    if is_blank(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_content_part, value)):
        value = {"role": "system", "content": value}
    if is_messages(value):
        return "\n\n".join(message["content"] for message in conversation(value, name))
    return None


def _is_content_part(value: object) -> bool:
    return isinstance(value, Mapping) and "type" in value


def with_system_message(messages: Messages, system: str, row: Row) -> Messages:
    """Returns `messages` with the row's system text at their start, unless it is there already."""
    first = messages[0]
    if first["role"] != "system" or is_blank(first["content"]):
        return with_default_system_message(messages, system)
    if normalize_space(system) in normalize_space(first["content"]):
        return messages
    name = _system_column(row)
    raise UserError(
        f"The column {name!r} and the system message hold different texts. "
        f"{_how_to_leave_out(name)}"
    )


def with_default_system_message(messages: Messages, system: str) -> Messages:
    """Returns `messages` with this system text at their start, unless they have their own."""
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return [first | {"content": system}, *messages[1:]] if is_blank(first["content"]) else messages


def require_system_prompt_in(formatted_prompt: str, system_prompt: str) -> None:
    if normalize_space(system_prompt) not in normalize_space(formatted_prompt):
        raise UserError(
            "The prompt is already formatted by a template, so --system_prompt can't be added to "
            "it. Write that text into the prompt, or give the prompt as plain text."
        )


def _system_column(row: Row) -> str:
    """Returns the name of the column that holds the system text, in a row that has one."""
    return next(name for name in SYSTEM_COLUMNS if not is_blank(row.get(name)))


def _how_to_leave_out(name: str) -> str:
    return (
        f'Remove one of them from the rows, or add "{name}": [] to --columns to leave that one out.'
    )


def chat_prompt(row: Row, question: str) -> Messages:
    """Returns the row's history, followed by `question` as the user's message."""
    history = _history(row)
    if history is None:
        raise UserError("'history' must be a list of messages, or of [user, assistant] pairs.")
    return [*history, {"role": "user", "content": question}]


def _history(row: Row) -> Messages | None:
    """Returns `history` as messages, or None if it holds neither messages nor pairs of texts."""
    history = as_structure(row.get("history"))
    if is_blank(history):
        return []
    if is_messages(history):
        return conversation(history, "history")
    if not isinstance(history, list | tuple) or not all(map(_is_pair_of_texts, history)):
        return None

    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _is_pair_of_texts(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return len(value) == 2 and all(isinstance(text, str) for text in value)


def needs_chat(row: Row, system: str | None) -> bool:
    """Returns whether the row has context that only a list of messages has a place for.

    A blank system or tools column counts too, so that all the rows of a table get the same form.
    A prompt that a template has already formatted stays a string.
    """
    has_context = system is not None or "tools" in row or bool(_history(row))
    return has_context and not is_formatted(row.get("prompt") or row.get("chosen"))


def require_context_in_prompt(row: Row, system: str | None) -> None:
    """Refuses a string prompt that lacks the row's context, which the model would never see."""
    texts_by_column = {
        "history": [message["content"] for message in _history(row) or []],
        "tools": _tool_names(row),
    }
    if system:
        texts_by_column[_system_column(row)] = [system]

    for name, texts in texts_by_column.items():
        if not texts:
            continue
        prompt = normalize_space(row["prompt"])
        if not all(normalize_space(text) in prompt for text in texts):
            raise UserError(
                f"The prompt is already formatted by a template, but lacks what the column {name!r}"
                " holds. Write that into the prompt, give the prompt as plain text, "
                f'or add "{name}": [] to --columns to leave it out.'
            )


def _tool_names(row: Row) -> list[str]:
    """Returns the names of the tools that the row gives as schemas."""
    names = []
    for tool in row.get("tools", ()):
        if isinstance(tool, Mapping) and isinstance(tool["function"], Mapping):
            names.append(str(tool["function"].get("name", "")))
    return names
