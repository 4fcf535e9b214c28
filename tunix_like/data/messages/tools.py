"""Converts tool schemas and tool calls to OpenAI's form, which chat templates read."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tunix_like.data.contents import as_text
from tunix_like.data.readers.json_values import parse_if_text
from tunix_like.errors import UserError

# A JSON schema, or a Python function from which transformers makes one.
Tool = Mapping[str, Any] | Callable[..., object]

ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")


def tool_schemas(value: object) -> list[Tool]:
    """Returns the tools in a list or in JSON text, with each bare function schema wrapped."""
    tools = parse_if_text(value) if value else []
    if not isinstance(tools, list | tuple) or not all(map(_is_tool, tools)):
        raise UserError(f"'tools' must be a list of schemas, but is {value!r:.80}.")

    schemas = []
    for tool in tools:
        if callable(tool) or "function" in tool:
            schemas.append(tool)
        else:
            schemas.append({"type": "function", "function": tool})
    return schemas


def _is_tool(value: object) -> bool:
    return callable(value) or isinstance(value, Mapping)


def tool_calls(value: object) -> list[dict[str, Any]]:
    """Returns a call, or a list of them, as a list of `{"id", "type", "function"}` objects."""
    calls = value if isinstance(value, list) else [value]
    return [_standard_call(call) for call in calls]


def _standard_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise UserError(f"A tool call needs a name, but this one is {call!r:.80}.")

    arguments = {}
    for name in ARGUMENT_FIELDS:
        if function.get(name):
            # A template would quote a string of JSON a second time.
            arguments = parse_if_text(function[name])
            break

    standard: dict[str, Any] = {}
    if call.get("id"):
        standard["id"] = str(call["id"])
    standard["type"] = "function"
    standard["function"] = {"name": as_text(function["name"], "name"), "arguments": arguments}
    return standard


def add_call_ids(messages: Iterable[dict[str, Any]]) -> None:
    """Gives an id to each call and each result that has none, since some templates match by id.

    Results without an id are taken to come in the order of the calls.
    """
    unanswered_ids: list[str] = []
    for message_index, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered_ids = []
            for call_index, call in enumerate(message["tool_calls"]):
                call.setdefault("id", f"call{message_index:03d}{call_index:02d}")
                unanswered_ids.append(call["id"])
        elif message["role"] == "tool" and unanswered_ids:
            answered_id = message.setdefault("tool_call_id", unanswered_ids[0])
            unanswered_ids = [call_id for call_id in unanswered_ids if call_id != answered_id]
