"""Separates a model's reasoning from its answer, for scorers, tools and chat templates alike."""

import dataclasses
import functools
import re

# The texts that open and close a thought.
REASONING_MARKERS: tuple[tuple[str, str], ...] = (
    ("<think>", "</think>"),  # Qwen 3, DeepSeek, Phi-4, EXAONE 4
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
)
# Prompts ask for these, and chat templates take them for ordinary text.
PROMPTED_MARKERS = (("<reasoning>", "</reasoning>"), ("<thinking>", "</thinking>"))
# Gemma 4 names the channel that it opens. The name is no part of the thought.
CHANNEL_NAME = r"(?<=<\|channel>)thought\b"

_CLOSING_OF = dict(REASONING_MARKERS + PROMPTED_MARKERS)
_ANY_OPENING = "|".join(re.escape(opening) for opening, _ in REASONING_MARKERS)
_OPENING_AT_END = re.compile(rf"(?:{_ANY_OPENING})(?:{CHANNEL_NAME})?\s*+\Z")


@dataclasses.dataclass(frozen=True, slots=True)
class SplitCompletion:
    """A completion in two parts, without the markers.

    Attributes:
        reasoning: What the model thought. It is empty if the model did not think.
        answer: What the model said outside its thoughts. It is None if the text ends inside a thought.
    """

    reasoning: str
    answer: str | None


def opened_reasoning(prompt_tail: str) -> str:
    """Returns the end of a prompt that has opened a thought, such as `"<think>\\n"`, or "" if it has opened none."""
    match = _OPENING_AT_END.search(prompt_tail)
    return match[0] if match else ""


@functools.cache
def _any_marker(prompted: bool) -> re.Pattern[str]:
    pairs = REASONING_MARKERS + PROMPTED_MARKERS if prompted else REASONING_MARKERS
    markers = "|".join(re.escape(marker) for pair in pairs for marker in pair)
    return re.compile(f"({markers})(?:{CHANNEL_NAME})?")


def split_reasoning(text: str, prefill: str = "", prompted: bool = True) -> SplitCompletion:
    """Splits a completion into its reasoning and its answer.

    A text without markers is all answer, and is returned as it is. Otherwise each part loses the white space at its
    ends, and parts of one kind are joined by a line break. A closing marker that nothing opened makes all the text
    before it reasoning, as it does in the chat templates of reasoning models.

    Args:
        text: What the model wrote.
        prefill: The end of the prompt, if that has opened a thought already. `opened_reasoning` finds it.
        prompted: Whether the markers that prompts ask for count, beside those of chat templates.
    """
    first, *rest = _any_marker(prompted).split(prefill + text)
    if not rest:
        return SplitCompletion("", text)

    thoughts: list[str] = []
    answers = [first]
    awaited_closing = None
    for marker, following in zip(rest[::2], rest[1::2], strict=True):
        if marker == awaited_closing:
            awaited_closing = None
        elif awaited_closing is None and marker in _CLOSING_OF:
            awaited_closing = _CLOSING_OF[marker]
        elif awaited_closing is None:
            thoughts.extend(answers)
            answers.clear()
        (thoughts if awaited_closing else answers).append(following)
    return SplitCompletion(_joined(thoughts), None if awaited_closing else _joined(answers))


def _joined(parts: list[str]) -> str:
    return "\n".join(part.strip() for part in parts if part.strip())
