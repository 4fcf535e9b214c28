"""Brings the layouts of common data sets to one standard set of columns. Other columns pass through.

`prompt`, `completion`, `chosen` and `rejected` are each a string or a list of messages. `messages` is a whole
conversation, `text` is plain text, `tools` holds schemas, and `answer` is what a reward compares with.
"""

import os
from collections.abc import Mapping
from typing import Any

from tunix_like.data.messages import as_text, conversation, tool_schemas
from tunix_like.data.rows import Row
from tunix_like.errors import require

ANSWERS = ("completion", "chosen", "rejected")
KNOWN_COLUMNS = frozenset(
    {"prompt", *ANSWERS, "messages", "conversations", "text", "tools", "answer", "label", "system", "history"}
    | {"instruction", "input", "context", "output", "response", "question", "source", "reference"}
)


def standardize(given: Row, chat: bool = False) -> dict[str, Any]:
    """With `chat`, a prompt that is a string becomes a user's message."""
    row = dict(given)
    require(
        not any(row.get(name) is not None and row[name] != [] for name in ("image", "images")),
        "The row has an image. Only text can be trained on.",
    )
    for adapt in (_openai_preference, _share_gpt, _instruction, _question, _verl, _translation):
        adapt(row)
    if row.get("messages") is not None:
        row["messages"] = conversation(row["messages"], "messages")
    for name in ("prompt", *ANSWERS):
        if isinstance(row.get(name), list | tuple | Mapping):
            row[name] = conversation(row[name], name)
    if "tools" in row:
        row["tools"] = tool_schemas(row["tools"])
    _split_off_prompt(row)
    if chat and isinstance(row.get("prompt"), str):
        row["prompt"] = _asking(row, row["prompt"])
    return row


def question_columns(row: Row) -> list[str]:
    """The columns that make up the user's message, in order, in a row that has no `prompt` of its own."""
    names = ("instruction", "input", "context") if "instruction" in row else ("context", "question")
    return [name for name in names if row.get(name) not in (None, "")]


def _asking(row: Row, text: str) -> list[dict[str, str]]:
    """The row's system text and earlier exchanges, and then `text` from the user."""
    turns = [("system", as_text(row["system"], "system"))] if row.get("system") else []
    for exchange in row.get("history") or []:
        require(
            isinstance(exchange, list) and len(exchange) == 2, "'history' must be a list of [user, assistant] pairs."
        )
        turns += zip(("user", "assistant"), exchange, strict=True)
    return [{"role": role, "content": content} for role, content in (*turns, ("user", text))]


def _openai_preference(row: dict[str, Any]) -> None:
    if "preferred_output" in row and isinstance(row.get("input"), Mapping):
        asked = row.pop("input")
        row |= {"prompt": asked.get("messages"), "tools": asked.get("tools")}
        row |= {"chosen": row.pop("preferred_output"), "rejected": row.pop("non_preferred_output", None)}
    if "functions" in row and "messages" in row:
        row.setdefault("tools", row.pop("functions"))


def _share_gpt(row: dict[str, Any]) -> None:
    if "conversations" in row and "messages" not in row:
        messages = conversation(row.pop("conversations"), "conversations")
        needs_system = row.get("system") and not any(message["role"] == "system" for message in messages)
        row["messages"] = ([{"role": "system", "content": row["system"]}] if needs_system else []) + messages


def _instruction(row: dict[str, Any]) -> None:
    """Alpaca and Dolly."""
    if "instruction" not in row or "prompt" in row or "messages" in row:
        return
    parts = [
        as_text(row[name], name) for name in ("instruction", "input", "context") if row.get(name) not in (None, "")
    ]
    require(parts, "'instruction' is empty.")
    row["prompt"] = _asking(row, "\n\n".join(parts))
    for name in ("output", "response"):
        if name in row and not isinstance(row[name], list):
            row.setdefault("completion", row[name])


def _question(row: dict[str, Any]) -> None:
    """GSM8K, and other sets of questions with answers."""
    if "question" not in row or "prompt" in row or "messages" in row:
        return
    parts = [as_text(row[name], name) for name in ("context", "question") if row.get(name) not in (None, "")]
    require(parts, "'question' is empty.")
    row["prompt"] = _asking(row, "\n\n".join(parts))
    for name in ("response", "answer"):
        if name in row and not isinstance(row[name], list | Mapping):
            row.setdefault("completion", row[name])


def _verl(row: dict[str, Any]) -> None:
    if isinstance(row.get("reward_model"), Mapping) and "ground_truth" in row["reward_model"]:
        row.setdefault("answer", row["reward_model"]["ground_truth"])


def _translation(row: dict[str, Any]) -> None:
    """Beside other columns, `source` is more often where a row came from than what to translate."""
    if "source" in row and ("reference" in row or len(row) == 1) and not row.keys() & {"messages", "text", "chosen"}:
        row.setdefault("prompt", row["source"])
        if "reference" in row:
            row.setdefault("completion", row["reference"])
    if "reference" in row:
        row.setdefault("answer", row["reference"])


def _split_off_prompt(row: dict[str, Any]) -> None:
    """Finds the prompt where it is only implied: the start that a pair shares, or all before the last answer."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    if (
        chosen
        and rejected
        and isinstance(chosen, list)
        and isinstance(rejected, list)
        and chosen[0]["role"] != "assistant"
    ):
        shared = len(os.path.commonprefix([[repr(message) for message in side[:-1]] for side in (chosen, rejected)]))
        require(shared, "'chosen' and 'rejected' are whole conversations, but they don't start alike.")
        row |= {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
    elif row.get("prompt") is None and row.get("messages"):
        answered = chosen is None and "completion" not in row and row["messages"][-1]["role"] == "assistant"
        row["prompt"] = row["messages"][:-1] if answered else row["messages"]
    elif row.get("prompt") is None and isinstance(chosen, str) and isinstance(rejected, str):
        # Cut before white space, so that no word is split and each answer keeps its leading space.
        common = os.path.commonprefix([chosen, rejected])
        if prompt := common[: max(*map(common.rfind, " \n"), 0)].rstrip():
            row |= {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}
