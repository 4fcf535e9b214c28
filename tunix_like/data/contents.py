"""Says which columns of a standard row a training method reads, and what text a field holds."""

import json
import math
from collections.abc import Mapping

from tunix_like.data.readers.json_values import MAX_NESTING
from tunix_like.data.rows import Row, is_blank
from tunix_like.errors import UserError

PAIR_LAYOUTS = (("prompt", "answer_a", "answer_b", "winner"), ("prompt", "chosen", "rejected"))
# The sets of columns that each method can train on, in the order in which it tries them.
LAYOUTS_BY_METHOD: dict[str, tuple[tuple[str, ...], ...]] = {
    "sft": (("prompt", "completion"), ("messages",), ("text",), ("prompt", "chosen")),
    "dpo": PAIR_LAYOUTS,
    "reward": PAIR_LAYOUTS,
    "kto": (("prompt", "completion", "label"), ("messages", "label"), *PAIR_LAYOUTS),
    "rl": (("prompt",),),
}
ROLE_KEYS = frozenset({"role", "from"})


def trained_columns(row: Row, method: str) -> list[str]:
    """Returns the columns that `method` makes its examples from, or [] if the row lacks some."""
    for names in LAYOUTS_BY_METHOD[method]:
        if all(row.get(name) is not None for name in names):
            return list(names)
    return []


def texts_in(value: object, depth: int = 0) -> list[str]:
    """Returns every text and number in a field, in order, leaving out the roles of messages."""
    if is_blank(value) or depth > MAX_NESTING:
        return []
    if isinstance(value, str):
        return [value.strip()]

    texts = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ROLE_KEYS:
                texts += texts_in(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            texts += texts_in(item, depth + 1)
    else:
        texts.append(str(value))
    return texts


def as_text(value: object, name: str) -> str:
    """Returns the field `name` as text. A number or a boolean is written as JSON writes it."""
    if isinstance(value, str):
        return value
    if value is None:
        raise UserError(f"{name!r} is null.")
    is_nan = isinstance(value, float) and math.isnan(value)
    if is_nan or not isinstance(value, int | float):
        raise UserError(f"{name!r} must be text, but is {value!r:.80}.")
    return json.dumps(value)


def normalize_space(text: str) -> str:
    """Returns `text` with one space between its words, and none at its ends."""
    return " ".join(text.split())


def normalize_case_and_space(text: str) -> str:
    """Returns `text` in a form for comparisons that ignore letter case and white space."""
    return normalize_space(text.lower())
