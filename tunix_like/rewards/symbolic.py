"""The `math` scorer, which compares expressions with math-verify, and plain numbers as the other scorers do."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.registry import register_scorer
from tunix_like.rewards import notation, numerals, solutions
from tunix_like.rewards.equivalence import is_equivalent
from tunix_like.rewards.golds import gold_texts, score_answers
from tunix_like.rewards.numerals import Number
from tunix_like.rewards.workers import Isolated

# math-verify's search for a result takes more than linear time, so it is shown only the end of a long text.
SEARCHED_LENGTH = 2000
_DELIMITED = re.compile(r"(?<!\\)\$[^$]++\$|(?<!\\)\\[(\[]")
_NOT_PROSE = re.compile(
    r"\\text[a-z]*+\{[^{}]*+\}|\\[A-Za-z]++|\b(?:and|or|sin|cos|tan|log|ln|sqrt|pi|mod)\b"
)
_PROSE = re.compile(
    r"[A-Za-z]{2}[:,.]? ++[\w$*-]|\d [A-Za-z]{3}|[^\W\x00-\u03ff\u2070-\u218f]|\n|\*\*"
)
_WORDS = re.compile(r"[^\W\d_](?:[^\W\d_]|[ ']){4,}+|[^\W\x00-\u03ff\u2070-\u218f]++")
_POSITIVE_SIGN = re.compile(r"(?:(?<=[A-Za-z]{2} )|(?<=: ))\+(?=[\d\\])")
_PROSE_BREAK = re.compile(r"((?<![\\\w{])[A-Za-z]{2,}+(?![\w(}])|\n|[.,:] )")
_LATEX_SYMBOL = re.compile(r"\\[A-Za-z]|[√π]|\d[a-z]{1,2}\b|\d_|\^")
_FORMULA = re.compile(r"(?<!\\)(\$\$?|\\[(\[])((?:\\[^)\]]|[^$\\])++)(\$\$?(?!\d)|\\[)\]])")
_IDLE_SPACE = re.compile(r" (?!\d)|(?<!\d) ")
_READ_RIGHTLY = re.compile(r"[-+]?\d++(?:[./]\d++)?%?")


@dataclasses.dataclass(frozen=True, slots=True)
class _Gold:
    """An accepted answer: a number or the text of an expression, and its unit if that is a well-known one."""

    value: Number | str
    unit: str | None


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(_NOT_PROSE.sub("#", text)))


def _read_gold(text: str) -> _Gold:
    result = solutions.stated_result(text) or text
    unit = notation.final_unit(result)
    if number := numerals.only_number(result):
        return _Gold(number, unit)
    is_formula = (
        _DELIMITED.search(result) or notation.is_clock_time(result) or not _is_prose(result)
    )
    if not is_formula and numerals.ANY_DIGIT.search(result):
        return _Gold(solutions.gold_number(result), unit)
    return _Gold(result, unit)


def _read_golds(gold: Any) -> list[_Gold]:
    return [_read_gold(text) for text in gold_texts(gold)]


def _parsable_golds(gold: Any) -> list[_Gold]:
    accepted = _read_golds(gold)
    for one in accepted:
        if isinstance(one.value, str) and not notation.is_clock_time(one.value):
            require(
                _parse(one.value, True) is not None, f"math-verify can't read {one.value!r:.80}."
            )
    return accepted


def _respell(numeral: re.Match[str]) -> str:
    """Writes a numeral that math-verify may misread, such as 1e-05 or -\\$7.40, as an integer or a fraction."""
    number = numerals.number_of(numeral)
    in_tuple = "," in numeral[0] and numeral.string.endswith(("(", "[", "\\{"), 0, numeral.start())
    opens_bracket = "(" in (numeral["sign"] or "")
    if number is None or _READ_RIGHTLY.fullmatch(numeral[0]):
        return numeral[0]
    if in_tuple or opens_bracket or numerals.may_be_a_list(numeral):
        return numeral[0]
    dollar = "$" if numeral["currency"] == "$" else ""  # it may open LaTeX
    sign = "+" if numeral["sign"] == "+" else ""
    if number.value < 0:
        sign = "-"
    size = abs(number.value)
    digits = (
        str(size) if size.denominator == 1 else rf"\frac{{{size.numerator}}}{{{size.denominator}}}"
    )
    return dollar + sign + digits + ("%" if number.percent else "")


def _with_delimiters(prose: str) -> str:
    """Puts dollars around LaTeX that has none, since math-verify would read "it is 2\\pi" as 2."""
    prose = _POSITIVE_SIGN.sub("", prose.replace("$", ""))
    pieces = _PROSE_BREAK.split(prose)
    return "".join(
        f" ${piece.strip(' .,:*')}$ " if _LATEX_SYMBOL.search(piece) else piece for piece in pieces
    )


@functools.cache
def _extraction_config() -> list[Any]:
    """math-verify's defaults, without its removal of units, which also removes variables."""
    import math_verify

    normalization = dataclasses.replace(
        math_verify.LatexExtractionConfig().normalization_config, units=False
    )
    return [
        math_verify.LatexExtractionConfig(normalization_config=normalization),
        math_verify.ExprExtractionConfig(),
    ]


@functools.lru_cache(maxsize=256)
def _parse(text: str, is_result: bool) -> Any:
    """Returns the SymPy expression in `text`, or None. `is_result` says that the text is nothing but the result."""
    import math_verify
    import sympy

    if (
        is_result
        and _WORDS.fullmatch(text)
        and not re.search(r"\bpi\b|^(?:sin|cos|tan|log|ln) ", text)
    ):  # as a product of letters, a word would equal its anagrams
        return sympy.Symbol(text.lower().replace(" ", ""), real=True)
    if len(text) > SEARCHED_LENGTH:
        text = "" if is_result else text[-SEARCHED_LENGTH:].partition(" ")[2]
    text = numerals.NUMERAL.sub(_respell, numerals.plain_typography(text))
    latex, plain_numbers = _extraction_config()
    targets = [latex, plain_numbers]
    if not _DELIMITED.search(text) and (is_result or not _is_prose(text)):
        if is_result:  # a number in a result that can't be parsed is only a part of it
            targets = [latex]
        text = rf"$\boxed{{{notation.explicit_latex(text.rstrip('.'))}}}$"
    else:
        text = text if _DELIMITED.search(text) else _with_delimiters(text)
        text = _FORMULA.sub(
            lambda formula: formula[1] + notation.explicit_latex(formula[2]) + formula[3], text
        )
    found = math_verify.parse(text, targets, fallback_mode="no_fallback")
    if not found:
        return None
    # math-verify rounds decimals to six places, which would make 0.0000001 equal to 0.0000002.
    with sympy.evaluate(False):
        return found[0].xreplace(
            {decimal: sympy.Rational(str(decimal)) for decimal in found[0].atoms(sympy.Float)}
        )


def _as_number(expression: Any) -> Number | None:
    """Returns the value of a rational number, of a percentage, or of the right side of `x = 5`."""
    import sympy

    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        expression = expression.rhs
    percent = isinstance(expression, sympy.Mul) and expression.args[1:] == (
        sympy.UnevaluatedExpr(sympy.S.One / 100),
    )
    value = expression.args[0] if percent else expression
    return (
        Number(Fraction(value.p, value.q), percent) if isinstance(value, sympy.Rational) else None
    )


def _as_expression(number: Number) -> Any:
    import sympy

    return sympy.Rational(number.value / 100 if number.percent else number.value)


def _is_equal(answer: str, accepted: _Gold) -> bool:
    gold = accepted.value
    stated = solutions.stated_result(answer)
    result = answer if stated is None else stated
    if isinstance(gold, str) and _IDLE_SPACE.sub("", result) == _IDLE_SPACE.sub("", gold):
        return True
    if isinstance(gold, str) and notation.is_clock_time(gold):
        same_time = notation.same_clock_time(gold, result)
        if same_time is not None:  # otherwise the gold may be a ratio, such as 9:16
            return same_time
    if accepted.unit and notation.final_unit(result) not in (None, accepted.unit):
        return False
    number = numerals.only_number(result)
    expression = _as_expression(number) if number else _parse(result, stated is not None)
    if expression is None and stated is None:  # math-verify finds a number only after a space
        number = numerals.final_number(result)
        expression = _as_expression(number) if number else None
    if expression is None:
        return False
    if isinstance(gold, str):
        has_set_braces = r"\{" in gold or r"\{" in result.rstrip().rpartition("\n")[2]
        return is_equivalent(_parse(gold, True), expression, has_set_braces)
    if number := number or _as_number(expression):
        return number.equals(gold)
    return is_equivalent(_as_expression(gold), expression)


def math(
    completions: Sequence[str], answer: Sequence[Any], prefill: Sequence[str] | None = None
) -> list[float | None]:
    """1 if the result in the final answer equals the gold. It must run on a main thread."""

    def score(text: str, accepted: list[_Gold]) -> float:
        return float(bool(text) and any(_is_equal(text, gold) for gold in accepted))

    return score_answers(score, _parsable_golds, completions, answer, prefill)


@register_scorer("math")
class MathEquivalence(Isolated):
    """1 if the completion's result equals the gold. math-verify needs a main thread, so it runs in workers."""

    def __init__(self, timeout: float = 20.0, workers: int | None = None) -> None:
        super().__init__(math, timeout, workers=workers)

    def check_row(self, row: Row) -> None:
        """Refuses a gold that can't be read, or that does not score 1 against itself."""
        for gold in (accepted.value for accepted in _read_golds(row.get("answer"))):
            if isinstance(gold, str):
                require(
                    self(completions=[gold], answer=[[gold]]) == [1],
                    f"math-verify can't read the answer {gold!r:.80}. Write it in LaTeX, or score with exact_match.",
                )
