"""Conversations that are written as one text, with "Human:" and "Assistant:" before the turns, as in Anthropic's HH."""

import os
import re
from typing import Any

SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
ROLE_OF = {"Human": "user", "Assistant": "assistant"}


def is_transcript(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    first = SPEAKER.match(value)
    return first is not None and first[1] == "Human" and "Assistant" in SPEAKER.findall(value)


def turns_of(transcript: str) -> list[dict[str, str]]:
    """The messages of a transcript. A speaker who is named twice in a row has one turn."""
    pieces = SPEAKER.split(transcript)
    turns: list[tuple[str, list[str]]] = []
    for speaker, text in zip(pieces[1::2], pieces[2::2], strict=True):
        if not turns or turns[-1][0] != speaker:
            turns.append((speaker, []))
        turns[-1][1].append(text.strip())
    return [
        {"role": ROLE_OF[speaker], "content": "\n\n".join(texts).strip()}
        for speaker, texts in turns
    ]


def shared_prompt(first: str, second: str) -> str:
    """All up to the last "Assistant:" that two transcripts share, or nothing if they share none."""
    shared = os.path.commonprefix([first, second])
    ends = [speaker.end() for speaker in SPEAKER.finditer(shared) if speaker[1] == "Assistant"]
    return shared[: ends[-1]] if ends else ""
