"""Reads tool calls out of a model's turn. A format gives a list of calls, and raises ValueError on a malformed one."""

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


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class Unquoted(str):
    """An argument from a format that doesn't say whether it is text. The tool's schema decides."""


Format = Callable[[str], list[Call]]


def _call(value: Any) -> Call:
    arguments = (
        value.get("arguments", value.get("parameters", {})) if isinstance(value, dict) else None
    )
    if not isinstance(arguments, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call is an object with a name and an object of arguments")
    return Call(value["name"], arguments, value["id"] if isinstance(value.get("id"), str) else None)


def _json_at(text: str, start: int) -> tuple[Any, str]:
    """The value that starts there, and the text after it."""
    rest = text[start:].lstrip()
    value, end = json.JSONDecoder().raw_decode(rest)
    return value, rest[end:]


@register_tool_format("hermes")
def hermes(text: str) -> list[Call]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes, Qwen2.5 and Qwen3 write."""
    calls = []
    while (start := text.find("<tool_call>")) >= 0:
        value, text = _json_at(text, start + len("<tool_call>"))
        if not text.lstrip().startswith("</tool_call>"):
            raise ValueError("</tool_call> must follow the call")
        calls.append(_call(value))
    return calls


@register_tool_format("llama3")
def llama3(text: str) -> list[Call]:
    """A turn that is nothing but `{"name": ..., "parameters": {...}}`."""
    text = text.strip().removeprefix("<|python_tag|>")
    return [_call(json.loads(text))] if re.match(r'\{\s*"(name|type)"', text) else []


@register_tool_format("mistral")
def mistral(text: str) -> list[Call]:
    """`[TOOL_CALLS] [{"name": ..., "arguments": {...}}]`."""
    if (start := text.find("[TOOL_CALLS]")) < 0:
        return []
    value = _json_at(text, start + len("[TOOL_CALLS]"))[0]
    return [_call(one) for one in (value if isinstance(value, list) else [value])]


@register_tool_format("qwen3.5")
def qwen_tags(text: str) -> list[Call]:
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""
    found = re.findall(
        r"<tool_call>\s*<function=([^>]+)>(.*?)</function>\s*</tool_call>", text, re.DOTALL
    )
    if len(found) != text.count("<tool_call>"):
        raise ValueError("a call is <tool_call><function=NAME>...</function></tool_call>")
    parameter = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
    return [
        Call(name, {key: Unquoted(value) for key, value in parameter.findall(body)})
        for name, body in found
    ]


@register_tool_format("gemma4")
def gemma4(text: str) -> list[Call]:
    """`<|tool_call>call:NAME{key:<|"|>text<|"|>,other:1}<tool_call|>`."""
    found = re.findall(r"<\|tool_call>call:([^{]+)(\{.*?})<tool_call\|>", text, re.DOTALL)
    if len(found) != text.count("<|tool_call>"):
        raise ValueError("a call is <|tool_call>call:NAME{...}<tool_call|>")

    def as_json(body: str) -> str:
        pieces = enumerate(body.split('<|"|>'))
        return "".join(
            json.dumps(piece) if i % 2 else re.sub(r"([{,])([^{}\[\],:]+):", r'\1"\2":', piece)
            for i, piece in pieces
        )

    return [Call(name, json.loads(as_json(body))) for name, body in found]


def detect(codec: ChatCodec) -> Format:
    """The format that reads back a call which the model's own template wrote."""
    calling = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", "value")]}
    (written,) = codec.turns([QUESTION, calling], None, [1])
    turn = codec.decode(codec.encode_rendered(written.answer).ids[:-1], keep_control=True)
    for name, parse in registry.tool_formats.items():
        with user_code.blaming(f"The tool format {name}"), contextlib.suppress(ValueError):
            if [found[:2] for found in parse(turn)] == [("probe", {"key": "value"})]:
                return parse
    raise UserError(
        f"No known format reads this model's tool calls, which look like {turn!r}. Register one."
    )
