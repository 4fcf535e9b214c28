"""Text and messages to token ids, and back. Training and sampling both render their prompts here."""

import bisect
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunix_like.data.chat.escapes import OPEN, Encoding, Escapes, encodable
from tunix_like.data.chat.turns import REASONING_FIELDS, Tools, Turn, TurnRenderer
from tunix_like.data.messages import tool_schemas
from tunix_like.errors import require
from tunix_like.models.hf.chat_fallbacks import Message
from tunix_like.models.hf.chat_template import MARK, QUESTION, ChatTemplate, any_of
from tunix_like.models.hf.folder import Tokenizer, adds_bos

Prompt = str | Sequence[Message]

# A prompt's last control token is looked for among this many characters at its end.
LAST_TOKEN_WINDOW = 256


class PromptText(NamedTuple):
    text: str
    is_rendered: (
        bool  # by the chat template, so that it has its control tokens, and escapes for others
    )


class ChatCodec:
    """A tokenizer and its chat template, with values for the template's variables.

    Control tokens come only from the template: where a message holds the text of one, it is encoded as text.
    """

    def __init__(
        self, tokenizer: Tokenizer, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template_kwargs)
        self._renderer = TurnRenderer(self._template)
        self._escapes = Escapes(self._template)
        self._control_token = any_of(self._escapes.control)
        # The tokens that end an answer or a tool call under this template, and the tokenizer's end token.
        self.stop_ids = set(self._template.end_ids)
        hidden = list(self._escapes.control - self._escapes.markers)
        self._hidden_ids = frozenset(tokenizer.convert_tokens_to_ids(hidden))
        self._ending_ids: dict[str, list[int]] = {}

    def using(self, template_kwargs: Mapping[str, Any]) -> "ChatCodec":
        """The same codec with more variables for the template."""
        if not template_kwargs:
            return self
        return ChatCodec(self.tokenizer, {**self._template.variables, **template_kwargs})

    @functools.cached_property
    def token_count(self) -> int:
        """One more than the highest id that has a token."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def after_turn(self) -> list[int]:
        """What the template puts after the token that ends a conversation's last answer."""
        ids = self.encode(self._template.after_answer)
        return next((ids[i + 1 :] for i, token in enumerate(ids) if token in self.stop_ids), [])

    # Prompts

    def encode_prompt(self, prompt: Prompt, tools: Tools = None) -> list[int]:
        """A string as it is, after one BOS if the model uses one. Messages as the template renders them."""
        return self.encode_prompts([self.prompt_text(prompt, tools)])[0]

    def prompt_text(self, prompt: Prompt, tools: Tools = None) -> PromptText:
        """The first half of `encode_prompt`, which raises whatever is wrong with a prompt."""
        if isinstance(prompt, str):
            require(prompt, "The prompt is empty.")
            return PromptText(encodable(prompt), is_rendered=False)
        require(
            isinstance(prompt, list) and prompt,
            f"A prompt must be a string or a list of messages, but this one is {prompt!r:.80}.",
        )
        return PromptText(encodable(self.render_prompt(prompt, tools)), is_rendered=True)

    def encode_prompts(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """The second half of `encode_prompt`, for many prompts at once and on all cores."""
        if not prompts:
            return []
        texts = [prompt.text for prompt in prompts]
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        results = []
        for prompt, ids in zip(prompts, encoded["input_ids"], strict=True):
            if prompt.is_rendered:
                results.append(
                    self.encode_rendered(prompt.text).ids if OPEN in prompt.text else ids
                )
            else:
                results.append(ids if ids[:1] == self._opening else self._opening + ids)
        return results

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text: a BOS token, or nothing."""
        return [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) else []

    def render_prompt(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Ready for the assistant's turn. If the last message is the assistant's, it is the start of that turn."""
        return self._renderer.prompt(self._prepared(messages), self._prepared_tools(tools))

    def render(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """The template's text for a whole conversation, with control text escaped. `encode_rendered` reads it."""
        return self._template.render(self._prepared(messages), self._prepared_tools(tools))

    def encode_reply(self, sampled: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """What follows a sampled turn: its end token unless it was sampled, `messages`, and the next turn's start."""
        ids = self._encode_rendered_continuation(
            self._renderer.reply(self._prepared(messages, foreign=True))
        ).ids
        already_ended = ids and ids[0] in self.stop_ids and list(sampled[-1:]) == ids[:1]
        return ids[1:] if already_ended else ids

    # Turns to train on

    def turns(
        self,
        messages: Sequence[Message],
        tools: Tools,
        indices: Iterable[int],
        continuing: int | None = None,
    ) -> Iterator[Turn]:
        """The prompt and the answer of each of the assistant's messages at `indices`.

        Args:
            continuing: The index of a message that is the rest of the one before it, and no turn of its own.
        """
        prepared, tools = self._prepared(messages), self._prepared_tools(tools)
        history = list(prepared)
        if continuing is not None:
            begun, rest = messages[continuing - 1], messages[continuing]
            prepared[continuing] = self._prepared_message(rest, self._escapes.in_reasoned_answer)
            joined = {**begun, **rest, "content": begun["content"] + rest["content"]}
            history[continuing - 1 : continuing + 1] = self._prepared([joined])
        for i in indices:
            if i == continuing:
                yield self._renderer.continued_turn(prepared[:i], prepared[i], tools)
            else:
                earlier = history[: i if continuing is None else i - 1]
                yield self._renderer.turn(earlier, prepared[i], tools)

    def encode_turn(self, turn: Turn) -> tuple[Encoding, slice]:
        """The tokens that sampling gives the prompt, then those of the answer, and where the answer's lie."""
        together = self.encode_rendered(turn.prompt + turn.answer)
        if answer := self.find_answer(turn, together):
            return together, answer
        # A token reaches across the end of the prompt, as when both have a line break there. No sampler could draw it.
        prompt, rest = (
            self.encode_rendered(turn.prompt),
            self._encode_rendered_continuation(turn.answer),
        )
        apart = Encoding(
            prompt.ids + rest.ids, prompt.ends + [len(turn.prompt) + end for end in rest.ends]
        )
        return apart, slice(len(prompt.ids), len(apart.ids))

    def find_answer(self, turn: Turn, encoding: Encoding) -> slice | None:
        """Where the answer lies in the tokens of a text that starts with `turn`.

        It is None unless the tokens before it are those of the prompt alone. Since no token reaches across a control
        token, only what follows the prompt's last one has to be compared.
        """
        window = max(len(turn.prompt) - LAST_TOKEN_WINDOW, 0)
        offset = max(
            (match.start() for match in self._control_token.finditer(turn.prompt, window)),
            default=0,
        )
        ending = turn.prompt[offset:]
        ending_ids = self._ending_ids.get(ending) or self.encode_rendered(ending).ids
        if offset and len(self._ending_ids) < 16:  # a template has few ways to end a prompt
            self._ending_ids[ending] = ending_ids
        first = bisect.bisect_right(encoding.ends, offset) if offset else 0
        start = first + len(ending_ids)
        stop = bisect.bisect_left(encoding.ends, len(turn.prompt) + len(turn.answer)) + 1
        is_exact = encoding.ids[first:start] == ending_ids and start < stop <= len(encoding.ids)
        return slice(start, stop) if is_exact and encoding.ids[stop - 1] in self.stop_ids else None

    # Text and tokens

    def encode(self, text: str) -> list[int]:
        """Text in which every token of the tokenizer is recognised."""
        return self.tokenizer(encodable(text), add_special_tokens=False, verbose=False)["input_ids"]

    def encode_text(self, text: str) -> list[int]:
        """Text in which nothing is a control token, but the markers of a thought."""
        return self.encode_rendered(
            self._escapes.escape(text, self._escapes.in_reasoned_answer)
        ).ids

    def encode_rendered(self, text: str) -> Encoding:
        """The ids, and for each the offset in `text` at which its token ends."""
        return self._escapes.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """As `encode`, without the space that SentencePiece puts before the start of a text."""
        return self._encode_rendered_continuation(
            self._escapes.escape(text, self._escapes.in_plain_text)
        ).ids

    def _encode_rendered_continuation(self, text: str) -> Encoding:
        lead = self.encode(MARK)
        ids, ends = self.encode_rendered(MARK + text)
        if ids[: len(lead)] != lead:
            return self.encode_rendered(text)
        return Encoding(ids[len(lead) :], [end - len(MARK) for end in ends[len(lead) :]])

    def decode(self, ids: Sequence[int], keep_control: bool = False) -> str:
        """The text of `ids`. The markers of a thought, and special tokens that are not control tokens, always stay."""
        shown = list(ids) if keep_control else self._without_control(list(ids))
        return self.tokenizer.backend_tokenizer.decode(shown, skip_special_tokens=False)

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        """As `decode`, for many sequences at once and on all cores."""
        shown = [self._without_control(ids) for ids in sequences]
        return self.tokenizer.backend_tokenizer.decode_batch(shown, skip_special_tokens=False)

    def _without_control(self, ids: list[int]) -> list[int]:
        return (
            ids
            if self._hidden_ids.isdisjoint(ids)
            else [i for i in ids if i not in self._hidden_ids]
        )

    # Messages as the template gets them

    def _prepared(self, messages: Sequence[Message], foreign: bool = False) -> list[Message]:
        """The messages with their control text escaped.

        In a tool's result every special token and tag is escaped, and with `foreign` in all but the assistant's turns.
        """
        self._check_speakers(messages)
        prepared = []
        for message in messages:
            if message["role"] == "assistant":
                reasons = self._starts_in_thought(message.get("content") or "")
                pattern = self._escapes.in_reasoned_answer if reasons else self._escapes.in_message
            elif foreign or message["role"] == "tool":
                pattern = self._escapes.in_foreign_text
            else:
                pattern = self._escapes.in_message
            prepared.append(self._prepared_message(message, pattern))
        return prepared

    def _prepared_message(self, message: Message, pattern: re.Pattern[str]) -> Message:
        escaped = {name: self._escapes.escape(value, pattern) for name, value in message.items()}
        if reasoning := escaped.get("reasoning_content"):
            escaped |= dict.fromkeys(REASONING_FIELDS, reasoning)
        return escaped

    def _prepared_tools(self, tools: Tools) -> Tools:
        return (
            self._escapes.escape(tool_schemas(tools), self._escapes.in_message) if tools else None
        )

    def _starts_in_thought(self, content: str) -> bool:
        renderer = self._renderer
        return content.lstrip().startswith(renderer.opening) or (
            renderer.closing in content and renderer.opens_thought
        )

    def _check_speakers(self, messages: Sequence[Message]) -> None:
        """Where only their names tell speakers of one role apart, the template must show those names."""
        named = [message for message in messages if message.get("name")]
        for role in ("user", "assistant") if named else ():
            names = {str(message["name"]) for message in named if message["role"] == role}
            if len(names) > 1:
                require(
                    MARK in self._template.probe([{**QUESTION, "name": MARK}]),
                    f"Messages of role {role!r} have several names, {sorted(names)!r:.60}, and the chat template shows "
                    "none. Write each speaker's name into the content, and remove the 'name' fields.",
                )
