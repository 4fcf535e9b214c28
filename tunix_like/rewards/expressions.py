"""Parses the result in a text into a SymPy expression, with math-verify.

SymPy and math-verify are imported inside the functions, because they are slow to import and only
the `math` scorer's workers need them.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from fractions import Fraction
from typing import TYPE_CHECKING

from tunix_like.rewards import notation, numerals
from tunix_like.rewards.equivalence import without_unknown
from tunix_like.rewards.numerals import Number
from tunix_like.rewards.typography import plain_typography

if TYPE_CHECKING:
    import math_verify
    import sympy

# math-verify's search takes more than linear time, so it is shown only the end of a long text.
SEARCHED_LENGTH = 2000

# LaTeX between dollars, or after \( or \[.
_DELIMITED_LATEX = re.compile(r"(?<!\\)\$[^$]++\$|(?<!\\)\\[(\[]")
# The same, as three groups: the opening delimiter, the formula and the closing delimiter.
_FORMULA = re.compile(r"(?<!\\)(\$\$?|\\[(\[])((?:\\[^)\]]|[^$\\])++)(\$\$?(?!\d)|\\[)\]])")

# A letter of a script that formulas don't use, such as Chinese or Cyrillic.
_NON_FORMULA_LETTER = r"[^\W\x00-\u03ff\u2070-\u218f]"
# The commands and words that a formula may have without being prose.
_FORMULA_WORD = re.compile(
    r"\\text[a-z]*+\{[^{}]*+\}|\\[A-Za-z]++|\b(?:and|or|sin|cos|tan|log|ln|sqrt|pi|mod)\b"
)
_SIGN_OF_PROSE = re.compile(
    r"[A-Za-z]{2}[:,.]? ++[\w$*-]"  # a word, and more after it
    r"|\d [A-Za-z]{3}"  # a word after a number
    rf"|{_NON_FORMULA_LETTER}|\n|\*\*"
)
# A result of five letters or more and nothing else, such as "east side", or one in another script.
_WORDS = re.compile(rf"[^\W\d_](?:[^\W\d_]|[ ']){{4,}}+|{_NON_FORMULA_LETTER}++")
# These look like words, but are formulas: "pi r", "sin x".
_SPELLED_FUNCTION = re.compile(r"\bpi\b|^(?:sin|cos|tan|log|ln) ")

# The plus of "it is +5".
_PLUS_AFTER_A_WORD = re.compile(r"(?:(?<=[A-Za-z]{2} )|(?<=: ))\+(?=[\d\\])")
# A word, a line break or punctuation, any of which ends a formula that has no delimiters.
_END_OF_A_FORMULA = re.compile(r"((?<![\\\w{])[A-Za-z]{2,}+(?![\w(}])|\n|[.,:] )")
_SIGN_OF_LATEX = re.compile(r"\\[A-Za-z]|[√π]|\d[a-z]{1,2}\b|\d_|\^")
# The numerals that math-verify reads rightly as they are: -3, 2.5, 3/4 and 50%.
_PLAIN_NUMERAL = re.compile(r"[-+]?\d++(?:[./]\d++)?%?")


def has_delimited_latex(text: str) -> bool:
    return bool(_DELIMITED_LATEX.search(text))


def is_prose(text: str) -> bool:
    """Returns whether `text` reads as a sentence, and not as one formula."""
    return bool(_SIGN_OF_PROSE.search(_FORMULA_WORD.sub("#", text)))


@functools.lru_cache(maxsize=256)
def parse(text: str, *, is_result: bool) -> sympy.Basic | None:
    """Returns the expression that `text` gives as its result, or None if there is none.

    Args:
        text: A formula, or prose in which the result is searched for.
        is_result: Whether the text is known to be nothing but the result, as a box's content is.
    """
    import math_verify
    import sympy

    if is_result and _WORDS.fullmatch(text) and not _SPELLED_FUNCTION.search(text):
        # As a product of letters, a word would equal its anagrams.
        return sympy.Symbol(text.lower().replace(" ", ""), real=True)
    if len(text) > SEARCHED_LENGTH:
        if is_result:
            return None
        _, _, text = text[-SEARCHED_LENGTH:].partition(" ")  # the first word may have been cut
    text = numerals.NUMERAL.sub(_plain_numeral, plain_typography(text))

    targets = [_latex_target(), math_verify.ExprExtractionConfig()]
    if has_delimited_latex(text):
        text = _with_explicit_formulas(text)
    elif is_result:
        text = _as_boxed_formula(text)
        # If the result can't be parsed as LaTeX, a plain number in it is only a part of it.
        targets = [_latex_target()]
    elif is_prose(text):
        text = _with_explicit_formulas(_with_delimiters(text))
    else:
        text = _as_boxed_formula(text)

    parsed = math_verify.parse(text, targets, fallback_mode="no_fallback")
    return _with_exact_decimals(parsed[0]) if parsed else None


@functools.cache
def _latex_target() -> math_verify.LatexExtractionConfig:
    """Returns math-verify's default, without its removal of units, which also removes variables."""
    import math_verify

    default = math_verify.LatexExtractionConfig().normalization_config
    normalization = dataclasses.replace(default, units=False)
    return math_verify.LatexExtractionConfig(normalization_config=normalization)


def _plain_numeral(numeral: re.Match[str]) -> str:
    r"""Respells a numeral that math-verify may misread, such as `1e-05` or `-\$7.40`."""
    written = numeral[0]
    number = numerals.number_of(numeral)
    if number is None or _PLAIN_NUMERAL.fullmatch(written):
        return written
    follows_a_bracket = numeral.string.endswith(("(", "[", "\\{"), 0, numeral.start())
    may_be_a_tuple = follows_a_bracket and "," in written  # as in (1,200)
    sign_opens_a_bracket = "(" in (numeral["sign"] or "")  # as in -(3 + 4)
    if may_be_a_tuple or sign_opens_a_bracket or numerals.may_be_a_list(numeral):
        return written

    dollar = "$" if numeral["currency"] == "$" else ""  # it stays, since it may open LaTeX
    if number.value < 0:
        sign = "-"
    elif numeral["sign"] == "+":
        sign = "+"
    else:
        sign = ""
    percent = "%" if number.percent else ""
    return dollar + sign + _as_latex(abs(number.value)) + percent


def _as_latex(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _as_boxed_formula(text: str) -> str:
    latex = notation.explicit_latex(text.rstrip("."))
    return rf"$\boxed{{{latex}}}$"


def _with_delimiters(prose: str) -> str:
    r"""Puts dollars around LaTeX that has none, since math-verify reads "it is 2\pi" as 2."""
    prose = _PLUS_AFTER_A_WORD.sub("", prose.replace("$", ""))
    pieces = []
    for piece in _END_OF_A_FORMULA.split(prose):
        if _SIGN_OF_LATEX.search(piece):
            formula = piece.strip(" .,:*")
            pieces.append(f" ${formula}$ ")
        else:
            pieces.append(piece)
    return "".join(pieces)


def _with_explicit_formulas(text: str) -> str:
    """Applies `notation.explicit_latex` to each delimited formula."""

    def rewrite(match: re.Match[str]) -> str:
        opening, formula, closing = match.groups()
        return opening + notation.explicit_latex(formula) + closing

    return _FORMULA.sub(rewrite, text)


def _with_exact_decimals(expression: sympy.Basic) -> sympy.Basic:
    """Turns decimals into fractions, since math-verify would round them to six places."""
    import sympy

    with sympy.evaluate(False):
        decimals = expression.atoms(sympy.Float)
        return expression.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in decimals})


def as_number(expression: sympy.Basic) -> Number | None:
    """Returns the value of a rational number, a percentage or `x = 5`, and None for any other."""
    import sympy

    value = without_unknown(expression)
    is_percentage = False
    if isinstance(value, sympy.Mul):
        # The parser reads 50% as the product of 50 and an unevaluated 1/100.
        percent_sign = sympy.UnevaluatedExpr(sympy.S.One / 100)
        is_percentage = value.args[1:] == (percent_sign,)
    if is_percentage:
        value = value.args[0]
    if not isinstance(value, sympy.Rational):
        return None
    return Number(Fraction(value.p, value.q), percent=is_percentage)


def from_number(number: Number) -> sympy.Rational:
    import sympy

    return sympy.Rational(number.plain_value)
