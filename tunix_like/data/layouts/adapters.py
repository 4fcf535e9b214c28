"""Has one adapter for each known layout, which fills the standard columns of a row in place.

An adapter leaves a row of any other layout as it is.
"""

from collections.abc import Mapping
from typing import Any

from tunix_like.data.contents import as_text
from tunix_like.data.layouts.cells import as_messages, as_structure, is_messages
from tunix_like.data.layouts.context_columns import chat_prompt
from tunix_like.data.messages import conversation
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError


def _adapt_openai_preference(row: dict[str, Any]) -> None:
    """Reads OpenAI's pairs: `input`, `preferred_output` and `non_preferred_output`."""
    if "preferred_output" not in row:
        return
    request = as_structure(row.get("input"))
    if not isinstance(request, Mapping):
        return
    del row["input"]
    row["prompt"] = request.get("messages")
    row["tools"] = request.get("tools") or row.get("tools")
    row["chosen"] = row.pop("preferred_output")
    row["rejected"] = row.pop("non_preferred_output", None)


def _adapt_share_gpt(row: dict[str, Any]) -> None:
    """Reads a conversation that is stored under `conversations`, as in ShareGPT, or `text`."""
    if not is_blank(row.get("messages")):
        return
    conversations = as_structure(as_messages(row.get("conversations"), "conversations"))
    if not is_blank(conversations):
        row["messages"] = conversation(conversations, "conversations")
        del row["conversations"]
    elif is_blank(row.get("prompt")):
        text = as_messages(row.get("text"), "text")
        if is_messages(text):
            row["messages"] = text
            del row["text"]


def _adapt_functions(row: dict[str, Any]) -> None:
    """Reads `functions`, which is OpenAI's older name for `tools`."""
    if "functions" in row and "messages" in row and is_blank(row.get("tools")):
        row["tools"] = row.pop("functions")


def _adapt_question(row: dict[str, Any]) -> None:
    """Reads an instruction and its output (Alpaca, Dolly), or a question and its answer (GSM8K)."""
    if _is_instruction_layout(row):
        main_column = "instruction"
        answer_columns = ("output", "response")
    elif "question" in row:
        main_column = "question"
        answer_columns = ("response", "answer")
    else:
        return
    if not is_blank(row.get("prompt")) or not is_blank(row.get("messages")):
        return

    names = question_columns(row)
    if not names:
        if "prompt" in row:
            return
        raise UserError(f"{main_column!r} is empty.")

    messages = as_messages(row[main_column], main_column) if names == [main_column] else None
    if is_messages(messages):
        row["prompt"] = messages
    else:
        question = "\n\n".join(as_text(row[name], name) for name in names)
        row["prompt"] = chat_prompt(row, question)

    for name in answer_columns:
        if name in row and _is_single_answer(row[name]) and row.get("completion") is None:
            row["completion"] = row[name]


def question_columns(row: Row) -> list[str]:
    """Returns the columns that are joined into the user's message when there is no `prompt`."""
    names = ["context", "question"]
    if _is_instruction_layout(row):
        names = ["instruction", "input", "context"]
    return [name for name in names if _has_content(row.get(name))]


def _is_instruction_layout(row: Row) -> bool:
    """Returns whether the row has `instruction`, unless it is blank and `question` is not."""
    if "instruction" not in row:
        return False
    return not is_blank(row["instruction"]) or is_blank(row.get("question"))


def _has_content(value: object) -> bool:
    # White space counts, since it may be the very input that a question is about.
    return value != "" if isinstance(value, str) else not is_blank(value)


def _is_single_answer(value: object) -> bool:
    """Returns whether `value` is a scalar or messages, and not, say, a list of right answers."""
    return is_messages(value) or not isinstance(value, list | Mapping)


def _adapt_verl(row: dict[str, Any]) -> None:
    """Reads verl's `reward_model.ground_truth` as the `answer`."""
    reward_model = as_structure(row.get("reward_model"))
    if isinstance(reward_model, Mapping) and "ground_truth" in reward_model:
        row.setdefault("answer", reward_model["ground_truth"])


def _adapt_translation(row: dict[str, Any]) -> None:
    """Reads `source` as the prompt, and `reference` as both the completion and the `answer`."""
    # Beside other columns, `source` more often says where a row came from than what to translate.
    has_source_text = "source" in row and ("reference" in row or len(row) == 1)
    if has_source_text and row.keys().isdisjoint({"messages", "text", "chosen"}):
        row.setdefault("prompt", row["source"])
        if "reference" in row:
            row.setdefault("completion", row["reference"])
    if "reference" in row:
        row.setdefault("answer", row["reference"])


# They run in this order, and each sees the columns that those before it have made.
ADAPTERS = (
    _adapt_openai_preference,
    _adapt_share_gpt,
    _adapt_functions,
    _adapt_question,
    _adapt_verl,
    _adapt_translation,
)
