"""Renders an assistant's turn as two texts: its prompt, and the answer that follows that prompt.

The prompt is always rendered as sampling renders it, with `add_generation_prompt=True`, so training
sees exactly what sampling would.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tunix_like.data.chat.answers import AnswerRenderer, Tools
from tunix_like.data.chat.thoughts import ThoughtFormat, without_second_opening
from tunix_like.data.reasoning import opened_reasoning
from tunix_like.errors import UserError, require
from tunix_like.models.hf.chat_fallbacks import Message, probe_call
from tunix_like.models.hf.chat_template import MARK, QUESTION, ChatTemplate


class Turn(NamedTuple):
    """The text of a prompt, and that of its answer, which ends in its only end token."""

    prompt: str
    answer: str


class TurnRenderer:
    """Renders prompts and answers. The messages that it gets have their control tokens escaped."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._thoughts = ThoughtFormat(template.source)
        self._answers = AnswerRenderer(template, self._thoughts)

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        """Returns the text that sampling continues.

        If the last message is the assistant's, it is a prefill: the start of the answer.
        """
        last = messages[-1]
        if last["role"] != "assistant":
            return self._generation_prompt(messages, tools)
        require(len(messages) > 1, "A prompt needs a message before the assistant's.")
        if last.get("tool_calls"):
            raise UserError("A prompt can't end in a tool call. Add the tool's result.")

        # The mark shows where the prefill ends, and the space whether the template trims answers.
        marked = {**last, "content": f"{last['content']}{MARK} "}
        turn = self.turn(messages[:-1], marked, tools)
        prefill, _, after_mark = turn.answer.partition(MARK)
        if not after_mark.startswith(" "):
            # As in transformers, a template that trims an answer also trims a prefill.
            prefill = prefill.rstrip()
        return turn.prompt + prefill

    def turn(self, history: Sequence[Message], message: Message, tools: Tools) -> Turn:
        """Renders the assistant's `message` after `history`."""
        prompt = self._generation_prompt(history, tools)
        return Turn(prompt, self._answers.render(history, prompt, message, tools))

    def continued_turn(self, messages: Sequence[Message], rest: Message, tools: Tools) -> Turn:
        """Renders the `rest` of an answer whose prefill is the last of `messages`."""
        require(
            not rest.get("reasoning_content"),
            "The prompt ends with the start of the answer, "
            "so the answer's reasoning must be in its content.",
        )
        prompt = self.prompt(messages, tools)
        prefill = messages[-1]["content"]
        trimmed_space = ""
        if prompt == prompt.rstrip():
            # White space that the template trimmed off the prefill moves into the answer.
            trimmed_space = prefill[len(prefill.rstrip()) :]

        content = MARK + trimmed_space + without_second_opening(prefill, rest["content"])
        short_prompt = self._generation_prompt([QUESTION], tools)
        body = self._answers.render_body(short_prompt, {**rest, "content": content}, tools)
        before_content, _, answer = body.partition(MARK)
        for call in rest.get("tool_calls", ()):
            if call["function"]["name"] not in answer:
                raise UserError(
                    f"The chat template starts this answer with {before_content!r:.60}, "
                    "so it can't follow the prompt's start of it."
                )
        return Turn(prompt, answer)

    def reply(self, messages: Sequence[Message]) -> str:
        """Returns the text from a sampled turn's end token, over `messages`, to the next answer.

        The template renders `messages` after a stand-in for the sampled turn, so that no earlier
        token is rendered again.
        """
        stand_in = _stand_in_turn(messages)
        after_mark = self._template.render([QUESTION, stand_in]).partition(MARK)[2]

        # This is what the model itself would have written after the mark, such as a call's end.
        sampled_tail = ""
        end_token = self._answers.end_token_pattern.search(after_mark)
        if end_token:
            sampled_tail = after_mark[: end_token.start()]
        elif "tool_calls" in stand_in:
            sampled_tail = after_mark.rstrip()

        next_prompt = self.prompt([QUESTION, stand_in, *messages], None)
        _, end_of_stand_in, reply = next_prompt.partition(MARK + sampled_tail)
        require(
            end_of_stand_in,
            "The chat template writes a turn anew once a reply follows it, "
            "so an episode can't go on.",
        )
        return reply

    def starts_in_thought(self, content: str) -> bool:
        """Returns whether an answer opens a thought, or closes one that its prompt opened."""
        if self._thoughts.starts_with_opening(content):
            return True
        return self._thoughts.closing in content and self._prompts_open_thought

    @functools.cached_property
    def _prompts_open_thought(self) -> bool:
        return bool(opened_reasoning(self._answers.short_prompt()))

    def _generation_prompt(self, history: Sequence[Message], tools: Tools) -> str:
        return self._template.render(history, tools, add_generation_prompt=True)


def _stand_in_turn(replies: Sequence[Message]) -> Message:
    """Returns an assistant's turn that holds one `MARK`, with a call for each tool's result."""
    calls: list[Message] = []
    for message in replies:
        if message["role"] == "tool":
            argument = "" if calls else MARK
            call_id = message.get("tool_call_id", "call00000")
            calls.append(probe_call(message.get("name", "tool"), argument, call_id))
    if calls:
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": "assistant", "content": MARK}
