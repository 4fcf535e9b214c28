"""Reads a content that is a list of typed parts, as the APIs of OpenAI and Anthropic write it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tunix_like.data.contents import as_text
from tunix_like.data.messages.fields import Fields, lower_case_fields
from tunix_like.errors import UserError

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
# A part's text is in one of these fields, or in the field that is named like its type.
TEXT_FIELDS = ("text", "value", "content")


class Parts(NamedTuple):
    """What the parts of one content hold.

    Attributes:
        other_fields: The fields of each part, apart from its type and its text.
    """

    text: str
    reasoning: str
    other_fields: list[Mapping[str, Any]]


def is_part(value: object) -> bool:
    """Returns whether `value` is a single part, which some data sets don't put in a list."""
    return isinstance(value, Mapping) and value.get("type") in (*TEXT_TYPES, *REASONING_TYPES)


def read_parts(parts: list[Any]) -> Parts:
    """Joins the texts and the thoughts. Raises `UserError` for a part of any other type."""
    texts = []
    thoughts = []
    other_fields: list[Mapping[str, Any]] = []
    for part in parts:
        if not isinstance(part, Mapping):
            raise _not_text(type(part).__name__)
        fields = lower_case_fields(part)
        kind = fields.pop("type", None)
        if kind in TEXT_TYPES:
            texts.append(_pop_text(fields, kind))
        elif kind in REASONING_TYPES:
            thoughts.append(_pop_text(fields, kind))
        else:
            raise _not_text(kind)
        other_fields.append(fields)
    return Parts("".join(texts), "\n".join(filter(None, thoughts)), other_fields)


def _pop_text(fields: Fields, kind: str) -> str:
    names = [name for name in (kind, *TEXT_FIELDS) if name in fields]
    if not names:
        raise UserError(f"A message has a part of type {kind!r} without 'text'.")
    # A table may give each part the fields of the others, as empty text.
    name = next((name for name in names if fields[name] != ""), names[0])
    value = fields.pop(name)
    if isinstance(value, list):  # Mistral keeps a thought as parts of its own.
        inner = read_parts(value)
        return inner.reasoning + inner.text
    return as_text(value, name)


def _not_text(kind: object) -> UserError:
    return UserError(f"A message has a part of type {kind!r}. Only text can be trained on.")
