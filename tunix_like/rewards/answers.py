"""Scorers that give 1 if a completion's final answer is the gold answer, and 0 if it is not."""

import re
import unicodedata
from collections.abc import Sequence

from tunix_like.registry import register_scorer
from tunix_like.rewards import numerals, solutions
from tunix_like.rewards.golds import checks_gold, gold_texts, score_answers
from tunix_like.rewards.numerals import Number

LEADING_ZERO = re.compile(r"\+?0\d")


def gold_numbers(gold: object) -> list[Number]:
    """Returns the numbers that a row accepts as its answer.

    Raises:
        UserError: If an accepted answer is not one clear number.
    """
    return [solutions.gold_number(text) for text in gold_texts(gold)]


def _score_number(number: Number | None, accepted: list[Number]) -> float:
    if number is None:
        return 0.0
    return float(any(number.equals(gold) for gold in accepted))


def _exact_golds(gold: object) -> list[str]:
    """Returns the accepted texts. A gold that spells a list also accepts that very spelling."""
    texts = gold_texts(gold)
    if texts and isinstance(gold, str) and gold.strip() not in texts:
        return [*texts, gold.strip()]
    return texts


def _is_same_answer(text: str, gold: str) -> bool:
    """Returns whether the two are the same text, or two spellings of the same number."""
    if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", gold):
        return True
    if LEADING_ZERO.match(text) or LEADING_ZERO.match(gold):
        return False  # a code, such as 007, must match as text
    expected = numerals.only_number(gold)
    if expected is None:
        return False
    given = numerals.only_number(text)
    if given is None:
        return False
    if given.currency and expected.currency and given.currency != expected.currency:
        return False
    return given.equals(expected)


@register_scorer("exact_match")
@checks_gold(gold_texts)
def exact_match(
    completions: Sequence[str],
    answer: Sequence[object],
    prefill: Sequence[str] | None = None,
    **_: object,
) -> list[float | None]:
    """Gives 1 if the final answer is the gold, apart from white space at its ends.

    Two numbers are compared by their values.
    """

    def score(text: str, accepted: list[str]) -> float:
        return float(any(_is_same_answer(text, gold) for gold in accepted))

    return score_answers(score, _exact_golds, completions, answer, prefill)


@register_scorer("last_number")
@checks_gold(gold_numbers)
def last_number(
    completions: Sequence[str],
    answer: Sequence[object],
    prefill: Sequence[str] | None = None,
    **_: object,
) -> list[float | None]:
    """Gives 1 if the last number in the final answer is the gold."""

    def score(text: str, accepted: list[Number]) -> float:
        return _score_number(numerals.final_number(text), accepted)

    return score_answers(score, gold_numbers, completions, answer, prefill)


@register_scorer("gsm8k")
@checks_gold(gold_numbers)
def gsm8k(
    completions: Sequence[str],
    answer: Sequence[object],
    prefill: Sequence[str] | None = None,
    **_: object,
) -> list[float | None]:
    """Gives 1 if the number after `####` in the final answer is the gold. Prose may follow it."""

    def score(text: str, accepted: list[Number]) -> float:
        return _score_number(solutions.marked_number(text), accepted)

    return score_answers(score, gold_numbers, completions, answer, prefill)
