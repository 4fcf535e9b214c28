"""Recognises and writes thoughts (blocks of reasoning) in the markers of one chat template."""

import re
from typing import NamedTuple

from tunix_like.data.chat.sentinels import DISGUISE
from tunix_like.data.reasoning import CHANNEL_NAME, REASONING_MARKERS, opened_reasoning
from tunix_like.models.hf.chat_fallbacks import Message
from tunix_like.models.hf.chat_template import any_of


class ThoughtLayout(NamedTuple):
    """The text that a model writes around the markers of a thought."""

    after_opening: str = ""
    before_closing: str = ""
    after_closing: str = ""


THOUGHT_LAYOUTS = {
    "<think>": ThoughtLayout("\n", "\n", "\n\n"),
    "<|channel>": ThoughtLayout("thought\n", "\n", ""),
}
# A thought that a template puts at the end of a prompt lies within this many characters of the end.
PROMPT_TAIL = 64


class ThoughtFormat:
    """The way in which a chat template marks reasoning.

    Attributes:
        opening: The marker that opens a thought. It is `<think>` if the template has none.
        closing: The marker that closes a thought.
        marker_pattern: Matches either marker.
    """

    def __init__(self, template_source: str) -> None:
        template_markers = []
        for opening, closing in REASONING_MARKERS:
            if opening in template_source or closing in template_source:
                template_markers.append((opening, closing))
        self._template_reads_thoughts = bool(template_markers)
        self.opening, self.closing = (template_markers or REASONING_MARKERS)[0]
        self.marker_pattern = any_of([self.opening, self.closing])
        self._layout = THOUGHT_LAYOUTS.get(self.opening, ThoughtLayout())

        opening_pattern = re.escape(self.opening)
        closing_pattern = re.escape(self.closing)
        empty_thought = rf"{opening_pattern}(?:{CHANNEL_NAME})?\s*{closing_pattern}\s*"
        self._empty_thought_at_start = re.compile(rf"\A\s*{empty_thought}")
        self._empty_thought_at_end = re.compile(rf"{empty_thought}\Z")
        self._closing_in_a_sentence = re.compile(rf"""[ `'"(]{closing_pattern}(?!\n)""")

    def starts_with_opening(self, text: str) -> bool:
        return text.lstrip().startswith(self.opening)

    def has_thought(self, content: str) -> bool:
        """Returns whether `content` has markers, and this template acts on markers."""
        if not self._template_reads_thoughts:
            return False
        return self.closing in content or self.starts_with_opening(content)

    def only_mentions_markers(self, prompt: str, message: Message) -> bool:
        """Returns whether an answer speaks of the markers, without starting with a thought."""
        content = message["content"]
        if self.closing not in content or self.starts_with_opening(content):
            return False
        if opened_reasoning(prompt[-PROMPT_TAIL:]) and not message.get("reasoning_content"):
            return False  # The content closes the thought that the prompt opened.

        before_closing = content.partition(self.closing)[0]
        if self.opening in before_closing:
            return True  # A real thought does not open in the middle of an answer.
        without_mentions = self._closing_in_a_sentence.sub("", content)
        return self.closing not in without_mentions

    def disguise_markers(self, content: str) -> str:
        """Puts `DISGUISE` into each marker, so that the template takes it for ordinary text."""

        def disguised(match: re.Match[str]) -> str:
            marker = match[0]
            return marker[0] + DISGUISE + marker[1:]

        return self.marker_pattern.sub(disguised, content)

    def thought_at_end(self, prompt: str) -> str:
        """Returns the opened or the empty thought in which `prompt` ends, or else ""."""
        tail = prompt[-PROMPT_TAIL:]
        empty_thought = self._empty_thought_at_end.search(tail)
        return empty_thought[0] if empty_thought else opened_reasoning(tail)

    def without_leading_empty_thought(self, text: str) -> str:
        return self._empty_thought_at_start.sub("", text)

    def write(self, reasoning: str, is_open: bool) -> str:
        """Returns `reasoning` as a thought. With `is_open`, the prompt has the opening marker."""
        layout = self._layout
        start = "" if is_open else self.opening + layout.after_opening
        return start + reasoning + layout.before_closing + self.closing + layout.after_closing


def without_second_opening(prompt: str, answer: str) -> str:
    """Removes the marker that opens the answer's thought, if `prompt` ends in that marker."""
    opened = opened_reasoning(prompt[-PROMPT_TAIL:])
    marker = opened.rstrip()
    if not opened or not answer.lstrip().startswith(marker):
        return answer
    space_after_marker = opened[len(marker) :]
    return answer.lstrip().removeprefix(marker).removeprefix(space_after_marker)
