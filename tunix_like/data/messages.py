"""Chat messages in the spellings of OpenAI and ShareGPT, brought to the one that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tunix_like.data.chat.turns import REASONING_FIELDS
from tunix_like.data.readers.text_files import parse_json
from tunix_like.errors import UserError, require

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Fields with which other trainers say whether a message is trained on. They all become `weight`, which is 0 or 1.
TRAINED_IF_TRUE = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
TRAINED_IF_FALSE = ("masked",)
TRUTH_VALUES = {
    "true": True,
    "1": True,
    "1.0": True,
    "yes": True,
    "false": False,
    "0": False,
    "0.0": False,
    "no": False,
}
# Any other field with such a word in its name may also say what to train on, in a way that is not known here.
ABOUT_TRAINING = re.compile(r"(?<![a-z])(loss|train|mask|weight|learn|ignore|skip|supervis)")
ABOUT_REASONING = re.compile(
    r"(reasoning|thinking|thought|analysis)s?(_(content|text|details|blocks))?"
)
MEDIA = re.compile(r"(image|audio|video|file|attachment)s?(_urls?)?")
ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")


def as_text(value: Any, name: str) -> str:
    """A number or a truth value is text as JSON writes it."""
    require(value is not None, f"{name!r} is null.")
    require(
        isinstance(value, str | int | float) and value == value,
        f"{name!r} must be text, but is {value!r:.80}.",
    )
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
            open_ids = [
                call.setdefault("id", f"call{i:03d}{j:02d}")
                for j, call in enumerate(message["tool_calls"])
            ]
        elif message["role"] == "tool" and open_ids:
            answered = message.setdefault("tool_call_id", open_ids[0])
            open_ids = [call_id for call_id in open_ids if call_id != answered]
    return messages


def tool_schemas(value: Any) -> list[Any]:
    """A list of tools as chat templates read them, from that, from bare function schemas, or from JSON."""
    listed = parse_json(value or "[]") if isinstance(value, str) else value or []
    require(
        isinstance(listed, list | tuple)
        and all(callable(tool) or isinstance(tool, Mapping) for tool in listed),
        f"'tools' must be a list of schemas, but is {value!r:.80}.",
    )
    return [
        tool if callable(tool) or "function" in tool else {"type": "function", "function": tool}
        for tool in listed
    ]


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each field that changes a message's meaning is brought to its standard name, or refused. Others stay."""
    fields = {str(key).lower(): value for key, value in given.items() if value is not None}
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    require(speaker in ROLES, f"A message's role is {speaker!r}. Known roles: {', '.join(ROLES)}.")
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":
        content, calls = "", content
    if refusal := fields.pop(
        "refusal", None
    ):  # OpenAI keeps the text of a refusal apart from that of an answer
        require(not content, "A message has both 'content' and a 'refusal'. Keep one of them.")
        content = refusal
    require(content is not None or calls, f"A message of role {speaker!r} has no content.")
    message: dict[str, Any] = {
        "role": ROLES[speaker],
        "content": _content("" if content is None else content),
    }
    if (
        isinstance(content, list)
        and (weight := _weight_of_parts(content, message["role"])) is not None
    ):
        stated = _take_weight(fields)
        require(
            not (stated == 0 and weight),
            "A message is marked as not trained on, but its parts as trained on.",
        )
        fields["weight"] = weight
    if not fields and not calls:
        return message

    if "tool_call_id" in fields:
        fields["tool_call_id"] = str(fields["tool_call_id"])
    if calls:
        calls = parse_json(calls) if isinstance(calls, str) else calls
        message["tool_calls"] = [
            _tool_call(call) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if reasoning := _take_reasoning(fields):
        message["reasoning_content"] = reasoning
    require(
        message["role"] == "assistant" or not (calls or reasoning),
        f"A message of role {speaker!r} has {'tool calls' if calls else 'reasoning'}, which only the assistant's can.",
    )
    if message["role"] != "assistant":
        fields.pop(
            "masked", None
        )  # torchtune's default is false on every message, so it asks for nothing here.
    if (weight := _take_weight(fields)) is not None:
        message["weight"] = weight
    _refuse_unknown_meanings(fields, has_reasoning=bool(reasoning))
    return message | fields


def _take_reasoning(fields: dict[str, Any]) -> str:
    texts = {name: as_text(fields.pop(name), name) for name in REASONING_FIELDS if name in fields}
    distinct = {text for text in texts.values() if text.strip()}
    require(
        len(distinct) <= 1,
        f"A message's {' and '.join(map(repr, texts))} differ. Keep one of them.",
    )
    return distinct.pop() if distinct else ""


def _take_weight(fields: dict[str, Any]) -> int | None:
    """1 if the message says that it is trained on, 0 if it says that it is not, and None if it does not say."""
    is_trained = {}
    for name in (*TRAINED_IF_TRUE, *TRAINED_IF_FALSE):
        if name in fields:
            value = fields.pop(name)
            truth = TRUTH_VALUES.get(str(value).strip().lower())
            require(
                truth is not None,
                f"A message's {name!r} is {value!r:.40}. A message is trained on whole or not at all, so give 1 or 0.",
            )
            is_trained[name] = truth if name in TRAINED_IF_TRUE else not truth
    require(
        len(set(is_trained.values())) <= 1,
        f"A message's {' and '.join(map(repr, is_trained))} disagree on whether it is trained on.",
    )
    return int(all(is_trained.values())) if is_trained else None


def _weight_of_parts(parts: list[Mapping[str, Any]], role: str) -> int | None:
    """As `_take_weight`, for what the parts of a message's content say. They must agree."""
    weights = set()
    for part in parts:
        fields = {str(key).lower(): value for key, value in part.items() if value is not None}
        weights.add(_take_weight(fields))
        _refuse_unknown_meanings(fields, has_reasoning=False)
    if 0 not in weights:
        return 1 if 1 in weights else None
    require(
        weights == {0} or (role != "assistant" and 1 not in weights),
        "Only some parts of a message are marked as trained on, but a message is trained on whole or not at all. "
        "Remove the marks. To train only the end of an answer, put its start last in 'prompt', as the assistant's.",
    )
    return 0


def _refuse_unknown_meanings(fields: Mapping[str, Any], has_reasoning: bool) -> None:
    for name, value in fields.items():
        if isinstance(value, str | list | Mapping) and not value:
            continue
        require(not MEDIA.fullmatch(name), f"A message has {name!r}. Only text can be trained on.")
        require(
            not ABOUT_TRAINING.search(name),
            f"A message has the field {name!r}, which is not known. Remove it. "
            'To keep a message from being trained on, give it "weight": 0.',
        )
        require(
            has_reasoning or not ABOUT_REASONING.fullmatch(name),
            f"A message has the field {name!r}, which is not known. Remove it, or give its text as 'reasoning'.",
        )
        require(
            name != "tool_responses",
            "A message has 'tool_responses'. Give each result as a message of its own, with the role 'tool'.",
        )


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        require(
            kind == "text", f"A message has a part of type {kind!r}. Only text can be trained on."
        )
    return "".join(as_text(part.get("text"), "text") for part in content)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise UserError(f"A tool call needs a name, but this one is {call!r:.80}.")
    arguments: Any = next((function[name] for name in ARGUMENT_FIELDS if function.get(name)), {})
    # A template would quote a string of JSON a second time.
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {
        **identity,
        "type": "function",
        "function": {"name": as_text(function["name"], "name"), "arguments": arguments},
    }
