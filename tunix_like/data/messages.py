"""Chat messages in the spellings of OpenAI and ShareGPT, brought to the one that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from tunix_like.data.text_files import parse_json
from tunix_like.errors import UserError, require

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def as_text(value: Any, name: str) -> str:
    """A number or a truth value is text as JSON writes it."""
    require(value is not None, f"{name!r} is null.")
    require(isinstance(value, str | int | float) and value == value, f"{name!r} must be text, but is {value!r:.80}.")
    return value if isinstance(value, str) else json.dumps(value)


def conversation(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of messages, from that, from a single message, or from a table's cell that holds them as JSON."""
    value = parse_json(value) if isinstance(value, str) else value
    listed = [value] if isinstance(value, Mapping) else value
    require(
        isinstance(listed, list | tuple) and all(isinstance(item, Mapping) for item in listed),
        f"{name!r} must be a list of messages, but is {value!r:.80}.",
    )
    return _with_call_ids([_message(item) for item in listed])


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates match a result to its call by id. Results without one are taken to come in the calls' order."""
    open_ids: list[str] = []
    for i, message in enumerate(messages):
        if "tool_calls" in message:
            open_ids = [call.setdefault("id", f"call{i:03d}{j:02d}") for j, call in enumerate(message["tool_calls"])]
        elif message["role"] == "tool" and open_ids:
            message.setdefault("tool_call_id", open_ids.pop(0))
    return messages


def tool_schemas(value: Any) -> list[Any]:
    listed = parse_json(value or "[]") if isinstance(value, str) else value or []
    require(
        isinstance(listed, list | tuple) and all(callable(tool) or isinstance(tool, Mapping) for tool in listed),
        f"'tools' must be a list of schemas, but is {value!r:.80}.",
    )
    return [tool if callable(tool) or "function" in tool else {"type": "function", "function": tool} for tool in listed]


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {str(key).lower(): value for key, value in given.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    require(speaker in ROLES, f"A message's role is {speaker!r}. Known roles: {', '.join(ROLES)}.")
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        content, calls = "", content
    require(content is not None or calls, f"A message of role {speaker!r} has no content.")
    if calls:
        calls = parse_json(calls) if isinstance(calls, str) else calls
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ROLES[speaker], "content": _content("" if content is None else content), **message}


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        require(kind == "text", f"A message has a part of type {kind!r}. Only text can be trained on.")
    return "".join(as_text(part.get("text"), "text") for part in content)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise UserError(f"A tool call needs a name, but this one is {call!r:.80}.")
    arguments = function.get("arguments") or {}
    # A template would quote a string of JSON a second time.
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
