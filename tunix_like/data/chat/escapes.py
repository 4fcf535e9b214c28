"""Keeps the text of a control token from becoming that token when it stands in a message.

Before the chat template sees a message, each such text is replaced by an escape. After rendering,
the escapes are tokenized as the ordinary text that they stand for.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tunix_like.data.chat.control_tokens import THOUGHT_MARKERS, TemplateTokens
from tunix_like.data.chat.sentinels import CLOSE, OPEN, SENTINELS
from tunix_like.errors import UserError
from tunix_like.models.hf.chat_template import any_of
from tunix_like.models.hf.folder import Tokenizer

if TYPE_CHECKING:
    import tokenizers

ESCAPE = re.compile(f"{OPEN}([0-9]+){CLOSE}")


class Encoding(NamedTuple):
    """The token ids of a text, and for each token the offset in the text at which it ends."""

    ids: list[int]
    ends: list[int]


class Escapes:
    """Escapes control tokens in text, and tokenizes text that holds such escapes.

    Each attribute is a pattern for `escape`. It matches what must be escaped in one kind of text.

    Attributes:
        in_plain_text: Matches only our own sentinels. Such text may use any token.
        in_reasoned_answer: Also matches the control tokens, except for the markers of a thought.
        in_message: Matches the sentinels and all control tokens.
        in_untrusted_text: Also matches every special token and tag. It is for tools' results.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: TemplateTokens) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder
        self._added_texts = {token_id: token.content for token_id, token in added_tokens.items()}
        # An escape holds the index of its text in this list.
        self._escapable = sorted({*tokens.control, *tokens.special, *tokens.tags, *SENTINELS})
        self._index_of = {text: index for index, text in enumerate(self._escapable)}

        self.in_plain_text = any_of(SENTINELS)
        self.in_reasoned_answer = any_of([*(tokens.control - THOUGHT_MARKERS), *SENTINELS])
        self.in_message = any_of([*tokens.control, *SENTINELS])
        self.in_untrusted_text = any_of(self._escapable)

    def escape(self, value: object, pattern: re.Pattern[str]) -> Any:
        """Returns a copy of a string, list or mapping with all that `pattern` matches escaped."""
        if isinstance(value, str):
            return pattern.sub(self._escape_of, value)
        if isinstance(value, Mapping):
            return {
                self.escape(key, pattern): self.escape(item, pattern) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(item, pattern) for item in value]
        return value

    def _escape_of(self, match: re.Match[str]) -> str:
        return f"{OPEN}{self._index_of[match[0]]}{CLOSE}"

    def encode(self, text: str) -> Encoding:
        """Tokenizes a rendered text. An escape gives the ordinary tokens of what it stands for."""
        encoded = self._tokenizer(
            encodable(text), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = encoded["input_ids"]
        spans = encoded["offset_mapping"]
        ends = [end for _, end in spans]
        if OPEN not in text:
            return Encoding(ids, ends)

        # A tokenizer splits its text at added tokens, and encodes each segment between them on its
        # own. So only the segments that hold an escape have to be encoded again.
        result = Encoding([], [])

        def add_segment(tokens: slice, start: int, end: int) -> None:
            if OPEN in text[start:end]:
                segment = self._encode_unescaped(text[start:end])
                result.ids.extend(segment.ids)
                result.ends.extend(start + token_end for token_end in segment.ends)
            else:
                result.ids.extend(ids[tokens])
                result.ends.extend(ends[tokens])

        first_token = 0
        segment_start = 0
        for index, (token_id, (token_start, token_end)) in enumerate(zip(ids, spans, strict=True)):
            is_added_token = self._added_texts.get(token_id) == text[token_start:token_end].strip()
            if is_added_token:
                add_segment(slice(first_token, index), segment_start, token_start)
                result.ids.append(token_id)
                result.ends.append(token_end)
                first_token = index + 1
                segment_start = token_end
        add_segment(slice(first_token, len(ids)), segment_start, len(text))
        return result

    def _encode_unescaped(self, text: str) -> Encoding:
        """Tokenizes `text` with its escapes undone, and without recognising any added token."""
        unescaped, source_offsets = self._unescape(text)
        encoded = self._plain_tokenizer.encode(unescaped, add_special_tokens=False)
        return Encoding(encoded.ids, [source_offsets[end] for _, end in encoded.offsets])

    def _unescape(self, text: str) -> tuple[str, list[int]]:
        """Returns `text` without escapes, and for each offset in that the offset in `text`."""
        pieces = []
        source_offsets = [0]
        position = 0
        for escape in ESCAPE.finditer(text):
            pieces.append(text[position : escape.start()])
            source_offsets.extend(range(position + 1, escape.start() + 1))
            original = self._escapable[int(escape[1])]
            pieces.append(original)
            source_offsets.extend([escape.end()] * len(original))
            position = escape.end()
        pieces.append(text[position:])
        source_offsets.extend(range(position + 1, len(text) + 1))
        return "".join(pieces), source_offsets

    @functools.cached_property
    def _plain_tokenizer(self) -> "tokenizers.Tokenizer":
        """A copy of the tokenizer that has no added tokens."""
        backend = self._tokenizer.backend_tokenizer
        settings = json.loads(backend.to_str())
        settings.update(added_tokens=[], truncation=None, padding=None)
        return type(backend).from_str(json.dumps(settings))


def encodable(text: str) -> str:
    """Returns `text`, or raises `UserError` if no tokenizer would take it."""
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError(
            "The text holds half of a surrogate pair, as when an emoji was cut in two."
        ) from error
    return text
