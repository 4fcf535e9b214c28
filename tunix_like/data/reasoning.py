"""Separates a model's reasoning from its answer, for scorers, tools and chat templates alike.

A "thought" is one block of reasoning between two markers, such as `<think>` and `</think>`.
"""

import dataclasses
import functools
import re

# The texts that open and close a thought.
REASONING_MARKERS: tuple[tuple[str, str], ...] = (
    ("<think>", "</think>"),  # Qwen 3, DeepSeek, Phi-4, EXAONE 4
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
)
# Prompts ask for these markers, and chat templates take them for ordinary text.
PROMPTED_MARKERS = (("<reasoning>", "</reasoning>"), ("<thinking>", "</thinking>"))
# Gemma 4 names the channel that it opens. The name is no part of the thought.
CHANNEL_NAME = r"(?<=<\|channel>)thought\b"
# The fields of a message in which chat templates look for its reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_CLOSING_OF = dict(REASONING_MARKERS + PROMPTED_MARKERS)
_ANY_OPENING = "|".join(re.escape(opening) for opening, _ in REASONING_MARKERS)
_OPENING_AT_END = re.compile(rf"(?:{_ANY_OPENING})(?:{CHANNEL_NAME})?\s*+\Z")


@dataclasses.dataclass(frozen=True, slots=True)
class SplitCompletion:
    """A completion in two parts, without the markers.

    Attributes:
        reasoning: What the model thought. It is empty if the model did not think.
        answer: What the model said outside its thoughts, or None if the text ends inside one.
    """

    reasoning: str
    answer: str | None


def opened_reasoning(prompt_tail: str) -> str:
    """Returns the opening marker in which a prompt ends, such as `"<think>\\n"`, or else ""."""
    match = _OPENING_AT_END.search(prompt_tail)
    return match[0] if match else ""


def split_reasoning(text: str, prefill: str = "", prompted: bool = True) -> SplitCompletion:
    """Splits a completion into its reasoning and its answer.

    A text without markers is all answer, and is returned as it is. Otherwise each part loses the
    white space at its ends, and parts of one kind are joined by a line break. A closing marker that
    nothing opened makes all the text before it reasoning, as it does in the chat templates of
    reasoning models.

    Args:
        text: What the model wrote.
        prefill: The end of the prompt, if that has opened a thought. `opened_reasoning` finds it.
        prompted: Whether the markers that prompts ask for count, beside those of chat templates.
    """
    # The split gives [text, marker, text, marker, text, ...].
    first_part, *rest = _any_marker(prompted).split(prefill + text)
    if not rest:
        return SplitCompletion("", text)

    thoughts: list[str] = []
    answers = [first_part]
    awaited_closing = None  # It is set while a thought is open.
    for marker, part in zip(rest[::2], rest[1::2], strict=True):
        if awaited_closing:
            if marker == awaited_closing:
                awaited_closing = None
        elif marker in _CLOSING_OF:
            awaited_closing = _CLOSING_OF[marker]
        else:  # Nothing opened this closing marker.
            thoughts.extend(answers)
            answers.clear()

        if awaited_closing:
            thoughts.append(part)
        else:
            answers.append(part)

    answer = None if awaited_closing else _join_parts(answers)
    return SplitCompletion(_join_parts(thoughts), answer)


@functools.cache
def _any_marker(prompted: bool) -> re.Pattern[str]:
    """Returns a pattern whose one group is any opening or closing marker."""
    pairs = REASONING_MARKERS
    if prompted:
        pairs += PROMPTED_MARKERS
    markers = "|".join(re.escape(marker) for pair in pairs for marker in pair)
    return re.compile(f"({markers})(?:{CHANNEL_NAME})?")


def _join_parts(parts: list[str]) -> str:
    return "\n".join(part.strip() for part in parts if part.strip())
