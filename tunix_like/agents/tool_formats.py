"""Reads the tool calls out of a model's turn, in the format of each family of models.

A tool format is a function from the turn's text to a list of calls. It raises `ValueError` if a
call is malformed.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tunix_like import registry
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.errors import UserError
from tunix_like.models.hf.chat_fallbacks import probe_call
from tunix_like.models.hf.chat_template import QUESTION
from tunix_like.registry import register_tool_format
from tunix_like.rewards import user_code

_LLAMA_CALL_START = re.compile(r'\{\s*"(name|type)"')
_QWEN_CALL = re.compile(
    r"<tool_call>\s*<function=([^>]+)>(.*?)</function>\s*</tool_call>", re.DOTALL
)
_QWEN_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([^{]+)(\{.*?})<tool_call\|>", re.DOTALL)
_GEMMA_KEY = re.compile(r"([{,])([^{}\[\],:]+):")
_GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    """A model's call of a tool. It has an `id` only if the model wrote one."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


class Unquoted(str):
    """An argument from a format that doesn't say whether it is text. The tool's schema decides."""


ToolFormat = Callable[[str], list[Call]]


def _call_from_json(value: object) -> Call:
    if isinstance(value, dict):
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters", {}))
        call_id = value.get("id")
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, arguments, call_id if isinstance(call_id, str) else None)
    raise ValueError("a call is an object with a name and an object of arguments")


def _read_leading_json(text: str) -> tuple[object, str]:
    """Returns the JSON value that `text` begins with, and the text after it."""
    text = text.lstrip()
    value, end = json.JSONDecoder().raw_decode(text)
    return value, text[end:]


@register_tool_format("hermes")
def hermes(text: str) -> list[Call]:
    """Reads `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.

    Hermes, Qwen2.5 and Qwen3 write this.
    """
    calls = []
    while "<tool_call>" in text:
        _, _, after_tag = text.partition("<tool_call>")
        value, text = _read_leading_json(after_tag)
        if not text.lstrip().startswith("</tool_call>"):
            raise ValueError("</tool_call> must follow the call")
        calls.append(_call_from_json(value))
    return calls


@register_tool_format("llama3")
def llama3(text: str) -> list[Call]:
    """Reads a turn that is nothing but `{"name": ..., "parameters": {...}}`."""
    text = text.strip().removeprefix("<|python_tag|>")
    if not _LLAMA_CALL_START.match(text):
        return []
    return [_call_from_json(json.loads(text))]


@register_tool_format("mistral")
def mistral(text: str) -> list[Call]:
    """Reads `[TOOL_CALLS] [{"name": ..., "arguments": {...}}]`."""
    _, tag, after_tag = text.partition("[TOOL_CALLS]")
    if not tag:
        return []
    value, _ = _read_leading_json(after_tag)
    json_calls = value if isinstance(value, list) else [value]
    return [_call_from_json(json_call) for json_call in json_calls]


@register_tool_format("qwen3.5")
def qwen_tags(text: str) -> list[Call]:
    """Reads `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""
    matches = _QWEN_CALL.findall(text)
    if len(matches) != text.count("<tool_call>"):
        raise ValueError("a call is <tool_call><function=NAME>...</function></tool_call>")
    calls = []
    for name, body in matches:
        arguments = {key: Unquoted(value) for key, value in _QWEN_PARAMETER.findall(body)}
        calls.append(Call(name, arguments))
    return calls


@register_tool_format("gemma4")
def gemma4(text: str) -> list[Call]:
    """Reads `<|tool_call>call:NAME{key:<|"|>text<|"|>,other:1}<tool_call|>`."""
    matches = _GEMMA_CALL.findall(text)
    if len(matches) != text.count("<|tool_call>"):
        raise ValueError("a call is <|tool_call>call:NAME{...}<tool_call|>")
    return [Call(name, json.loads(_gemma_arguments_as_json(body))) for name, body in matches]


def _gemma_arguments_as_json(body: str) -> str:
    """Puts JSON's quotes around Gemma's bare keys, and in place of its quote tokens."""
    pieces = []
    for index, piece in enumerate(body.split(_GEMMA_QUOTE)):
        is_quoted = index % 2 == 1
        pieces.append(json.dumps(piece) if is_quoted else _GEMMA_KEY.sub(r'\1"\2":', piece))
    return "".join(pieces)


def detect(codec: ChatCodec) -> ToolFormat:
    """Returns the registered format that reads back a call which the model's template wrote."""
    turn = _probe_turn(codec)
    for format_name, parse in registry.tool_formats.items():
        with (
            user_code.naming_failures(f"The tool format {format_name}"),
            contextlib.suppress(ValueError),
        ):
            # A user's format may give plain tuples, with or without an id.
            names_and_arguments = [call[:2] for call in parse(turn)]
            if names_and_arguments == [("probe", {"key": "value"})]:
                return parse
    raise UserError(
        f"No known format reads this model's tool calls, which look like {turn!r}. Register one."
    )


def _probe_turn(codec: ChatCodec) -> str:
    """Returns the text that the model would write to call `probe(key="value")`."""
    message = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", "value")]}
    (rendered,) = codec.turns([QUESTION, message], None, [1])
    token_ids = codec.encode_rendered(rendered.answer).ids
    return codec.decode(token_ids[:-1], keep_control=True)  # without the token that ends the turn
