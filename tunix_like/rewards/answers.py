"""Scorers that compare a completion with a known answer: 1 if it is right, and 0 if not."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tunix_like.errors import require
from tunix_like.registry import register_scorer

# A hyphen after a word or a bracket is a subtraction or a range, not a sign. Commas count only between thousands.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−]\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)
FINAL_MARK = "####"


def numbers(text: str) -> list[Decimal]:
    return [
        Decimal(("-" if match["sign"] else "") + match["digits"].replace(",", "")) for match in NUMBER.finditer(text)
    ]


def marked_number(text: str) -> Decimal | None:
    """The number that directly follows the last `####` that has one, as GSM8K writes its results."""
    for piece in reversed(text.split(FINAL_MARK)[1:]):
        if match := NUMBER.match(piece.lstrip().lstrip("*$ ")):
            return numbers(match[0])[0]
    return None


def gold_number(answer: Any) -> Decimal:
    """The result in an answer: a number, or a worked solution that ends in one."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return Decimal(str(answer))
    marked, found = marked_number(str(answer)), numbers(str(answer))
    require(found, f"The answer {answer!r:.80} holds no number.")
    return found[-1] if marked is None else marked


@register_scorer("exact_match")
def exact_match(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """The completion is the answer, apart from white space at the ends. A row without an answer is not scored."""
    return [
        None if gold is None else float(text.strip() == str(gold).strip())
        for text, gold in zip(completions, answer, strict=True)
    ]


@register_scorer("last_number")
def last_number(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """The last number in the completion is the answer."""
    return [
        None if gold is None else float(numbers(text)[-1:] == [gold_number(gold)])
        for text, gold in zip(completions, answer, strict=True)
    ]


@register_scorer("gsm8k")
def gsm8k(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """The number after `####` is the answer, whatever prose follows it."""
    return [
        None if gold is None else float(marked_number(text) == gold_number(gold))
        for text, gold in zip(completions, answer, strict=True)
    ]
