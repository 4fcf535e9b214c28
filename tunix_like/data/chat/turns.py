"""The text of an assistant's turn: the prompt that sampling renders for it, and the answer that follows that prompt.

A template's rendering of a whole conversation need not start with that prompt, nor hold all of the answer. Mistral's
moves the system text, DeepSeek's removes reasoning, and Gemma 4's ends only a prompt with an empty thought. So the
prompt is always rendered as a prompt, and the template is asked only how it writes the answer.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tunix_like.data.reasoning import (
    CHANNEL_NAME,
    REASONING_MARKERS,
    opened_reasoning,
    split_reasoning,
)
from tunix_like.errors import UserError, require
from tunix_like.models.hf.chat_fallbacks import Message, probe_call
from tunix_like.models.hf.chat_template import MARK, QUESTION, ChatTemplate, any_of

Tools = Sequence[Any] | None

# The names under which templates read a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# What models write after a thought's opening marker, before its closing marker, and after that.
THOUGHT_LAYOUTS = {"<think>": ("\n", "\n", "\n\n"), "<|channel>": ("thought\n", "\n", "")}
# A thought that a template puts at the end of a prompt lies within this many characters of that end.
PROMPT_TAIL = 64
# Like MARK, a code point for internal use. It shows that a piece of an answer came through the template.
TRACER = "\ufdd3"
# Another one. Inside a thought's marker, it keeps the template from acting on a marker that an answer only mentions.
DISGUISE = "\ufdd4"


class Turn(NamedTuple):
    prompt: str
    answer: str  # ends in its only end token


class ReasoningIsOff(UserError):
    """An answer has reasoning, but its prompt ends in a thought that is already closed."""


class TurnRenderer:
    """Renders prompts and answers. The messages that it gets have their control tokens escaped."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        own_markers = [
            pair for pair in REASONING_MARKERS if any(marker in template.source for marker in pair)
        ]
        self._reads_thoughts = bool(own_markers)
        self.opening, self.closing = (own_markers or REASONING_MARKERS)[0]
        empty_thought = (
            rf"{re.escape(self.opening)}(?:{CHANNEL_NAME})?\s*{re.escape(self.closing)}\s*"
        )
        self._empty_thought_at_start = re.compile(rf"\A\s*{empty_thought}")
        self._empty_thought_at_end = re.compile(rf"{empty_thought}\Z")
        self._end_token = any_of(template.end_tokens)
        self._marker = any_of([self.opening, self.closing])
        self._closing_in_a_sentence = re.compile(rf"""[ `'"(]{re.escape(self.closing)}(?!\n)""")

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        """The text that sampling continues. If the last message is the assistant's, it is the start of the answer."""
        last = messages[-1]
        if last["role"] != "assistant":
            return self._prompt_after(messages, tools)
        require(len(messages) > 1, "A prompt needs a message before the assistant's.")
        require(
            not last.get("tool_calls"), "A prompt can't end in a tool call. Add the tool's result."
        )
        prompt, answer = self.turn(
            messages[:-1], {**last, "content": f"{last['content']}{MARK} "}, tools
        )
        begun, _, rest = answer.partition(MARK)
        # As in transformers, a template that trims an answer also trims the start of one.
        return prompt + (begun if rest.startswith(" ") else begun.rstrip())

    def turn(self, history: Sequence[Message], message: Message, tools: Tools) -> Turn:
        """The assistant's `message` after `history`."""
        prompt = self._prompt_after(history, tools)
        if self._only_mentions_markers(prompt, message):
            disguised = self._marker.sub(
                lambda marker: marker[0][0] + DISGUISE + marker[0][1:], message["content"]
            )
            message = {**message, "content": disguised}
        require(
            not (message.get("reasoning_content") and self._holds_thought(message["content"])),
            f"An answer has reasoning both in a field and in its content, before {self.closing}. Keep one of them.",
        )
        answer = self._as_template_writes(history, prompt, message, tools)
        if answer is None:
            # The history may be all that is in the way, so the template is asked again without it.
            tools = tools if message.get("tool_calls") else None
            short_prompt = self._prompt_after([QUESTION], tools) if tools else self._shortest_prompt
            if self._thought_at_end(short_prompt) == self._thought_at_end(prompt):
                answer = self._as_template_writes([QUESTION], short_prompt, message, tools)
            if answer is None:
                answer = self._assembled(prompt, short_prompt, message, tools)
        return Turn(prompt, answer.replace(DISGUISE, ""))

    def continued_turn(self, messages: Sequence[Message], rest: Message, tools: Tools) -> Turn:
        """The `rest` of the answer that the last of `messages` begins."""
        require(
            not rest.get("reasoning_content"),
            "The prompt ends with the start of the answer, so the answer's reasoning must be in its content.",
        )
        prompt, begun = self.prompt(messages, tools), messages[-1]["content"]
        trimmed_space = begun[len(begun.rstrip()) :] if prompt == prompt.rstrip() else ""
        content = MARK + trimmed_space + without_second_opening(begun, rest["content"])
        written = self._without_thought(
            self._prompt_after([QUESTION], tools), {**rest, "content": content}, tools
        )
        before, _, answer = written.partition(MARK)
        require(
            all(call["function"]["name"] in answer for call in rest.get("tool_calls", ())),
            f"The chat template starts this answer with {before!r:.60}, so it can't follow the prompt's start of it.",
        )
        return Turn(prompt, answer)

    def reply(self, messages: Sequence[Message]) -> str:
        """The text from the end token of a sampled turn, over `messages`, to where the next answer starts.

        The template renders them after a stand-in for the turn, so that no earlier token is rendered again.
        """
        results = [message for message in messages if message["role"] == "tool"]
        calls = [
            probe_call(
                result.get("name", "tool"),
                "" if i else MARK,
                result.get("tool_call_id", "call00000"),
            )
            for i, result in enumerate(results)
        ]
        said = {"content": "", "tool_calls": calls} if calls else {"content": MARK}
        stand_in = {"role": "assistant", **said}
        ending = self.template.render([QUESTION, stand_in]).partition(MARK)[2]
        sampled = ""  # what the model itself wrote after the mark
        if end := self._end_token.search(ending):
            sampled = ending[: end.start()]
        elif calls:
            sampled = ending.rstrip()
        _, found, text = self.prompt([QUESTION, stand_in, *messages], None).partition(
            MARK + sampled
        )
        require(
            found,
            "The chat template writes a turn anew once a reply follows it, so an episode can't go on.",
        )
        return text

    @functools.cached_property
    def opens_thought(self) -> bool:
        """Whether a prompt ends inside a thought."""
        return bool(opened_reasoning(self._shortest_prompt))

    @functools.cached_property
    def _shortest_prompt(self) -> str:
        return self._prompt_after([QUESTION], None)

    def _prompt_after(self, history: Sequence[Message], tools: Tools) -> str:
        return self.template.render(history, tools, add_generation_prompt=True)

    def _holds_thought(self, content: str) -> bool:
        """Whether `content` has markers that this template reads. To other templates, they are ordinary text."""
        return self._reads_thoughts and (
            self.closing in content or content.lstrip().startswith(self.opening)
        )

    def _only_mentions_markers(self, prompt: str, message: Message) -> bool:
        """Whether the content speaks of a thought's markers, and does not start with a thought."""
        content = message["content"]
        if self.closing not in content or content.lstrip().startswith(self.opening):
            return False
        if opened_reasoning(prompt[-PROMPT_TAIL:]) and not message.get("reasoning_content"):
            return False
        opens_midway = self.opening in content.partition(self.closing)[0]
        return opens_midway or self.closing not in self._closing_in_a_sentence.sub("", content)

    def _thought_at_end(self, prompt: str) -> str:
        """The opened or empty thought in which `prompt` ends, if any."""
        tail = prompt[-PROMPT_TAIL:]
        empty = self._empty_thought_at_end.search(tail)
        return empty[0] if empty else opened_reasoning(tail)

    def _as_template_writes(
        self, history: Sequence[Message], prompt: str, message: Message, tools: Tools
    ) -> str | None:
        """What the template writes after `prompt`, or None if it changes the prompt or omits part of the answer."""
        content, reasoning = message["content"], message.get("reasoning_content", "")
        marked = dict(message)
        if self._holds_thought(content):
            split = split_reasoning(content, prompted=False)
            if split.answer is None:
                return None
            parts = [split.reasoning, self.closing, split.answer]
        else:
            # With a mark at its end, a short text can't be mistaken for the template's own words.
            parts = [text.strip() + TRACER for text in (reasoning, content) if text.strip()]
            marked["content"] = _marked_at_end(content)
            if reasoning:
                marked |= dict.fromkeys(REASONING_FIELDS, _marked_at_end(reasoning))
        whole = self.template.render([*history, marked], tools)
        if not whole.startswith(prompt):
            return None
        answer = self._ended(whole[len(prompt) :])
        if not _holds_in_order(answer, _call_names(message)):
            return None
        if not _holds_in_order(answer, parts):
            # The template's filters may have changed the text, or the prompt may end in its first words.
            keeps_the_ends = answer.count(TRACER) == len(parts)
            if not (keeps_the_ends and self._keeps_the_start(history, marked, tools)):
                return None
        if self._thought_at_end(prompt) and answer.lstrip().startswith(self.opening):
            return None
        return answer.replace(TRACER, "")

    def _keeps_the_start(self, history: Sequence[Message], message: Message, tools: Tools) -> bool:
        """Whether the template writes the content from its start. One that removes reasoning does not."""
        if not message["content"].strip():
            return True
        return DISGUISE * 2 in self.template.render(
            [*history, {**message, "content": DISGUISE * 2 + message["content"].lstrip()}], tools
        )

    def _assembled(self, prompt: str, short_prompt: str, message: Message, tools: Tools) -> str:
        """The answer's reasoning in the model's markers, and then the rest as the template writes it."""
        content, reasoning = message["content"], message.get("reasoning_content", "").strip()
        if message.get("tool_calls") and self.closing in content and not reasoning:
            # A template may put the content after the calls, but the thought must come first.
            split = split_reasoning(content, prompted=False)
            if split.answer is not None:
                content, reasoning = split.answer, split.reasoning
        thought_so_far = self._thought_at_end(prompt)
        is_open = bool(thought_so_far) and self.closing not in thought_so_far
        in_content = self._holds_thought(content)
        if thought_so_far and not is_open:
            split = split_reasoning(content, prompted=False)
            if reasoning or (in_content and (split.reasoning or split.answer is None)):
                raise self._reasoning_is_off()
            content = (split.answer or "") if in_content else content
        elif in_content:
            content = without_second_opening(thought_so_far, content)

        rest = self._without_thought(short_prompt, {**message, "content": content}, tools)
        if in_content or not (reasoning or is_open):
            return rest
        after_opening, before_closing, after_closing = THOUGHT_LAYOUTS.get(
            self.opening, ("", "", "")
        )
        opening = "" if is_open else self.opening + after_opening
        return opening + reasoning + before_closing + self.closing + after_closing + rest.lstrip()

    def _without_thought(self, short_prompt: str, message: Message, tools: Tools) -> str:
        """The message's content, calls and end token. The template sees a mark in place of the content."""
        content, calls = message["content"], message.get("tool_calls")
        text = content.strip()
        stand_in = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if text or not calls:
            stand_in["content"] = content.replace(text, TRACER, 1)
        whole = self.template.render([QUESTION, stand_in], tools)
        header = short_prompt.removesuffix(self._thought_at_end(short_prompt))
        written = ""
        if whole.startswith(header):
            written = self._ended(self._empty_thought_at_start.sub("", whole[len(header) :]))

        if not calls and TRACER not in written:
            require(
                TRACER in whole,
                "The chat template leaves out the text of the assistant's messages.",
            )
            written = self._ended(whole[whole.index(TRACER) :])
            # The prompt may end in an opener of its own, which an answer need not repeat.
            opener = header.removeprefix(whole[: whole.index(TRACER)]).strip()
            if opener and text.startswith(opener):
                text = text.removeprefix(opener).removeprefix(header[len(header.rstrip()) :])
        require(
            _holds_in_order(written, _call_names(message)),
            "The chat template does not write this answer's tool calls after the prompt that it renders for them.",
        )
        if text and TRACER not in written:
            # Text may go before calls that open with a token of their own, since they can still be told from it.
            require(
                written.lstrip().startswith(tuple(self.template.tokenizer.get_added_vocab())),
                f"The chat template has no place for text beside a tool call, and an answer has {text!r:.60}. "
                'Remove that text, or give the message "weight": 0.',
            )
            written = TRACER + written
        return written.replace(TRACER, self._filtered(text, stand_in, tools))

    def _filtered(self, text: str, message: Message, tools: Tools) -> str:
        """`text` after the filters that the template applies to a content, but with any thought left in it."""
        markers = self._marker.findall(text)
        traced = TRACER + self._marker.sub(TRACER, text) + TRACER
        pieces = self.template.render([QUESTION, {**message, "content": traced}], tools).split(
            TRACER
        )[1:-1]
        if len(pieces) != len(markers) + 1:
            return text
        return "".join(piece + marker for piece, marker in zip(pieces, [*markers, ""], strict=True))

    def _ended(self, answer: str) -> str:
        """`answer` up to its first end token. If the template wrote none, the tokenizer's is added."""
        if end := self._end_token.search(answer):
            return answer[: end.end()]
        require(
            self.template.tokenizer.eos_token,
            "The tokenizer has no end token to close an answer with.",
        )
        return answer.rstrip() + self.template.tokenizer.eos_token

    def _reasoning_is_off(self) -> ReasoningIsOff:
        thinking = self.template.probe([QUESTION], add_generation_prompt=True, enable_thinking=True)
        remedy = "Remove the reasoning."
        if thinking and self.closing not in self._thought_at_end(thinking):
            remedy = """Set chat_template_kwargs to {"enable_thinking": true}, for training and for sampling."""
        return ReasoningIsOff(
            f"An answer has reasoning, but the chat template ends its prompt with an empty thought. {remedy}"
        )


def without_second_opening(prompt: str, answer: str) -> str:
    """`answer` without the marker that opens its thought, if `prompt` already ends in that marker."""
    opened = opened_reasoning(prompt[-PROMPT_TAIL:])
    marker = opened.rstrip()
    if not opened or not answer.lstrip().startswith(marker):
        return answer
    return answer.lstrip().removeprefix(marker).removeprefix(opened[len(marker) :])


def _call_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls") or ()]


def _marked_at_end(text: str) -> str:
    """`text` with a mark before its trailing white space, which a template may trim."""
    kept = text.rstrip()
    return kept + TRACER + text[len(kept) :] if kept else text


def _holds_in_order(text: str, parts: Sequence[str]) -> bool:
    position = 0
    for part in parts:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True
