"""The `math` scorer. It compares expressions with math-verify, and plain numbers by value."""

import dataclasses
import re
from collections.abc import Sequence

from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.registry import register_scorer
from tunix_like.rewards import clock_times, expressions, numerals, solutions, units
from tunix_like.rewards.equivalence import is_equivalent
from tunix_like.rewards.golds import gold_texts, score_answers
from tunix_like.rewards.numerals import Number
from tunix_like.rewards.workers import Isolated

# Any space but one between two digits, which tells "1 2" from "12".
_INSIGNIFICANT_SPACE = re.compile(r" (?!\d)|(?<!\d) ")


@dataclasses.dataclass(frozen=True, slots=True)
class _Gold:
    """An accepted answer: a number or the text of an expression, and its unit if it is known."""

    value: Number | str
    unit: str | None


def _read_gold(text: str) -> _Gold:
    result = solutions.stated_result(text) or text
    unit = units.final_unit(result)
    number = numerals.only_number(result)
    if number is not None:
        return _Gold(number, unit)
    is_formula = (
        expressions.has_delimited_latex(result)
        or clock_times.is_clock_time(result)
        or not expressions.is_prose(result)
    )
    if not is_formula and numerals.ANY_DIGIT.search(result):
        return _Gold(solutions.gold_number(result), unit)  # as in "The answer is 18 apples"
    return _Gold(result, unit)


def _read_golds(answer: object) -> list[_Gold]:
    return [_read_gold(text) for text in gold_texts(answer)]


def _parsable_golds(answer: object) -> list[_Gold]:
    """Returns the accepted answers, and raises `UserError` if math-verify can't parse one."""
    golds = _read_golds(answer)
    for gold in golds:
        if isinstance(gold.value, str) and not clock_times.is_clock_time(gold.value):
            expression = expressions.parse(gold.value, is_result=True)
            require(expression is not None, f"math-verify can't read {gold.value!r:.80}.")
    return golds


def _is_correct(final_answer: str, gold: _Gold) -> bool:
    """Returns whether the result in a completion's final answer equals the gold."""
    stated = solutions.stated_result(final_answer)
    result = final_answer if stated is None else stated

    if isinstance(gold.value, str):
        if _INSIGNIFICANT_SPACE.sub("", result) == _INSIGNIFICANT_SPACE.sub("", gold.value):
            return True
        if clock_times.is_clock_time(gold.value):
            is_same_time = clock_times.same_clock_time(gold.value, result)
            if is_same_time is not None:  # otherwise the gold may be a ratio, such as 9:16
                return is_same_time
    if gold.unit and units.final_unit(result) not in (None, gold.unit):
        return False
    return _has_value(result, gold.value, is_result=stated is not None)


def _has_value(text: str, gold: Number | str, *, is_result: bool) -> bool:
    """Returns whether the number or expression that `text` gives equals the gold."""
    number = numerals.only_number(text)
    expression = None
    if number is None:
        expression = expressions.parse(text, is_result=is_result)
        if expression is None and not is_result:
            number = numerals.final_number(text)  # math-verify finds one only after a space
    if number is not None:
        expression = expressions.from_number(number)
    if expression is None:
        return False

    if isinstance(gold, str):
        _, _, last_line = text.rstrip().rpartition("\n")
        has_set_braces = r"\{" in gold or r"\{" in last_line
        return is_equivalent(expressions.parse(gold, is_result=True), expression, has_set_braces)
    if number is None:
        number = expressions.as_number(expression)
    if number is not None:
        return number.equals(gold)
    return is_equivalent(expressions.from_number(gold), expression)


def math(
    completions: Sequence[str], answer: Sequence[object], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """Gives 1 if the result in the final answer equals the gold. It must run on a main thread."""

    def score(text: str, accepted: list[_Gold]) -> float:
        if not text:
            return 0.0
        return float(any(_is_correct(text, gold) for gold in accepted))

    return score_answers(score, _parsable_golds, completions, answer, prefill)


@register_scorer("math")
class MathEquivalence(Isolated):
    """Gives 1 if the completion's result equals the gold.

    It runs `math` in worker processes, because math-verify works only on a main thread.
    """

    def __init__(self, timeout: float = 20.0, workers: int | None = None) -> None:
        super().__init__(math, timeout, workers=workers)

    def check_row(self, row: Row) -> None:
        """Refuses a gold that can't be read, or that does not score 1 against itself."""
        for gold in _read_golds(row.get("answer")):
            if isinstance(gold.value, str):
                scores = self(completions=[gold.value], answer=[[gold.value]])
                require(
                    scores == [1],
                    f"math-verify can't read the answer {gold.value!r:.80}. "
                    "Write it in LaTeX, or score with exact_match.",
                )
