"""What a training method reads of a row in the standard layout, and the text that a field holds."""

from collections.abc import Mapping
from typing import Any

from tunix_like.data.readers.text_files import MAX_NESTING
from tunix_like.data.rows import Row, is_blank

# The keys of a message that give its structure, and nothing that was said.
STRUCTURE = frozenset({"role", "from"})


def trained_columns(row: Row, method: str) -> list[str]:
    """The columns that `method` makes its examples from, or none if the row lacks one that it needs."""
    pairs = [["prompt", "answer_a", "answer_b", "winner"], ["prompt", "chosen", "rejected"]]
    layouts = {
        "sft": [["prompt", "completion"], ["messages"], ["text"], ["prompt", "chosen"]],
        "dpo": pairs,
        "reward": pairs,
        "kto": [["prompt", "completion", "label"], ["messages", "label"], *pairs],
        "rl": [["prompt"]],
    }
    for names in layouts[method]:
        if all(row.get(name) is not None for name in names):
            return names
    return []


def texts_in(value: Any, depth: int = 0) -> list[str]:
    """Every text and number in a field, in order, without the roles of messages."""
    if is_blank(value) or depth > MAX_NESTING:
        return []
    if isinstance(value, str):
        return [value.strip()]
    if isinstance(value, Mapping):
        return [
            text
            for key, item in value.items()
            if key not in STRUCTURE
            for text in texts_in(item, depth + 1)
        ]
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts_in(item, depth + 1)]
    return [str(value)]
