"""Works out the text that a model should write after a prompt, for an assistant's message.

The simple way is to render the conversation with the message, and to cut off the prompt. But that
text need not start with the prompt, nor hold all of the answer: Mistral's template moves the system
text, DeepSeek's removes reasoning, and Gemma 4's ends only a prompt with an empty thought. So three
ways are tried in turn:

1. Render the message after its real history.
2. Render it after a one-line question, in case only the history was in the way.
3. Write the thought ourselves, and have the template render only the rest.
"""

import functools
from collections.abc import Sequence

from tunix_like.data.chat.sentinels import DISGUISE, TRACER
from tunix_like.data.chat.thoughts import ThoughtFormat, without_second_opening
from tunix_like.data.messages.tools import Tool
from tunix_like.data.reasoning import REASONING_FIELDS, split_reasoning
from tunix_like.errors import UserError, require
from tunix_like.models.hf.chat_fallbacks import Message
from tunix_like.models.hf.chat_template import QUESTION, ChatTemplate, any_of

Tools = Sequence[Tool] | None

NO_END_TOKEN = "The tokenizer has no end token to close an answer with."


class ReasoningIsOff(UserError):
    """An answer has reasoning, but its prompt ends in a thought that is already closed."""


class AnswerRenderer:
    """Renders answers under one chat template. Each answer ends in its only end token."""

    def __init__(self, template: ChatTemplate, thoughts: ThoughtFormat) -> None:
        self._template = template
        self._thoughts = thoughts
        self.end_token_pattern = any_of(template.end_tokens)

    def render(
        self, history: Sequence[Message], prompt: str, message: Message, tools: Tools
    ) -> str:
        """Returns the text of `message`. `prompt` is what the template renders for `history`."""
        thoughts = self._thoughts
        if thoughts.only_mentions_markers(prompt, message):
            message = {**message, "content": thoughts.disguise_markers(message["content"])}
        if message.get("reasoning_content") and thoughts.has_thought(message["content"]):
            raise UserError(
                "An answer has reasoning both in a field and in its content, "
                f"before {thoughts.closing}. Keep one of them."
            )

        answer = self._render_after(history, prompt, message, tools)
        if answer is None:
            answer = self._render_without_history(prompt, message, tools)
        return answer.replace(DISGUISE, "")

    def short_prompt(self, tools: Tools = None) -> str:
        """Returns the prompt of a conversation that has only the one-line `QUESTION`."""
        if not tools:
            return self._short_prompt_without_tools
        return self._template.render([QUESTION], tools, add_generation_prompt=True)

    @functools.cached_property
    def _short_prompt_without_tools(self) -> str:
        return self._template.render([QUESTION], None, add_generation_prompt=True)

    def _render_without_history(self, prompt: str, message: Message, tools: Tools) -> str:
        """Tries the second way, and then the third."""
        if not message.get("tool_calls"):
            tools = None
        short_prompt = self.short_prompt(tools)
        if self._thoughts.thought_at_end(short_prompt) == self._thoughts.thought_at_end(prompt):
            answer = self._render_after([QUESTION], short_prompt, message, tools)
            if answer is not None:
                return answer
        return self._assemble(prompt, short_prompt, message, tools)

    def _render_after(
        self, history: Sequence[Message], prompt: str, message: Message, tools: Tools
    ) -> str | None:
        """Returns what the template writes for `message` after `prompt`.

        It returns None if the template changes the prompt, or omits a part of the answer.
        """
        thoughts = self._thoughts
        if thoughts.has_thought(message["content"]):
            split = split_reasoning(message["content"], prompted=False)
            if split.answer is None:
                return None
            expected_parts = [split.reasoning, thoughts.closing, split.answer]
        else:
            message, expected_parts = _with_tracers(message)

        rendered = self._template.render([*history, message], tools)
        if not rendered.startswith(prompt):
            return None
        answer = self._up_to_end_token(rendered[len(prompt) :])
        if not _contains_in_order(answer, _call_names(message)):
            return None
        if not _contains_in_order(answer, expected_parts):
            # That is fine if only the template's filters changed the text, or if the prompt ends in
            # its first words. In both cases, the template has kept the text's start and its end.
            keeps_ends = answer.count(TRACER) == len(expected_parts)
            if not keeps_ends or not self._keeps_start_of_content(history, message, tools):
                return None
        if thoughts.thought_at_end(prompt) and thoughts.starts_with_opening(answer):
            return None  # The answer would open a second thought.
        return answer.replace(TRACER, "")

    def _keeps_start_of_content(
        self, history: Sequence[Message], message: Message, tools: Tools
    ) -> bool:
        """Returns whether the template writes the content's start, which may be reasoning."""
        content = message["content"].lstrip()
        if not content:
            return True
        start_mark = DISGUISE * 2  # A disguised marker has only one.
        marked = {**message, "content": start_mark + content}
        return start_mark in self._template.render([*history, marked], tools)

    def _assemble(self, prompt: str, short_prompt: str, message: Message, tools: Tools) -> str:
        """Returns the reasoning in the model's markers, and the rest as the template writes it."""
        thoughts = self._thoughts
        content = message["content"]
        reasoning = message.get("reasoning_content", "").strip()
        if message.get("tool_calls") and thoughts.closing in content and not reasoning:
            # A template may put the content after the calls, but the thought must come first.
            split = split_reasoning(content, prompted=False)
            if split.answer is not None:
                content = split.answer
                reasoning = split.reasoning

        prompt_thought = thoughts.thought_at_end(prompt)
        prompt_closes_thought = thoughts.closing in prompt_thought
        prompt_opens_thought = bool(prompt_thought) and not prompt_closes_thought
        if prompt_closes_thought and reasoning:
            raise self._reasoning_is_off()

        content_has_thought = thoughts.has_thought(content)
        if content_has_thought and prompt_closes_thought:
            split = split_reasoning(content, prompted=False)
            if split.reasoning or split.answer is None:
                raise self._reasoning_is_off()
            content = split.answer  # Its thought is empty, and the prompt has one already.
        elif content_has_thought:
            content = without_second_opening(prompt_thought, content)

        body = self.render_body(short_prompt, {**message, "content": content}, tools)
        needs_thought = bool(reasoning) or prompt_opens_thought
        if content_has_thought or not needs_thought:
            return body
        return thoughts.write(reasoning, is_open=prompt_opens_thought) + body.lstrip()

    def render_body(self, short_prompt: str, message: Message, tools: Tools) -> str:
        """Returns the message's content, calls and end token, without its reasoning fields.

        The template sees a tracer in place of the content, so it can't remove a thought from that.
        """
        content = message["content"]
        has_calls = bool(message.get("tool_calls"))
        text = content.strip()
        stand_in = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if text or not has_calls:
            stand_in["content"] = content.replace(text, TRACER, 1)
        rendered = self._template.render([QUESTION, stand_in], tools)

        bare_prompt = short_prompt.removesuffix(self._thoughts.thought_at_end(short_prompt))
        body = ""
        if rendered.startswith(bare_prompt):
            after_prompt = rendered[len(bare_prompt) :]
            body = self._up_to_end_token(self._thoughts.without_leading_empty_thought(after_prompt))

        if not has_calls and TRACER not in body:
            # The rendering does not start with the prompt, so the answer starts at its content.
            require(
                TRACER in rendered,
                "The chat template leaves out the text of the assistant's messages.",
            )
            content_start = rendered.index(TRACER)
            body = self._up_to_end_token(rendered[content_start:])
            text = _without_prompts_opener(text, bare_prompt, rendered[:content_start])

        require(
            _contains_in_order(body, _call_names(message)),
            "The chat template does not write this answer's tool calls after the prompt that it "
            "renders for them.",
        )
        if text and TRACER not in body:
            self._require_text_can_precede(body, text)
            body = TRACER + body
        return body.replace(TRACER, self._apply_filters(text, stand_in, tools))

    def _require_text_can_precede(self, calls: str, text: str) -> None:
        """Refuses text before calls, unless they open with a token that tells them from it."""
        added_tokens = tuple(self._template.tokenizer.get_added_vocab())
        if not calls.lstrip().startswith(added_tokens):
            raise UserError(
                "The chat template has no place for text beside a tool call, and an answer has "
                f'{text!r:.60}. Remove that text, or give the message "weight": 0.'
            )

    def _apply_filters(self, text: str, message: Message, tools: Tools) -> str:
        """Returns `text` after the template's filters, such as `tojson`, with its thought kept."""
        marker_pattern = self._thoughts.marker_pattern
        markers = marker_pattern.findall(text)
        traced = TRACER + marker_pattern.sub(TRACER, text) + TRACER
        rendered = self._template.render([QUESTION, {**message, "content": traced}], tools)
        pieces = rendered.split(TRACER)[1:-1]
        if len(pieces) != len(markers) + 1:
            return text

        filtered = pieces[0]
        for marker, piece in zip(markers, pieces[1:], strict=True):
            filtered += marker + piece
        return filtered

    def _up_to_end_token(self, answer: str) -> str:
        """Cuts `answer` after its first end token, or adds the tokenizer's if it has none."""
        end_token = self.end_token_pattern.search(answer)
        if end_token:
            return answer[: end_token.end()]
        eos_token = self._template.tokenizer.eos_token
        require(eos_token, NO_END_TOKEN)
        return answer.rstrip() + eos_token

    def _reasoning_is_off(self) -> ReasoningIsOff:
        """Returns the error, which suggests `enable_thinking` if that would help."""
        prompt = self._template.probe([QUESTION], add_generation_prompt=True, enable_thinking=True)
        if prompt and self._thoughts.closing not in self._thoughts.thought_at_end(prompt):
            remedy = (
                'Set chat_template_kwargs to {"enable_thinking": true}, '
                "for training and for sampling."
            )
        else:
            remedy = "Remove the reasoning."
        return ReasoningIsOff(
            "An answer has reasoning, but the chat template ends its prompt with an empty thought. "
            + remedy
        )


def _with_tracers(message: Message) -> tuple[Message, list[str]]:
    """Returns the message with a tracer after its reasoning and its content, and those two texts.

    With a tracer at its end, a short text can't be mistaken for the template's own words.
    """
    content = message["content"]
    reasoning = message.get("reasoning_content", "")
    traced = {**message, "content": _with_tracer_at_end(content)}
    if reasoning:
        traced |= dict.fromkeys(REASONING_FIELDS, _with_tracer_at_end(reasoning))
    texts = [text.strip() + TRACER for text in (reasoning, content) if text.strip()]
    return traced, texts


def _with_tracer_at_end(text: str) -> str:
    """Puts a tracer before the text's trailing white space, which a template may trim."""
    trimmed = text.rstrip()
    if not trimmed:
        return text
    return trimmed + TRACER + text[len(trimmed) :]


def _without_prompts_opener(text: str, prompt: str, before_content: str) -> str:
    """Removes from `text` an opener, such as `<reasoning>`, in which the prompt ends already.

    The opener is what `prompt` has after `before_content`, the text before a finished answer.
    """
    opener = prompt.removeprefix(before_content).strip()
    if not opener or not text.startswith(opener):
        return text
    space_after_opener = prompt[len(prompt.rstrip()) :]
    return text.removeprefix(opener).removeprefix(space_after_opener)


def _call_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls") or ()]


def _contains_in_order(text: str, parts: Sequence[str]) -> bool:
    position = 0
    for part in parts:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True
