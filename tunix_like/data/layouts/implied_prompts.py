"""Finds the prompt of a row that only implies it.

In a conversation, it is all that precedes the last answer. In a preference pair, it is the start
that the two sides share. The functions here change the row in place.
"""

import os
from typing import Any

from tunix_like.data.contents import normalize_case_and_space
from tunix_like.data.layouts import transcripts
from tunix_like.data.layouts.names import ANSWER_COLUMNS, PAIR_COLUMNS, REPLACED_PROMPT
from tunix_like.data.messages import Messages
from tunix_like.data.rows import is_blank
from tunix_like.errors import UserError


def split_off_prompt(row: dict[str, Any], chat: bool, keep_prompt: bool) -> None:
    """Sets `prompt`, and removes it from the front of the answers.

    Args:
        row: A row whose messages are in the standard form.
        chat: Whether the prompt is to be a list of messages.
        keep_prompt: Whether a string prompt is kept even beside `messages`.
    """
    if chat:
        transcripts.convert_to_messages(row)
    for first, second in PAIR_COLUMNS:
        if _is_whole_conversation(row.get(first)) and _is_whole_conversation(row.get(second)):
            _split_pair_of_conversations(row, first, second)
            return

    prompt = row.get("prompt")
    is_text_pair = isinstance(row.get("chosen"), str) and isinstance(row.get("rejected"), str)
    if row.get("messages"):
        if prompt is None or (isinstance(prompt, str) and not keep_prompt):
            _take_prompt_from_messages(row)
    elif prompt is None and is_text_pair:
        _split_pair_of_texts(row, chat)

    for name in ANSWER_COLUMNS:
        if _is_whole_conversation(row.get(name)):
            _remove_prompt_from_answer(row, name)


def _is_whole_conversation(answer: object) -> bool:
    """Returns whether an answer is a list of messages that starts before the assistant's turn."""
    return isinstance(answer, list) and len(answer) > 0 and answer[0]["role"] != "assistant"


def _occurs_in(text: str, messages: Messages) -> bool:
    """Returns whether some message contains `text`, ignoring letter case and white space."""
    wanted = normalize_case_and_space(text)
    return any(wanted in normalize_case_and_space(message["content"]) for message in messages)


def _replace_prompt(row: dict[str, Any], messages: Messages) -> None:
    """Makes `messages` the prompt, and keeps a string prompt whose text would be lost."""
    old_prompt = row.get("prompt")
    if isinstance(old_prompt, str) and not _occurs_in(old_prompt, messages):
        row[REPLACED_PROMPT] = old_prompt
    row["prompt"] = messages


def _split_pair_of_conversations(row: dict[str, Any], first: str, second: str) -> None:
    """Moves the messages with which the columns `first` and `second` both start into `prompt`."""
    shared = []
    # Each side keeps at least its last message, even if the two are the same.
    for left, right in zip(row[first][:-1], row[second][:-1], strict=False):
        if left != right:
            break
        shared.append(left)

    if isinstance(row.get("prompt"), list):
        # A `prompt` beside the pair may repeat the shared messages, or lead up to them.
        row["prompt"] = _join_without_repeating(row["prompt"], shared)
    elif shared:
        _replace_prompt(row, shared)
    else:
        raise UserError(
            f"{first!r} and {second!r} are whole conversations, but they don't start alike."
        )
    row[first] = row[first][len(shared) :]
    row[second] = row[second][len(shared) :]


def _join_without_repeating(before: Messages, after: Messages) -> Messages:
    """Returns `before + after`, or only one of them if that already holds the other."""
    if before in (after[: len(before)], after[-len(before) :]):
        return after
    if after == before[-len(after) :]:
        return before
    return before + after


def _remove_prompt_from_answer(row: dict[str, Any], name: str) -> None:
    """Cuts the prompt off an answer that is a whole conversation, so that it stands only once."""
    answer = row[name]
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        if answer[: len(prompt)] == prompt:
            row[name] = answer[len(prompt) :]
        return

    roles = [message["role"] for message in answer]
    if "assistant" not in roles:
        return
    answer_start = roles.index("assistant")
    opening = answer[:answer_start]
    if prompt is None or (isinstance(prompt, str) and _occurs_in(prompt, opening)):
        row["prompt"] = opening
        row[name] = answer[answer_start:]


def _take_prompt_from_messages(row: dict[str, Any]) -> None:
    """Sets `prompt` to the `messages` before the answer, in a row with no prompt or a string."""
    messages = row["messages"]
    prompt_text = row.get("prompt") or ""
    has_prompt_text = not is_blank(prompt_text)
    if is_blank(row.get("completion")):
        # A table has this column in every row, even in those that use `messages`.
        row.pop("completion", None)

    # With an answer in another column, the assistant's last message may be that answer again. If
    # nothing suggests so, it is the start of that answer, and belongs to the prompt.
    last = messages[-1]
    answers = [row[name] for name in ANSWER_COLUMNS if row.get(name) is not None]
    ends_in_answer = last["role"] == "assistant" and (
        not answers
        or (has_prompt_text and _occurs_in(prompt_text, messages))
        or any(answer in (last["content"], [last]) for answer in answers)
    )
    prompt = messages[:-1] if ends_in_answer else messages

    lacks_question = not prompt or prompt[-1]["role"] in ("system", "assistant")
    if lacks_question and has_prompt_text and not _occurs_in(prompt_text, prompt):
        prompt = [*prompt, {"role": "user", "content": prompt_text}]
        row["messages"] = [*prompt, last] if ends_in_answer else prompt
    _replace_prompt(row, prompt)


def _split_pair_of_texts(row: dict[str, Any], chat: bool) -> None:
    """Moves the text with which `chosen` and `rejected` both start into `prompt`."""
    chosen = row["chosen"]
    rejected = row["rejected"]
    shared = os.path.commonprefix([chosen, rejected])
    if transcripts.is_transcript(chosen):
        prompt = transcripts.up_to_last_answer(shared)
    else:
        # Cut before white space, so that no word is split and each answer keeps its leading space.
        last_space = max(shared.rfind(" "), shared.rfind("\n"), 0)
        prompt = shared[:last_space].rstrip()
    if not prompt:
        return
    if chat:
        raise UserError(
            "There is no 'prompt', and the start that 'chosen' and 'rejected' share does not show "
            "where the user's message ends. "
            """Name its column with --columns '{"prompt": "NAME"}', """
            "or train on the texts as they are, "
            "without --chat and without a system or tools column."
        )
    row["prompt"] = prompt
    row["chosen"] = chosen[len(prompt) :]
    row["rejected"] = rejected[len(prompt) :]
