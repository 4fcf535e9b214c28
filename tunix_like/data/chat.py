"""Text and messages to token ids, and back. This is the only place that renders a chat template."""

import copy
import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from tunix_like.data.chat_fallbacks import Message, fold_system, inline_tools
from tunix_like.errors import UserError, require
from tunix_like.models.folder import Tokenizer

Prompt = str | Sequence[Message]

# Templates that print today's date get Llama 3's own fallback, so that a run has the same tokens on any day.
TODAY = re.compile(r"strftime_now\(\s*([\"'])(.*?)\1\s*\)")
FIXED_DATE = datetime.datetime(2024, 7, 26)
# Unicode sets these code points aside for a program's internal use. Between them stands an escaped token's number.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
ESCAPED = re.compile(f"{OPEN}([0-9]+){CLOSE}")


class PromptText(NamedTuple):
    text: str
    is_rendered: bool  # by the chat template, so that it has its control tokens, and escapes for others


class ChatCodec:
    """A tokenizer and its chat template.

    Control tokens come only from the template: where a message holds the text of one, it is encoded as text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._variables: dict[str, Any] = {}
        self._control = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        # Tags such as <tool_call> steer the template, but are not special: the model's own turns may hold them.
        tags = {text for text in self._added.values() if text[:1] in "<[" and text in str(tokenizer.chat_template)}
        self._escapable = sorted({*self._control.values(), *tags, OPEN})
        self._numbers = {text: number for number, text in enumerate(self._escapable)}
        self._pattern, self._foreign_pattern = _any_of([*self._control.values(), OPEN]), _any_of(self._escapable)

    def using(self, template_kwargs: Mapping[str, Any]) -> "ChatCodec":
        """The same codec with more variables for the template."""
        codec = copy.copy(self)
        codec._variables = {**self._variables, **template_kwargs}
        return codec

    @functools.cached_property
    def token_count(self) -> int:
        """One more than the highest id that has a token."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def _closing(self) -> str:
        """What the template writes after an answer."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": CLOSE}]
        return self.render(exchange).rpartition(CLOSE)[2] if self.tokenizer.chat_template else ""

    @functools.cached_property
    def stop_ids(self) -> set[int]:
        """The tokenizer's end token, and the control token with which the template closes an answer."""
        closing = [i for i in self.encode(self._closing.lstrip())[:1] if i in self._control]
        return {i for i in (self.tokenizer.eos_token_id, *closing) if i is not None}

    @functools.cached_property
    def after_turn(self) -> list[int]:
        """The white space that the template puts after the token that closes an answer."""
        return self.encode(self._closing[len(self._closing.rstrip()) :])

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text: a BOS token, or nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a", verbose=False)["input_ids"][:1] == [bos] else []

    def encode_prompt(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> list[int]:
        """A string as it is, after one BOS if the model uses one. Messages as the template renders them."""
        return self.encode_prompts([self.prompt_text(prompt, tools)])[0]

    def prompt_text(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> PromptText:
        """The first half of `encode_prompt`, which raises whatever is wrong with a prompt."""
        if isinstance(prompt, str):
            require(prompt, "The prompt is empty.")
            return PromptText(_whole(prompt), is_rendered=False)
        require(
            isinstance(prompt, list) and prompt,
            f"A prompt must be a string or a list of messages, but this one is {prompt!r:.80}.",
        )
        return PromptText(_whole(self.render_prompt(prompt, tools)), is_rendered=True)

    def encode_prompts(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """The second half of `encode_prompt`, for many prompts at once and on all cores."""
        if not prompts:
            return []
        texts = [prompt.text for prompt in prompts]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        results = []
        for prompt, ids in zip(prompts, encoded["input_ids"], strict=True):
            if prompt.is_rendered:
                results.append(self.encode_rendered(prompt.text)[0] if OPEN in prompt.text else ids)
            else:
                results.append(ids if ids[:1] == self._opening else self._opening + ids)
        return results

    def decode(self, ids: Sequence[int], keep_control: bool = False) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=not keep_control)

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        """As `decode`, for many sequences at once and on all cores."""
        return self.tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=True)

    def render_prompt(self, messages: Any, tools: Sequence[Any] | None = None, foreign: bool = False) -> str:
        """Ready for the assistant's turn. If the last message is the assistant's, it is the start of that turn."""
        begun = messages[-1]["role"] == "assistant"
        return self.render(messages, tools, foreign, add_generation_prompt=not begun, continue_final_message=begun)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] | None = None, foreign: bool = False, **options: Any
    ) -> str:
        """The template's text, with control text from the messages escaped. `encode_rendered` reads it.

        In a tool's result the template's own tags are escaped too, and with `foreign` in all but the assistant's turns.
        """
        require(
            self.tokenizer.chat_template, "The tokenizer has no chat template. Give prompts as strings, or set one."
        )
        messages = [
            self._escape(
                m,
                self._foreign_pattern
                if m["role"] == "tool" or (foreign and m["role"] != "assistant")
                else self._pattern,
            )
            for m in messages
        ]
        tools = self._escape(tools, self._pattern) or None
        if (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)) and not self.knows_tools:
            messages, tools = inline_tools(messages, tools), None
        if any(message["role"] == "system" for message in messages) and not self._knows_system:
            messages = fold_system(messages)
        return self._apply(messages, tools, **options)

    def ends_in_control(self, text: str) -> bool:
        return text.endswith(tuple(self._control.values()))

    @functools.cached_property
    def knows_tools(self) -> bool:
        schema = {"name": CLOSE, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
        return self._shows([{"role": "user", "content": "?"}], [{"type": "function", "function": schema}])

    @functools.cached_property
    def _knows_system(self) -> bool:
        return self._shows([{"role": "system", "content": CLOSE}, {"role": "user", "content": "?"}], None)

    def _shows(self, messages: list[Message], tools: Any) -> bool:
        try:
            return CLOSE in self._apply(messages, tools)
        except UserError:
            return False

    def _apply(self, messages: Sequence[Message], tools: Any, **options: Any) -> str:
        template = _undated(self.tokenizer.get_chat_template(None, tools))
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, **self._variables, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error

    def encode_rendered(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and for each the offset in `text` at which its token ends."""
        encoding = self.tokenizer(_whole(text), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = encoding["input_ids"], encoding["offset_mapping"]
        if OPEN not in text:
            return ids, [end for _, end in spans]
        # Each stretch between added tokens that holds an escape is encoded again, with its text put back.
        result: list[tuple[int, int]] = []
        cursor, marks = (
            0,
            [i for i, token in enumerate(ids) if self._added.get(token) == text[slice(*spans[i])].strip()],
        )
        for first, mark in zip([0, *(mark + 1 for mark in marks)], [*marks, len(ids)], strict=True):
            stretch = text[cursor : spans[mark][0] if mark < len(ids) else None]
            if OPEN in stretch:
                restored, origin = self._restore(stretch)
                plain = self._plain.encode(restored, add_special_tokens=False)
                result += [(i, cursor + origin[end]) for i, (_, end) in zip(plain.ids, plain.offsets, strict=True)]
            else:
                result += [(ids[i], spans[i][1]) for i in range(first, mark)]
            if mark < len(ids):
                result.append((ids[mark], cursor := spans[mark][1]))
        return [token for token, _ in result], [end for _, end in result]

    def encode_reply(self, sampled: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """What follows a sampled turn: its closing token unless it was sampled, `messages`, the next turn's start.

        The template renders them after a stand-in for the turn, so no earlier token is rendered again.
        """
        calls = [
            {
                "id": m.get("tool_call_id", "call00000"),
                "type": "function",
                "function": {"name": m.get("name", "tool"), "arguments": {"a": CLOSE if i == 0 else ""}},
            }
            for i, m in enumerate(m for m in messages if m["role"] == "tool")
        ]
        turn: Message = (
            {"role": "assistant", "content": "", "tool_calls": calls}
            if calls
            else {"role": "assistant", "content": CLOSE}
        )
        before = [{"role": "user", "content": "?"}, turn]
        ending = self.render(before).partition(CLOSE)[2].rstrip()
        closing = next((text for text in self._control.values() if ending.endswith(text)), "")
        rest = self.render_prompt([*before, *messages], foreign=True).partition(CLOSE)[2]
        ids = self.encode_rendered(rest[len(ending) - len(closing) :] if closing or calls else rest)[0]
        return ids[1:] if closing and list(sampled[-1:]) == ids[:1] else ids

    def encode_text(self, text: str) -> list[int]:
        """Text in which nothing is a control token."""
        return self.encode_rendered(self._escape(text, self._pattern))[0]

    @functools.cached_property
    def _plain(self) -> Any:
        """The tokenizer without its added tokens."""
        core = self.tokenizer.backend_tokenizer
        return type(core).from_str(
            json.dumps(json.loads(core.to_str()) | {"added_tokens": [], "truncation": None, "padding": None})
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(_whole(text), add_special_tokens=False, verbose=False)["input_ids"]

    def _escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: f"{OPEN}{self._numbers[match[0]]}{CLOSE}", value)
        if isinstance(value, Mapping):
            return {self._escape(key, pattern): self._escape(item, pattern) for key, item in value.items()}
        return [self._escape(item, pattern) for item in value] if isinstance(value, list | tuple) else value

    def _restore(self, text: str) -> tuple[str, list[int]]:
        """`text` without escapes, and for each offset in the result the offset that it came from."""
        restored, origin, cursor = [], [0], 0
        for match in ESCAPED.finditer(text):
            original = self._escapable[int(match[1])]
            restored += [text[cursor : match.start()], original]
            origin += [*range(cursor + 1, match.start() + 1), *[match.end()] * len(original)]
            cursor = match.end()
        return "".join(restored) + text[cursor:], [*origin, *range(cursor + 1, len(text) + 1)]


@functools.cache
def _undated(template: str) -> str:
    return TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), template)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError("The text holds half of a surrogate pair, as when an emoji was cut in two.") from error
    return text
