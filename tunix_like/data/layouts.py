"""Brings the layouts of common data sets to one standard set of columns. Other columns pass through.

`prompt`, `completion`, `chosen` and `rejected` are each a string or a list of messages. `messages` is a whole
conversation, `text` is plain text, `tools` holds schemas, and `answer` is what a reward compares with.
"""

import re
from collections.abc import Mapping
from typing import Any

from tunix_like.data import context_columns
from tunix_like.data.cells import as_messages, as_structure, is_messages
from tunix_like.data.implied_prompts import ANSWERS, split_off_prompt
from tunix_like.data.messages import (
    TRAINED_IF_TRUE,
    TRUTH_VALUES,
    as_text,
    conversation,
    tool_schemas,
)
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError

KNOWN_COLUMNS = frozenset(
    {"prompt", *ANSWERS, "messages", "text", "tools", "answer", "label", "winner", "margin"}
    | {"conversations", "functions", "preferred_output", "non_preferred_output", "reward_model"}
    | {"instruction", "input", "context", "output", "response", "question", "source", "reference"}
    | {"history", *context_columns.SYSTEM_COLUMNS}
)
MEDIA_COLUMN = re.compile(r"(image|audio|video)s?(_?\d+)?|pixel_values")


def standardize(given: Row, chat: bool = False, keep_prompt: bool = False) -> dict[str, Any]:
    """The row in the standard layout.

    Args:
        given: A row in any known layout. It is not changed.
        chat: Whether a prompt that is a string becomes a user's message.
        keep_prompt: Whether a prompt that is a string stands even beside `messages`, because the user asked for it.
    """
    row = _with_known_names(given)
    for adapt in (_openai_preference, _share_gpt, _functions, _question, _verl, _translation):
        adapt(row)
    _parse_standard_columns(row)
    _mask_beside_messages(row)
    _answer_beside_messages(row)

    system = context_columns.system_text(row)
    chat = chat or context_columns.needs_chat(row, system)
    split_off_prompt(row, chat, keep_prompt)
    if chat and isinstance(row.get("prompt"), str):
        row["prompt"] = context_columns.ask(row, row["prompt"])
    elif isinstance(row.get("prompt"), str):
        context_columns.check_written_out(row, system)
    for name in ("messages", "prompt"):
        if system and isinstance(row.get(name), list) and row[name]:
            row[name] = context_columns.with_system(row[name], system, row)
    return row


def _with_known_names(given: Row) -> dict[str, Any]:
    """A copy that also has each known column under its name in lower case. A row with media is refused."""
    row = dict(given)
    for key, value in given.items():
        name = key.strip().lower() if isinstance(key, str) else ""
        if name in KNOWN_COLUMNS:
            row.setdefault(name, value)
        elif MEDIA_COLUMN.fullmatch(name) and not is_blank(as_structure(value)):
            raise UserError(
                f"The row has an image, audio or video in {name!r}. Only text can be trained on. If the text stands "
                f"""without it, remove that column from the rows, or add "{name}": [] to --columns."""
            )
    return row


def _parse_standard_columns(row: dict[str, Any]) -> None:
    """Brings messages and tools to one spelling. Other columns stay as they are, for reward functions to read."""
    if row.get("messages") is not None:
        messages = as_structure(as_messages(row["messages"], "messages"))
        row["messages"] = conversation([] if is_blank(messages) else messages, "messages")
    for name in ("prompt", *ANSWERS):
        if name in row and isinstance(
            value := as_messages(row[name], name), list | tuple | Mapping
        ):
            row[name] = conversation(value, name)
    if "tools" in row:
        tools = as_structure(row["tools"])
        if isinstance(tools, str) and not is_blank(tools):
            raise UserError(
                f"The column 'tools' must hold a list of schemas in JSON, but is {tools!r:.60}. If it means something "
                """else, rename it, or add "tools": [] to --columns to leave it out."""
            )
        row["tools"] = tool_schemas(None if is_blank(tools) else tools)
    if "winner" in row and "answer_a" in row:
        row["winner"] = as_structure(row["winner"])


def _mask_beside_messages(row: dict[str, Any]) -> None:
    """A list with a 0 or a 1 for each message says which are trained on."""
    for name in TRAINED_IF_TRUE if row.get("messages") else ():
        marks = as_structure(row.get(name))
        if not isinstance(marks, list | tuple) or len(marks) != len(row["messages"]):
            continue
        truths = [TRUTH_VALUES.get(str(mark).lower()) for mark in marks]
        if None not in truths:
            for message, is_trained in zip(row["messages"], truths, strict=True):
                message["weight"] = message.get("weight", 1) if is_trained else 0
            del row[name]


def _answer_beside_messages(row: dict[str, Any]) -> None:
    """Messages that end in a question may have their answer in a column of its own."""
    if not row.get("messages") or row["messages"][-1]["role"] == "assistant":
        return
    for name in ("response", "output"):
        if is_blank(row.get(name)) or not all(is_blank(row.get(other)) for other in ANSWERS):
            continue
        if is_messages(answer := as_messages(row[name], name)):
            row["completion"] = conversation(answer, name)
        elif not isinstance(answer, list | Mapping):
            row["completion"] = answer


def _openai_preference(row: dict[str, Any]) -> None:
    if "preferred_output" not in row or not isinstance(
        asked := as_structure(row.get("input")), Mapping
    ):
        return
    del row["input"]
    row["prompt"] = asked.get("messages")
    row["tools"] = asked.get("tools") or row.get("tools")
    row["chosen"] = row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output", None)


def _share_gpt(row: dict[str, Any]) -> None:
    """A conversation under another name than `messages`."""
    if not is_blank(row.get("messages")):
        return
    conversations = as_structure(as_messages(row.get("conversations"), "conversations"))
    if not is_blank(conversations):
        row["messages"] = conversation(conversations, "conversations")
        del row["conversations"]
    elif is_blank(row.get("prompt")) and is_messages(text := as_messages(row.get("text"), "text")):
        row["messages"] = text
        del row["text"]


def _functions(row: dict[str, Any]) -> None:
    """OpenAI's older name for `tools`."""
    if "functions" in row and "messages" in row and is_blank(row.get("tools")):
        row["tools"] = row.pop("functions")


def question_columns(row: Row) -> list[str]:
    """The columns that make up the user's message, in order, in a row that has no `prompt` of its own."""
    names = ("instruction", "input", "context") if _is_instruction(row) else ("context", "question")
    return [name for name in names if _is_given(row.get(name))]


def _is_given(value: Any) -> bool:
    """White space counts, since it may be the very input that a question is about."""
    return bool(value) if isinstance(value, str) else not is_blank(value)


def _is_instruction(row: Row) -> bool:
    return "instruction" in row and (
        not is_blank(row["instruction"]) or is_blank(row.get("question"))
    )


def _question(row: dict[str, Any]) -> None:
    """An instruction with its output, as in Alpaca and Dolly, or a question with its answer, as in GSM8K."""
    asking = "instruction" if _is_instruction(row) else "question"
    if asking not in row or not is_blank(row.get("prompt")) or not is_blank(row.get("messages")):
        return
    names = question_columns(row)
    if not names and "prompt" in row:
        return
    if not names:
        raise UserError(f"{asking!r} is empty.")
    if names == [asking] and is_messages(asked := as_messages(row[asking], asking)):
        row["prompt"] = asked
    else:
        row["prompt"] = context_columns.ask(
            row, "\n\n".join(as_text(row[name], name) for name in names)
        )

    for name in ("output", "response") if asking == "instruction" else ("response", "answer"):
        is_one_answer = name in row and (
            is_messages(row[name]) or not isinstance(row[name], list | Mapping)
        )
        if is_one_answer and row.get("completion") is None:
            row["completion"] = row[name]


def _verl(row: dict[str, Any]) -> None:
    reward_model = as_structure(row.get("reward_model"))
    if isinstance(reward_model, Mapping) and "ground_truth" in reward_model:
        row.setdefault("answer", reward_model["ground_truth"])


def _translation(row: dict[str, Any]) -> None:
    """Beside other columns, `source` is more often where a row came from than what to translate."""
    if (
        "source" in row
        and ("reference" in row or len(row) == 1)
        and not row.keys() & {"messages", "text", "chosen"}
    ):
        row.setdefault("prompt", row["source"])
        if "reference" in row:
            row.setdefault("completion", row["reference"])
    if "reference" in row:
        row.setdefault("answer", row["reference"])
