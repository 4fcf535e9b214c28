"""Keeps the text of a control token from becoming that token when it stands in a message.

Before the chat template sees a message, each such text is replaced by an escape. After rendering, the escapes are
encoded as the ordinary text that they stand for.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tunix_like.data.chat.turns import DISGUISE, TRACER
from tunix_like.data.reasoning import REASONING_MARKERS
from tunix_like.errors import UserError
from tunix_like.models.hf.chat_fallbacks import probe_call, probe_tool
from tunix_like.models.hf.chat_template import MARK, QUESTION, ChatTemplate, any_of

# Unicode sets these code points aside for a program's internal use. Between them stands an escaped token's number.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
ESCAPED = re.compile(f"{OPEN}([0-9]+){CLOSE}")
INTERNAL = (OPEN, MARK, TRACER, DISGUISE)

# Models' makers ship special tokens that start or end a text, or stand for media, and that no template mentions.
STRUCTURAL = re.compile(
    r"(begin|start|end).?of.?(text|sentence|turn|image)|\b(bos|eos|eot|eom)(_id)?\b|\bim_(start|end)\b|^</?s>$"
    r"|python_tag|\b(vision|image|video|audio)_(start|end|pad)\b"
)
# A tokenizer names these, but they mean nothing to a chat model, so a user may have given them a meaning.
FREE_ROLES = ("sep_token", "cls_token", "mask_token")


class Encoding(NamedTuple):
    ids: list[int]
    ends: list[int]  # for each token, the offset in the text at which it ends


class Escapes:
    """A template's control tokens, and the escapes for them.

    A control token is a special token that the template writes, that has a role such as padding, or that starts or
    ends a text. Other special tokens, such as those that a user added, are words like any other.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer = template.tokenizer
        added = tokenizer.added_tokens_decoder
        self._added = {i: token.content for i, token in added.items()}
        special = {token.content for token in added.values() if token.special}
        written = _template_text(template)
        with_role = [
            text for role, text in tokenizer.special_tokens_map.items() if role not in FREE_ROLES
        ]
        self.control = {
            text
            for text in special
            if text in written or text in with_role or STRUCTURAL.search(text)
        }
        self.control.update(template.end_tokens)
        self.markers = {marker for pair in REASONING_MARKERS for marker in pair}
        # Tags such as <tool_call> steer the template, but are not special: the model's own turns may hold them.
        tags = {
            text for text in self._added.values() if text.startswith(("<", "[")) and text in written
        }

        self._texts = sorted({*self.control, *special, *tags, *INTERNAL})
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self.in_plain_text = any_of(INTERNAL)
        self.in_message = _with_internal(self.control)
        self.in_reasoned_answer = _with_internal(self.control - self.markers)
        self.in_foreign_text = any_of(self._texts)

    def escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """A copy of a string, list or mapping in which all that `pattern` matches is escaped."""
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
        return f"{OPEN}{self._numbers[match[0]]}{CLOSE}"

    def encode(self, text: str) -> Encoding:
        """The tokens of a rendered text."""
        encoded = self._tokenizer(
            encodable(text), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        if OPEN not in text:
            return Encoding(ids, [end for _, end in spans])

        # Each stretch between added tokens that holds an escape is encoded again, with its text put back.
        boundaries = [
            i
            for i, token in enumerate(ids)
            if self._added.get(token) == text[slice(*spans[i])].strip()
        ]
        result = Encoding([], [])
        first_token = 0
        offset = 0
        for boundary in [*boundaries, len(ids)]:
            stretch = text[offset : spans[boundary][0]] if boundary < len(ids) else text[offset:]
            if OPEN in stretch:
                restored, origins = self._restore(stretch)
                plain = self._without_added_tokens.encode(restored, add_special_tokens=False)
                result.ids.extend(plain.ids)
                result.ends.extend(offset + origins[end] for _, end in plain.offsets)
            else:
                result.ids.extend(ids[first_token:boundary])
                result.ends.extend(end for _, end in spans[first_token:boundary])
            if boundary < len(ids):
                first_token = boundary + 1
                offset = spans[boundary][1]
                result.ids.append(ids[boundary])
                result.ends.append(offset)
        return result

    def _restore(self, text: str) -> tuple[str, list[int]]:
        """`text` without escapes, and for each offset in the result the offset that it came from."""
        pieces = []
        origins = [0]
        offset = 0
        for match in ESCAPED.finditer(text):
            original = self._texts[int(match[1])]
            pieces += [text[offset : match.start()], original]
            origins += [*range(offset + 1, match.start() + 1), *[match.end()] * len(original)]
            offset = match.end()
        return "".join(pieces) + text[offset:], [*origins, *range(offset + 1, len(text) + 1)]

    @functools.cached_property
    def _without_added_tokens(self) -> Any:
        core = self._tokenizer.backend_tokenizer
        settings = json.loads(core.to_str()) | {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
        }
        return type(core).from_str(json.dumps(settings))


def encodable(text: str) -> str:
    """Returns `text`, or refuses it if no tokenizer would take it."""
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError(
            "The text holds half of a surrogate pair, as when an emoji was cut in two."
        ) from error
    return text


def _with_internal(texts: Iterable[str]) -> re.Pattern[str]:
    return any_of([*texts, *INTERNAL])


def _template_text(template: ChatTemplate) -> str:
    """The template's source, and samples of its output, since it may put a token together from parts."""
    system = {"role": "system", "content": "?"}
    answer = {"role": "assistant", "content": "?"}
    call = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", "?")]}
    result = {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": "?"}
    chat = template.probe([system, QUESTION, answer, QUESTION], add_generation_prompt=True)
    return (
        template.source
        + chat
        + template.probe([QUESTION, call, result, answer], [probe_tool("probe")])
    )
