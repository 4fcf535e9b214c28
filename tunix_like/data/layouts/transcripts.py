"""Reads conversations that are one text with "Human:" and "Assistant:", as in Anthropic's HH."""

import itertools
import re
from typing import Any

from tunix_like.data.layouts.names import ANSWER_COLUMNS, PAIR_COLUMNS
from tunix_like.data.messages import Messages

SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
ROLE_OF_SPEAKER = {"Human": "user", "Assistant": "assistant"}


def is_transcript(value: object) -> bool:
    """Returns whether `value` is a text that starts with "Human:" and has an "Assistant:"."""
    if not isinstance(value, str):
        return False
    first = SPEAKER.match(value)
    return first is not None and first[1] == "Human" and "Assistant" in SPEAKER.findall(value)


def up_to_last_answer(transcript: str) -> str:
    """Returns the text up to and including its last "Assistant:", or "" if it has none."""
    end = 0
    for speaker in SPEAKER.finditer(transcript):
        if speaker[1] == "Assistant":
            end = speaker.end()
    return transcript[:end]


def convert_to_messages(row: dict[str, Any]) -> None:
    """Replaces the transcripts in a row's prompt, its pair or its `text` with messages."""
    if is_transcript(row.get("prompt")):
        prompt = _parse(row["prompt"])
        if prompt[-1] == {"role": "assistant", "content": ""}:
            # A last "Assistant:" only asks for the answer, which the chat template now does. The
            # space that followed it is no part of the answer.
            prompt.pop()
            for name in ANSWER_COLUMNS:
                if isinstance(row.get(name), str) and not is_transcript(row[name]):
                    row[name] = row[name].removeprefix(" ")
        row["prompt"] = prompt

    for first, second in PAIR_COLUMNS:
        if is_transcript(row.get(first)) and is_transcript(row.get(second)):
            row[first] = _parse(row[first])
            row[second] = _parse(row[second])

    if row.get("prompt") is None and not row.get("messages") and is_transcript(row.get("text")):
        row["messages"] = _parse(row["text"])


def _parse(transcript: str) -> Messages:
    """Returns a transcript's messages. A speaker who is named twice running gets one message."""
    pieces = SPEAKER.split(transcript)  # ["", speaker, text, speaker, text, ...]
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    messages = []
    for speaker, same_speaker in itertools.groupby(turns, key=lambda turn: turn[0]):
        content = "\n\n".join(text.strip() for _, text in same_speaker)
        messages.append({"role": ROLE_OF_SPEAKER[speaker], "content": content.strip()})
    return messages
