"""Finds a row's prompt where it is only implied: all before the last answer, or the start that a pair shares."""

import os
from typing import Any

from tunix_like.data import transcripts
from tunix_like.data.rows import is_blank
from tunix_like.errors import UserError

Messages = list[dict[str, Any]]

PAIRS = (("chosen", "rejected"), ("answer_a", "answer_b"))
ANSWERS = ("completion", *PAIRS[0], *PAIRS[1])
# Keeps a string `prompt` that messages took the place of, unless they hold its text.
REPLACED_PROMPT = "original_prompt"


def split_off_prompt(row: dict[str, Any], chat: bool, keep_prompt: bool) -> None:
    """Sets `prompt`, and takes it off the front of the answers. With `keep_prompt`, `messages` don't replace it."""
    if chat:
        _transcripts_to_messages(row)
    for pair in PAIRS:
        if all(_is_whole_conversation(row.get(name)) for name in pair):
            _split_conversations(row, *pair)
            return
    if row.get("messages"):
        if row.get("prompt") is None or (isinstance(row["prompt"], str) and not keep_prompt):
            _take_prompt_from_messages(row)
    elif (
        row.get("prompt") is None
        and isinstance(row.get("chosen"), str)
        and isinstance(row.get("rejected"), str)
    ):
        _split_texts(row, chat)
    for name in ANSWERS:
        if _is_whole_conversation(row.get(name)):
            _remove_repeated_prompt(row, name)


def _is_whole_conversation(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and answer[0]["role"] != "assistant"


def _is_said_in(text: str, messages: Messages) -> bool:
    wanted = " ".join(text.lower().split())
    return any(wanted in " ".join(message["content"].lower().split()) for message in messages)


def _replace_prompt(row: dict[str, Any], messages: Messages) -> None:
    if isinstance(row.get("prompt"), str) and not _is_said_in(row["prompt"], messages):
        row[REPLACED_PROMPT] = row["prompt"]
    row["prompt"] = messages


def _transcripts_to_messages(row: dict[str, Any]) -> None:
    if transcripts.is_transcript(row.get("prompt")):
        turns = transcripts.turns_of(row["prompt"])
        if turns[-1] == {"role": "assistant", "content": ""}:
            turns.pop()  # It only asks for the answer, as the chat template will.
            for name in ANSWERS:
                if isinstance(row.get(name), str) and not transcripts.is_transcript(row[name]):
                    row[name] = row[name].removeprefix(" ")
        row["prompt"] = turns
    for pair in PAIRS:
        if all(transcripts.is_transcript(row.get(name)) for name in pair):
            row.update({name: transcripts.turns_of(row[name]) for name in pair})
    if (
        row.get("prompt") is None
        and not row.get("messages")
        and transcripts.is_transcript(row.get("text"))
    ):
        row["messages"] = transcripts.turns_of(row["text"])


def _split_conversations(row: dict[str, Any], first: str, second: str) -> None:
    """Two whole conversations share their prompt. A `prompt` beside them may repeat it, or lead up to it."""
    count = 0
    for one, other in zip(row[first][:-1], row[second][:-1], strict=False):
        if one != other:
            break
        count += 1
    shared = row[first][:count]
    given = row.get("prompt")
    if isinstance(given, list):
        row["prompt"] = _joined(given, shared)
    elif shared:
        _replace_prompt(row, shared)
    else:
        raise UserError(
            f"{first!r} and {second!r} are whole conversations, but they don't start alike."
        )
    row[first] = row[first][count:]
    row[second] = row[second][count:]


def _joined(before: Messages, after: Messages) -> Messages:
    """Both in turn, or just the one that holds the other."""
    if before in (after[: len(before)], after[-len(before) :]):
        return after
    if after == before[-len(after) :]:
        return before
    return before + after


def _remove_repeated_prompt(row: dict[str, Any], name: str) -> None:
    """An answer that is a whole conversation starts with its prompt, which must not stand twice."""
    answer = row[name]
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        if answer[: len(prompt)] == prompt:
            row[name] = answer[len(prompt) :]
        return
    roles = [message["role"] for message in answer]
    opening = answer[: roles.index("assistant")] if "assistant" in roles else []
    if opening and (prompt is None or (isinstance(prompt, str) and _is_said_in(prompt, opening))):
        row["prompt"] = opening
        row[name] = answer[len(opening) :]


def _take_prompt_from_messages(row: dict[str, Any]) -> None:
    messages = row["messages"]
    text = row.get("prompt") or ""
    if is_blank(row.get("completion")):
        row.pop(
            "completion", None
        )  # A table has this column in every row, even in those that use `messages`.
    answers = [row[name] for name in ANSWERS if row.get(name) is not None]
    repeats_a_message = not is_blank(text) and _is_said_in(text, messages)

    # Beside an answer in another column, the last message may be that answer again, or the start of it.
    last = messages[-1]
    is_answered = last["role"] == "assistant" and (
        not answers
        or repeats_a_message
        or any(answer in (last["content"], [last]) for answer in answers)
    )
    prompt = messages[:-1] if is_answered else messages

    lacks_a_question = not prompt or prompt[-1]["role"] in ("system", "assistant")
    if lacks_a_question and not is_blank(text) and not _is_said_in(text, prompt):
        prompt = [*prompt, {"role": "user", "content": text}]
        row["messages"] = [*prompt, last] if is_answered else prompt
    _replace_prompt(row, prompt)


def _split_texts(row: dict[str, Any], chat: bool) -> None:
    chosen = row["chosen"]
    rejected = row["rejected"]
    if transcripts.is_transcript(chosen):
        prompt = transcripts.shared_prompt(chosen, rejected)
    else:
        # Cut before white space, so that no word is split and each answer keeps its leading space.
        shared = os.path.commonprefix([chosen, rejected])
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip()
    if not prompt:
        return
    if chat:
        raise UserError(
            "There is no 'prompt', and the start that 'chosen' and 'rejected' share does not show where the user's "
            """message ends. Name its column with --columns '{"prompt": "NAME"}', or train on the texts as they are, """
            "without --chat and without a system or tools column."
        )
    row["prompt"] = prompt
    row["chosen"] = chosen[len(prompt) :]
    row["rejected"] = rejected[len(prompt) :]
