"""Parses a conversation into messages with a standard `role` and a string `content`."""

from collections.abc import Mapping
from typing import Any

from tunix_like.data.contents import as_text
from tunix_like.data.messages.fields import (
    Fields,
    lower_case_fields,
    pop_reasoning,
    pop_weight,
    refuse_unknown_fields,
    weight_of_parts,
)
from tunix_like.data.messages.parts import is_part, read_parts
from tunix_like.data.messages.tools import add_call_ids, tool_calls
from tunix_like.data.readers.json_values import parse_if_text
from tunix_like.errors import UserError, require

Messages = list[dict[str, Any]]

# The standard role for each name that data sets give a speaker.
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
# OpenAI's name for a message's content, ShareGPT's, and OpenAssistant's.
CONTENT_FIELDS = ("content", "value", "text")


def conversation(value: object, name: str) -> Messages:
    """Returns new messages in the standard form.

    Args:
        value: A list of messages, a single message, or either of them as JSON text.
        name: The column that `value` came from, for errors.
    """
    parsed = parse_if_text(value)
    items = [parsed] if isinstance(parsed, Mapping) else parsed
    if not isinstance(items, list | tuple) or not all(isinstance(item, Mapping) for item in items):
        raise UserError(f"{name!r} must be a list of messages, but is {parsed!r:.80}.")
    messages = [_standard_message(item) for item in items]
    add_call_ids(messages)
    return messages


def _standard_message(original: Mapping[str, Any]) -> dict[str, Any]:
    """Renames or refuses each field that changes the message's meaning, and keeps the others."""
    fields = lower_case_fields(original)
    speaker = _pop_speaker(fields)
    role = ROLES[speaker]
    content, calls = _pop_content_and_calls(fields, speaker)
    if isinstance(content, list) or is_part(content):
        content = _text_of_parts(content, fields, role)
    message: dict[str, Any] = {"role": role, "content": as_text(content, "content")}
    if not fields and not calls:
        return message

    if "tool_call_id" in fields:
        fields["tool_call_id"] = str(fields["tool_call_id"])
    if calls:
        calls = parse_if_text(calls)
        message["tool_calls"] = tool_calls(calls)
    reasoning = pop_reasoning(fields)
    if reasoning:
        message["reasoning_content"] = reasoning

    if role != "assistant":
        if calls or reasoning:
            misplaced = "tool calls" if calls else "reasoning"
            raise UserError(
                f"A message of role {speaker!r} has {misplaced}, which only the assistant's can."
            )
        # torchtune writes `masked: false` on every message, which is no request to train on it.
        fields.pop("masked", None)

    weight = pop_weight(fields)
    if weight is not None:
        message["weight"] = weight
    refuse_unknown_fields(fields, has_reasoning=bool(reasoning))
    return message | fields


def _pop_speaker(fields: Fields) -> str:
    """Removes the message's role from `fields`, and returns it as a key of `ROLES`."""
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"A message's role is {speaker!r}. Known roles: {', '.join(ROLES)}.")
    return speaker


def _pop_content_and_calls(fields: Fields, speaker: str) -> tuple[object, object]:
    """Removes the content and the tool calls from `fields`, and returns both unparsed."""
    content = fields.pop(next((name for name in CONTENT_FIELDS if name in fields), "content"), None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":  # ShareGPT writes a call as the content of a turn of its own.
        calls = content
        content = ""

    # OpenAI keeps the text of a refusal apart from that of an answer.
    refusal = fields.pop("refusal", None)
    if refusal:
        require(not content, "A message has both 'content' and a 'refusal'. Keep one of them.")
        content = refusal

    if content is None:
        require(calls, f"A message of role {speaker!r} has no content.")
        content = ""
    return content, calls


def _text_of_parts(content: Any, fields: Fields, role: str) -> str:
    """Returns the text of typed parts, and moves their reasoning and weight into `fields`."""
    parts = read_parts(content if isinstance(content, list) else [content])
    if parts.reasoning:
        if pop_reasoning(fields) not in ("", parts.reasoning):
            raise UserError("A message's reasoning and its parts' differ. Keep one of them.")
        fields["reasoning_content"] = parts.reasoning
    _inherit_weight_of_parts(fields, parts.other_fields, role)
    return parts.text


def _inherit_weight_of_parts(fields: Fields, parts: list[Mapping[str, Any]], role: str) -> None:
    """Sets `fields["weight"]` to the weight that the content's parts give, if they give one."""
    parts_weight = weight_of_parts(parts, role)
    if parts_weight is None:
        return
    message_weight = pop_weight(fields)
    if message_weight == 0 and parts_weight == 1:
        raise UserError("A message is marked as not trained on, but its parts as trained on.")
    fields["weight"] = parts_weight
