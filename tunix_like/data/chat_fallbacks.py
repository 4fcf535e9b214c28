"""Writes into ordinary messages what a chat template would otherwise refuse or, worse, leave out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

TOOLS_TEXT = (
    "You can call these tools:\n<tools>\n{schemas}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": ..., "arguments": {{...}}}}\n</tool_call>'
)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def inline_tools(messages: Sequence[Message], tools: Sequence[Any] | None) -> list[Message]:
    """Schemas, calls and results as text, in the Hermes format."""
    result: list[Message] = []
    for i, message in enumerate(messages):
        if message["role"] == "tool":
            earlier = result.pop()["content"] + "\n" if i and messages[i - 1]["role"] == "tool" else ""
            result.append(
                {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
            )
        else:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append(plain | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        system = result.pop(0)["content"] + "\n\n" if result[0]["role"] == "system" else ""
        result.insert(
            0, {"role": "system", "content": system + TOOLS_TEXT.format(schemas="\n".join(map(_json, tools)))}
        )
    return result


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """Each system message as the start of the user's next message."""
    result: list[Message] = []
    pending = ""
    for message in messages:
        if message["role"] == "system":
            pending += message["content"] + "\n\n"
        elif message["role"] == "user":
            result.append({**message, "content": pending + message["content"]})
            pending = ""
        else:
            result += [{"role": "user", "content": pending.strip()}, message] if pending else [message]
            pending = ""
    return [*result, {"role": "user", "content": pending.strip()}] if pending else result
