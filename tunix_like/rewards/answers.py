"""Scorers that compare a completion's final answer with a gold answer: 1 if it is right, and 0 if not."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from tunix_like.registry import register_scorer
from tunix_like.rewards import numerals, solutions
from tunix_like.rewards.golds import checks_gold, gold_texts, score_answers
from tunix_like.rewards.numerals import Number

LEADING_ZERO = re.compile(r"\+?0\d")


def gold_numbers(gold: Any) -> list[Number]:
    """Returns the numbers that a row accepts, and raises `UserError` if any accepted answer is not one."""
    return [solutions.gold_number(text) for text in gold_texts(gold)]


def _is_among(number: Number | None, accepted: list[Number]) -> float:
    return float(number is not None and any(number.equals(gold) for gold in accepted))


def _exact_golds(gold: Any) -> list[str]:
    """A gold that spells a list also accepts that very text."""
    texts = gold_texts(gold)
    return (
        [*texts, gold.strip()]
        if texts and isinstance(gold, str) and gold.strip() not in texts
        else texts
    )


def _is_same_answer(text: str, gold: str) -> bool:
    if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", gold):
        return True
    if LEADING_ZERO.match(text) or LEADING_ZERO.match(gold):  # a code, such as 007
        return False
    expected = numerals.only_number(gold)
    given = expected and numerals.only_number(text)
    if expected is None or given is None:
        return False
    return given.equals(expected) and len({given.currency, expected.currency} - {""}) <= 1


@register_scorer("exact_match")
@checks_gold(gold_texts)
def exact_match(
    completions: Sequence[str],
    answer: Sequence[Any],
    prefill: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """The final answer is the gold, apart from white space at the ends. Two numbers are compared by their values."""

    def score(text: str, accepted: list[str]) -> float:
        return float(any(_is_same_answer(text, gold) for gold in accepted))

    return score_answers(score, _exact_golds, completions, answer, prefill)


@register_scorer("last_number")
@checks_gold(gold_numbers)
def last_number(
    completions: Sequence[str],
    answer: Sequence[Any],
    prefill: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """The last number in the final answer is the gold."""

    def score(text: str, accepted: list[Number]) -> float:
        return _is_among(numerals.final_number(text), accepted)

    return score_answers(score, gold_numbers, completions, answer, prefill)


@register_scorer("gsm8k")
@checks_gold(gold_numbers)
def gsm8k(
    completions: Sequence[str],
    answer: Sequence[Any],
    prefill: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """The number after `####` in the final answer is the gold, whatever prose follows it."""

    def score(text: str, accepted: list[Number]) -> float:
        return _is_among(solutions.marked_number(text), accepted)

    return score_answers(score, gold_numbers, completions, answer, prefill)
