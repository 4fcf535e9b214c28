"""Converts text and messages to token ids, and back. Training and sampling both do so here."""

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tunix_like.data.chat.answers import Tools
from tunix_like.data.chat.control_tokens import THOUGHT_MARKERS, TemplateTokens
from tunix_like.data.chat.conversations import ConversationRenderer
from tunix_like.data.chat.escapes import Encoding, Escapes, encodable
from tunix_like.data.chat.sentinels import OPEN
from tunix_like.data.chat.turns import Turn
from tunix_like.errors import UserError, require
from tunix_like.models.hf import template_choice
from tunix_like.models.hf.chat_fallbacks import Message
from tunix_like.models.hf.chat_template import MARK, ChatTemplate, any_of
from tunix_like.models.hf.folder import Tokenizer, adds_bos

Prompt = str | Sequence[Message]

# A prompt's last control token is looked for among this many characters at its end.
LAST_TOKEN_WINDOW = 256
# A template has only a few ways to end a prompt.
MAX_CACHED_ENDINGS = 16


class PromptText(NamedTuple):
    """A prompt that is ready to be tokenized.

    Attributes:
        text: The prompt's text.
        is_rendered: Whether the chat template made it. If so, it has the template's control tokens,
            and escapes for any that stood in the messages.
    """

    text: str
    is_rendered: bool


class ChatCodec:
    """A tokenizer and its chat template, with values for the template's variables.

    Control tokens come only from the template. Where a message holds the text of one, that is
    encoded as ordinary text.

    Attributes:
        tokenizer: The Hugging Face tokenizer.
        stop_ids: The tokens that end an answer or a tool call, and the tokenizer's end token.
    """

    def __init__(
        self, tokenizer: Tokenizer, template_kwargs: Mapping[str, object] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._read_template(template_kwargs)

    def _read_template(self, template_kwargs: Mapping[str, object] | None) -> None:
        tokenizer = self.tokenizer
        self._template = ChatTemplate(tokenizer, template_kwargs)
        self.stop_ids = set(self._template.end_ids)

        tokens = TemplateTokens(self._template)
        self._escapes = Escapes(tokenizer, tokens)
        self._conversations = ConversationRenderer(self._template, self._escapes)
        self._control_token_pattern = any_of(tokens.control)
        hidden_tokens = list(tokens.control - THOUGHT_MARKERS)
        self._hidden_ids = frozenset(tokenizer.convert_tokens_to_ids(hidden_tokens))
        self._ids_of_prompt_ending: dict[str, list[int]] = {}
        self._has_template = bool(tokenizer.chat_template)

    @property
    def _renderer(self) -> ConversationRenderer:
        """A base model may get the default template later on, which has the same stop tokens."""
        if not self._has_template and template_choice.is_default(self.tokenizer.chat_template):
            self._read_template(self._template.variables)
        return self._conversations

    def with_template_kwargs(self, template_kwargs: Mapping[str, object]) -> "ChatCodec":
        """Returns this codec with more variables for the template."""
        if not template_kwargs:
            return self
        return ChatCodec(self.tokenizer, {**self._template.variables, **template_kwargs})

    @functools.cached_property
    def token_count(self) -> int:
        """One more than the highest id that has a token."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def after_turn(self) -> list[int]:
        """The ids that the template puts after the end token of a conversation's last answer."""
        ids = self.encode(self._template.after_answer)
        for index, token_id in enumerate(ids):
            if token_id in self.stop_ids:
                return ids[index + 1 :]
        return []

    # Prompts

    def encode_prompt(self, prompt: Prompt, tools: Tools = None) -> list[int]:
        """Returns the ids of a prompt.

        Messages go through the chat template. A string is taken as it is, after one BOS token if
        the model uses one.
        """
        return self.encode_prompts([self.prompt_text(prompt, tools)])[0]

    def prompt_text(self, prompt: Prompt, tools: Tools = None) -> PromptText:
        """Checks and renders a prompt. This is the part of `encode_prompt` that can raise."""
        if isinstance(prompt, str):
            require(prompt, "The prompt is empty.")
            return PromptText(encodable(prompt), is_rendered=False)
        if not isinstance(prompt, list) or not prompt:
            raise UserError(
                f"A prompt must be a string or a list of messages, but this one is {prompt!r:.80}."
            )
        return PromptText(encodable(self.render_prompt(prompt, tools)), is_rendered=True)

    def encode_prompts(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """Tokenizes many results of `prompt_text` at once, on all cores."""
        if not prompts:
            return []
        texts = [prompt.text for prompt in prompts]
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        all_ids = []
        for prompt, ids in zip(prompts, encoded["input_ids"], strict=True):
            if not prompt.is_rendered:
                all_ids.append(self._with_bos(ids))
            elif OPEN in prompt.text:  # It holds escapes, which the tokenizer doesn't know.
                all_ids.append(self.encode_rendered(prompt.text).ids)
            else:
                all_ids.append(ids)
        return all_ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        """Puts the BOS token first, if the model uses one and it is not there yet."""
        return ids if ids[:1] == self._bos_ids else self._bos_ids + ids

    @functools.cached_property
    def _bos_ids(self) -> list[int]:
        return [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) else []

    def render_prompt(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Returns the text before the assistant's turn. Its own last message starts that turn."""
        return self._renderer.prompt(messages, tools)

    def render(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Returns the text of a whole conversation, with escapes that `encode_rendered` reads."""
        return self._renderer.whole(messages, tools)

    def encode_reply(self, sampled: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """Returns the ids to append to a sampled turn when an environment replies with `messages`.

        They are the turn's end token if it was not sampled, the messages, and the next header.
        """
        ids = self._encode_rendered_continuation(self._renderer.reply(messages)).ids
        starts_with_end_token = bool(ids) and ids[0] in self.stop_ids
        if starts_with_end_token and list(sampled[-1:]) == ids[:1]:
            return ids[1:]
        return ids

    # Turns to train on

    def turns(
        self,
        messages: Sequence[Message],
        tools: Tools,
        indices: Iterable[int],
        continuing: int | None = None,
    ) -> Iterator[Turn]:
        """Yields the prompt and the answer of each of the assistant's messages at `indices`.

        Args:
            messages: The whole conversation.
            tools: The tools that the model may call.
            indices: The messages to render, in any order.
            continuing: The index of a message that is the rest of the one before it, and no turn of
                its own. No index may be lower.
        """
        return self._renderer.turns(messages, tools, indices, continuing)

    def encode_turn(self, turn: Turn) -> tuple[Encoding, slice]:
        """Returns the tokens of a turn, and the slice of them that is the answer.

        The tokens before the answer are exactly those that sampling gives the prompt.
        """
        together = self.encode_rendered(turn.prompt + turn.answer)
        answer_slice = self.find_answer(turn, together)
        if answer_slice is not None:
            return together, answer_slice

        # A token spans the end of the prompt, as when a line break stands on both sides of it. No
        # sampler could draw that token, so the two texts are encoded apart.
        prompt = self.encode_rendered(turn.prompt)
        answer = self._encode_rendered_continuation(turn.answer)
        answer_ends = [len(turn.prompt) + end for end in answer.ends]
        apart = Encoding(prompt.ids + answer.ids, prompt.ends + answer_ends)
        return apart, slice(len(prompt.ids), len(apart.ids))

    def find_answer(self, turn: Turn, encoding: Encoding) -> slice | None:
        """Returns where the answer lies in the tokens of a text that starts with `turn`.

        It returns None unless the tokens before the answer are those of the prompt alone. No token
        spans a control token, so only the prompt's ending, from its last one on, is compared.
        """
        ending_offset = self._last_control_token_offset(turn.prompt)
        ending_ids = self._encode_prompt_ending(turn.prompt, ending_offset)
        ending_start = bisect.bisect_right(encoding.ends, ending_offset) if ending_offset else 0
        answer_start = ending_start + len(ending_ids)
        if encoding.ids[ending_start:answer_start] != ending_ids:
            return None

        last_token = bisect.bisect_left(encoding.ends, len(turn.prompt) + len(turn.answer))
        if not answer_start <= last_token < len(encoding.ids):
            return None
        if encoding.ids[last_token] not in self.stop_ids:
            return None
        return slice(answer_start, last_token + 1)

    def _last_control_token_offset(self, prompt: str) -> int:
        """Returns where the last control token starts, or 0 if none is near the prompt's end."""
        window_start = max(len(prompt) - LAST_TOKEN_WINDOW, 0)
        offset = 0
        for match in self._control_token_pattern.finditer(prompt, window_start):
            offset = match.start()
        return offset

    def _encode_prompt_ending(self, prompt: str, offset: int) -> list[int]:
        """Returns the ids of `prompt[offset:]`, and caches them unless that is all the prompt."""
        ending = prompt[offset:]
        cache = self._ids_of_prompt_ending
        if ending in cache:
            return cache[ending]
        ids = self.encode_rendered(ending).ids
        if offset > 0 and len(cache) < MAX_CACHED_ENDINGS:
            cache[ending] = ids
        return ids

    # Text and tokens

    def encode(self, text: str) -> list[int]:
        """Tokenizes text in which every token is recognised, even a control token."""
        return self.tokenizer(encodable(text), add_special_tokens=False, verbose=False)["input_ids"]

    def encode_text(self, text: str) -> list[int]:
        """Tokenizes text in which nothing is a control token, except the markers of a thought."""
        escaped = self._escapes.escape(text, self._escapes.in_reasoned_answer)
        return self.encode_rendered(escaped).ids

    def encode_rendered(self, text: str) -> Encoding:
        """Tokenizes text that this codec has rendered, and which may thus hold escapes."""
        return self._escapes.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Does what `encode` does, without the space that SentencePiece puts before a text."""
        escaped = self._escapes.escape(text, self._escapes.in_plain_text)
        return self._encode_rendered_continuation(escaped).ids

    def _encode_rendered_continuation(self, text: str) -> Encoding:
        """Tokenizes `text` after a mark, which takes the leading space, and drops the mark."""
        mark_ids = self.encode(MARK)
        skipped = len(mark_ids)
        ids, ends = self.encode_rendered(MARK + text)
        if ids[:skipped] != mark_ids:
            return self.encode_rendered(text)
        return Encoding(ids[skipped:], [end - len(MARK) for end in ends[skipped:]])

    def decode(self, ids: Sequence[int], keep_control: bool = False) -> str:
        """Returns the text of `ids`, by default without control tokens.

        The markers of a thought, and special tokens that are not control tokens, always stay.
        """
        shown = list(ids) if keep_control else self._without_control(list(ids))
        return self.tokenizer.backend_tokenizer.decode(shown, skip_special_tokens=False)

    def decode_all(self, sequences: list[list[int]]) -> list[str]:
        """Does what `decode` does, for many sequences at once and on all cores."""
        shown = [self._without_control(ids) for ids in sequences]
        return self.tokenizer.backend_tokenizer.decode_batch(shown, skip_special_tokens=False)

    def _without_control(self, ids: list[int]) -> list[int]:
        if self._hidden_ids.isdisjoint(ids):
            return ids
        return [token_id for token_id in ids if token_id not in self._hidden_ids]
