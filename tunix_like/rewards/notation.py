r"""Rewrites the notation that math-verify would misread: words, bases, ratios and plain functions.

For example, it reads `no` as a product of letters, which equals `on`. What stands in `\text{}` is
one symbol to it, which equals only itself, so most rewrites put something there.
"""

import re

from tunix_like.rewards.typography import TEXT_COMMAND, without_markup
from tunix_like.rewards.units import without_units

# \text{ percent}
_PERCENT_IN_TEXT = re.compile(rf"{TEXT_COMMAND}\{{ ?per ?cent\}}")
# \text{5 apples}
_AMOUNT_IN_TEXT = re.compile(rf"\A{TEXT_COMMAND}\{{ ?(-?\d++(?:\.\d++)?)( [A-Za-z ]++)\}}\Z")
_FUNCTIONS = "pi|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|log|ln|exp"
# A function without its backslash. Text commands match too, so that their content is skipped.
_TEXT_OR_FUNCTION = re.compile(
    rf"{TEXT_COMMAND}\{{[^{{}}]*+\}}|(?<![\\A-Za-z])(?P<function>{_FUNCTIONS})(?![A-Za-z])"
)
# A letter that is a variable. Commands match too, so that their letters are skipped.
_COMMAND_OR_LETTER = re.compile(
    r"\\(?:text[a-z]*+|math[a-z]++|mbox|begin|end)\{[^{}]*+\}|\\[A-Za-z]++|([A-Za-z])(?!_)"
)
# Letters that are a whole result or a whole item of a list, unless all are x, y or z.
_WORD = re.compile(
    r"(?:\A|(?<=,)|(?<=\()(?=\w++,))\s*+(?![xyz]++\b)([A-Za-z]{2,}+)(?=\s*+(?:\Z|,|\)\Z))"
)
# The corners of an angle or a figure: ABC
_POINTS = re.compile(r"(?<![\\{A-Za-z])[A-Z]{3,}+(?![a-z_])")
# 52_8 or (1A)_{16}
_NUMBER_IN_A_BASE = re.compile(
    r"(?<![\w\\.^])\(?(\d[\dA-F]*+)\)?_(\d++|\{\(?\w++\)?\}|\{\\text\{\w++\}\})"
)
# 1:2:3
_LONG_RATIO = re.compile(r"[^:,=]++(?::[^:,=]++){2,}+")
# \sin 30^\circ
_FUNCTION_OF_DEGREES = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?([\d.]++)\^(?:\\circ|\{\\circ\})(?(2)\))"
)
# 3 4, but not the mixed number 3 1/2
_SPACE_BETWEEN_NUMBERS = re.compile(r"(?<![\w^])(\d++) ++(?=\d++(?![/\d]))")


def explicit_latex(latex: str) -> str:
    """Returns one result in LaTeX that math-verify reads as it is meant, without its unit."""
    latex = _PERCENT_IN_TEXT.sub("%", latex.strip())
    latex = _AMOUNT_IN_TEXT.sub(r"\1\\text{\2}", latex)
    latex = _TEXT_OR_FUNCTION.sub(_function_with_backslash, latex)
    latex = without_units(latex)
    latex = latex.replace(r"\langle", "(").replace(r"\rangle", ")")
    latex = _FUNCTION_OF_DEGREES.sub(r"\1(\\frac{\3\\pi}{180})", latex)
    latex = _SPACE_BETWEEN_NUMBERS.sub(r"\1, ", latex)  # math-verify would add the numbers
    latex = _NUMBER_IN_A_BASE.sub(_number_and_base_as_text, latex)
    latex = _WORD.sub(r"\\text{\1}", latex)
    latex = _POINTS.sub(r"\\text{\g<0>}", latex)
    if _LONG_RATIO.fullmatch(latex):
        latex = _ratio_as_tuple(latex)
    return _with_distinct_capitals(latex)


def _function_with_backslash(match: re.Match[str]) -> str:
    function = match["function"]
    is_seconds = function == "sec" and match.end() == len(match.string)
    if function is None or is_seconds:
        return match[0]
    return "\\" + function


def _number_and_base_as_text(match: re.Match[str]) -> str:
    r"""Writes `52_8` as `\text{52base8}`."""
    digits, subscript = match.groups()
    base = without_markup(subscript).strip("()")
    return rf"\text{{{digits}base{base}}}"


def _ratio_as_tuple(ratio: str) -> str:
    """Writes `a:b:c` as the tuple (ratio, b/a, c/a). Read as divisions, 1:2:3 would equal 1:3:2."""
    first, *others = ratio.split(":")
    quotients = ", ".join(rf"\frac{{{term}}}{{{first}}}" for term in others)
    return rf"(\text{{ratio}}, {quotients})"


def _with_distinct_capitals(latex: str) -> str:
    """Renames each capital whose small letter is a variable too.

    math-verify ignores case, which is right for the choice `B`, but would make `R - r` zero.
    """
    letters = set(_COMMAND_OR_LETTER.findall(latex))

    def rename(match: re.Match[str]) -> str:
        letter = match[1]
        if letter and letter.isupper() and letter.lower() in letters:
            return rf"\text{{capital{letter}}}"
        return match[0]

    return _COMMAND_OR_LETTER.sub(rename, latex)
