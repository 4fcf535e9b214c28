r"""Reads numbers as people and models write them: `1,200`, `-$7.40`, `\frac{3}{4}` or `50%`.

A numeral is a match of `NUMERAL` in a text, and a `Number` is its value, as an exact fraction.
Every pattern here takes linear time: its repeats are bounded or possessive (`++`, `*+`).
"""

import dataclasses
import functools
import re
from fractions import Fraction

from tunix_like.rewards.typography import VULGAR_FRACTIONS, plain_typography

MAX_DIGITS = 2000
CONTEXT_LENGTH = 40  # how far before a numeral an operator is looked for
ANY_DIGIT = re.compile(rf"[\d{VULGAR_FRACTIONS}]")

# Words and signs that multiply the number before them.
SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "lakh": 10**5,
    "crore": 10**7,
    "mn": 10**6,
    "mln": 10**6,
    "bn": 10**9,
    "bln": 10**9,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
    "천": 10**3,
    "만": 10**4,
    "억": 10**8,
}
_SCALE_WORDS = "|".join(scale for scale in SCALES if scale.isascii())
_SCALE_SIGNS = "".join(scale for scale in SCALES if not scale.isascii())
# In 千米 (kilometre) and 百分点 (percentage point), the first sign belongs to the unit.
_SCALE = rf"(?:(?i:{_SCALE_WORDS})s?\b|(?!千[米克瓦卡焦帕赫伏]|百[分帕])[{_SCALE_SIGNS}])"

# 1,200.5 and 1,00,000
_COMMA_GROUPS = r"(?!0)(?:\d{1,3}(?:,\d{3})++|\d\d?(?:,\d\d(?=,))++,\d{3})(?:\.\d++)?"
# 1.200,5 and 1.200.000
_POINT_GROUPS = r"(?!0)\d{1,3}(?:(?:\.\d{3})++,\d++|(?:\.\d{3}){2,}+)"
# 1 200,5 and 1'200
_SPACE_GROUPS = (
    r"(?<!Step[ ])(?<!Day[ ])(?!0)\d{1,3}"  # not "Step 1 250"
    r"(?:(?![ ][1-9]\d\d-[A-Za-z])[ _'’]\d{3}(?!\d))++"  # not "3 100-dollar bills"
    r"(?:[.,]\d++)?"
)
# 2,5
_DECIMAL_COMMA = r"\d++,\d++"
# Any of those, or 1200, 2.5 or .5
_DECIMAL = (
    rf"(?>(?<!\d[.,])(?:{_COMMA_GROUPS}|{_POINT_GROUPS}|{_DECIMAL_COMMA})(?![.,]?\d)"
    rf"|{_SPACE_GROUPS}|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"
)
_FRAC_ARGUMENT = rf"\{{[ ]?[-+]?{_DECIMAL}[ ]?\}}|\d"
_EXPONENT = r"\{[ ]?[-+]?\d++[ ]?\}|\([-+]?\d++\)|[-+]?\d++"
_CURRENCY = r"\\?\$|[€£¥₹₩₽]"

# It reads text in plain typography.
NUMERAL = re.compile(
    rf"""
    # Checking the first character lets the search skip most of a text quickly.
    (?=[-+.\\$€£¥₹₩₽\dNnMm])
    # A hyphen after a word, a digit or a bracket is a subtraction or a range, not a sign.
    (?P<sign>
        (?:(?<=[={{$])|(?<==[ ]))-[ ]
      | (?<=approx)-
      | (?<![A-Za-z\d)])(?:-(?:\\left)?\(|[-+]|[Nn]egative[ ]|(?<!\d[ ])[Mm]inus[ ])
    )?
    # The sign may also follow the currency, as in $-5.
    (?:(?P<currency>{_CURRENCY})[ ]?(?P<inner_sign>-[ ]?)?)?
    (?:
        # A fraction in LaTeX, which may follow a whole part.
        (?:(?P<whole>\d++)[ ]?)?
        \\frac[ ]?(?P<top>{_FRAC_ARGUMENT})[ ]?(?P<bottom>{_FRAC_ARGUMENT})
        # A mixed number, such as 1 1/2.
      | (?P<mixed_whole>\d++)[ ](?P<mixed_top>\d\d?)/(?P<mixed_bottom>\d++)
        # A decimal, alone or as in 3/4, 1e-5, 1.5 x 10^3 and 2^10.
      | (?P<decimal>{_DECIMAL})
        (?:
            [ ]?(?:[/÷]|\\div|\\over)[ ]?(?P<divisor>-?{_DECIMAL})
          | (?:\.?[eE](?=[-+]?\d)|[ ]?(?:\\times|\\cdot|[x×*·⋅])[ ]?10(?:\^|\*\*))
            (?P<power_of_ten>{_EXPONENT})
          | (?:\^|\*\*)(?P<power>{_EXPONENT})
        )?
    )
    # One or two scales, as in "3 hundred thousand".
    (?:[ ]?(?P<in_text>\\text\{{[ ]?)?(?P<scale>{_SCALE}(?:[ ]?{_SCALE})?)(?(in_text)\}}?))?
    (?P<percent>[ ]?(?:%|per[ ]?cent\b|\\text\{{[ ]?%\}}))?
    """,
    re.VERBOSE,
)

# Text just before a numeral that makes it a part of something larger.
_EXPRESSION_BEFORE = re.compile(
    r"(?:[\^√±]|\w_"  # x^2, √2, a_1
    r"|[\w)}] ?(?:[/÷]|\\div|\\over) ?\(?"  # x/2
    r"|\d[.:]"  # the end of 10:30
    r"|(?:sqrt|\\log|\\ln|\\sin|\\cos|\\tan|\\pm|\\frac) ?"  # \log 2
    rf"|\d ?(?:[{_SCALE_SIGNS}]++零?|(?:{_SCALE_WORDS}) )"  # the end of 1 million 200 thousand
    r"|(?:[\^_}\]]|\\sqrt|\\frac|\\overline|\\bar|\\dot)\{[^{}]*+"  # inside \sqrt{x + 2}
    r"|(?:[\^√]|sqrt|\b(?:log|ln|sin|cos|tan|exp))\([^()]*+"  # inside log(x + 2)
    r")\Z"
)
# Text just after a numeral that makes it a part of something larger.
_EXPRESSION_AFTER = re.compile(
    r"[kMB]\b|‰"  # 5k
    r"|[.:/]\d"  # the start of 10:30
    r"|\.?\\(?:overline|bar|dot)\b"  # a repeating decimal
    r"|\)?\^(?!\{?\\circ)"  # 2^x, but not degrees
    r"| ?[*/]? ?(?:\\?sqrt|\\?pi\b|[√π])"  # 2\pi
    rf"|(?<=[{_SCALE_SIGNS}])零?\d"  # the start of 3万5千
    r"| (?i:and a half|halves|thirds|tenths|(?:hundred|thousand|million)ths?"
    r"|millionen|millones|milliard\w*|mio|mrd)\b"
)
# After an amount of money these are scales, as in $5m, and no units.
_ABBREVIATED_SCALE = re.compile(r"[Kmb]\b| [kKMB]\b")

# cm^2 or m2. Group 1 is the unit alone.
_UNIT_WITH_EXPONENT = re.compile(
    r"(?<![A-Za-z])((?:[kcm]?m|in|ft|yd|mi|s|units?|feet|inches|meters|metres)\}?)"
    r"(?:\^?[23](?!\d)|\^\{[23]\})"
)
# A name such as CO2, H_2O or v1.5. Group 1 is its leading letters.
_NAME_WITH_DIGITS = re.compile(
    r"(?<![\\A-Za-z])"
    # A currency's code or a function does not begin a name.
    r"(?!(?:USD|EUR|GBP|INR|JPY|CNY|RMB|CHF|CAD|AUD|Rs|sqrt|log|ln|sin|cos|tan)\d|x10[\^*])"
    # Nor does the x of 3x4, or the e of 1e5.
    r"(?!(?<=\d)(?:[a-z]|[EX]\d)|(?<=\d\.)[eE]\d|(?<=\d )x\d)"
    r"([A-Za-z]++)(?:\d|(?<=[A-Z])\}?_(?:\d|\{\d++\}))(?:[A-Za-z\d]|[._]\d)*+"
)

# The Markdown and LaTeX that may surround a number. Both patterns also match an empty text.
_OPENING_MARKUP = re.compile(
    r"(?:[\s*`]|\$(?![ ]?[\d.])|\\[(\[]|\\(?:boxed|fbox|text|textbf|mathbf|mathrm)\{)*+"
)
_CLOSING_MARKUP = re.compile(
    r"(?P<currency> ?[€£¥₹₩₽])?(?:[\s*`$}]|\\[)\]])*+\.?(?:[\s*`$}]|\\[)\]])*+"
)


@dataclasses.dataclass(frozen=True, slots=True)
class Number:
    """A value as it was written. For `50%`, `value` is 50 and `percent` is true."""

    value: Fraction
    percent: bool = False
    currency: str = ""

    @property
    def plain_value(self) -> Fraction:
        """The value with its percent sign applied, which is 1/2 for `50%`."""
        return self.value / 100 if self.percent else self.value

    def equals(self, other: "Number") -> bool:
        """Returns whether the values are equal.

        `50%` equals both 0.5 and 50, since a question may ask for a percentage.
        """
        if _same_value(self.value, other.value):
            return True
        if self.percent == other.percent:
            return False
        if self.percent:
            return _same_value(self.plain_value, other.value)
        return _same_value(other.plain_value, self.value)


def _same_value(first: Fraction, second: Fraction) -> bool:
    """Returns whether the values are equal to 15 digits, so that 0.3333333333333333 is 1/3.

    The tolerance stops growing at 1e-9, so that two different integers are never equal.
    """
    if first == second:
        return True
    tolerance = min(abs(first), Fraction(10**6)) / 10**15
    return abs(first - second) <= tolerance


def number_of(numeral: re.Match[str]) -> Number | None:
    """Returns the number that a match of `NUMERAL` stands for.

    The result is None if the numeral is only a part of an expression, divides by zero, or has over
    `MAX_DIGITS` digits.
    """
    if _is_part_of_an_expression(numeral) or len(numeral[0]) > MAX_DIGITS:
        return None
    value = _magnitude(numeral)
    if value is None:
        return None
    if numeral["scale"]:
        for scale in re.findall("|".join(SCALES), numeral["scale"].lower()):
            value *= SCALES[scale]
    if numeral["sign"] not in (None, "+") or numeral["inner_sign"]:
        value = -value
    currency = (numeral["currency"] or "").removeprefix("\\")
    return Number(value, percent=bool(numeral["percent"]), currency=currency)


def _is_part_of_an_expression(numeral: re.Match[str]) -> bool:
    text = numeral.string
    start, end = numeral.span()
    context_start = max(start - CONTEXT_LENGTH, 0)
    if _EXPRESSION_BEFORE.search(text, context_start, start) or _EXPRESSION_AFTER.match(text, end):
        return True
    return bool(numeral["currency"] and _ABBREVIATED_SCALE.match(text, end))


def _magnitude(numeral: re.Match[str]) -> Fraction | None:
    """Returns the numeral's value before its sign and scale, or None if it has no usable one."""
    value = _parse_decimal(numeral["decimal"] or numeral["top"] or numeral["mixed_top"])

    denominator_text = numeral["divisor"] or numeral["bottom"] or numeral["mixed_bottom"]
    if denominator_text:
        denominator = _parse_decimal(denominator_text)
        whole_part = numeral["whole"] or numeral["mixed_whole"]
        if whole_part:
            is_proper_fraction = 0 < value < denominator
            return int(whole_part) + value / denominator if is_proper_fraction else None
        return value / denominator if denominator != 0 else None

    if numeral["power_of_ten"]:
        exponent = _parse_exponent(numeral["power_of_ten"])
        return value * Fraction(10) ** exponent if abs(exponent) <= MAX_DIGITS else None

    if numeral["power"]:
        exponent = _parse_exponent(numeral["power"])
        result_digits = abs(exponent) * len(numeral["decimal"])
        return value**exponent if value != 0 and result_digits <= MAX_DIGITS else None

    return value


def _parse_exponent(text: str) -> int:
    return int(text.strip("{}() "))


def _parse_decimal(text: str) -> Fraction:
    """Returns the value of a run of digits and separators, which may have a sign and braces."""
    text = text.strip("{} ")
    digits = text.lstrip("-+")
    if digits.isdecimal():
        return Fraction(int(text))
    if re.fullmatch(_COMMA_GROUPS, digits):
        return Fraction(text.replace(",", ""))
    if re.fullmatch(_POINT_GROUPS, digits):
        text = text.replace(".", "")
    text = re.sub("[ _'’]", "", text)
    return Fraction(text.replace(",", "."))


def may_be_a_list(numeral: re.Match[str]) -> bool:
    """Returns whether the numeral is like `2,5`: 2.5 in some countries, and 2 and 5 in others."""
    digits = numeral["decimal"] or ""
    return bool(re.fullmatch(_DECIMAL_COMMA, digits)) and not re.fullmatch(_COMMA_GROUPS, digits)


def leading_numeral(text: str) -> re.Match[str] | None:
    r"""Returns the numeral that `text` begins with, after any markup such as `**` or `\boxed{`."""
    text = plain_typography(text)
    markup = _OPENING_MARKUP.match(text)
    assert markup is not None  # the pattern also matches an empty text
    return NUMERAL.match(text, markup.end())


@functools.lru_cache(maxsize=1024)  # short answers repeat
def only_number(text: str) -> Number | None:
    """Returns the number that is all of `text`, apart from markup and a full stop, or else None."""
    numeral = leading_numeral(text)
    if numeral is None or may_be_a_list(numeral):
        return None
    closing = _CLOSING_MARKUP.fullmatch(numeral.string, numeral.end())
    number = number_of(numeral)
    if closing is None or number is None:
        return None
    if closing["currency"]:
        return dataclasses.replace(number, currency=closing["currency"].strip())
    if numeral["currency"] == "$" and "$" in closing[0]:
        return dataclasses.replace(number, currency="")  # in $5$, the dollars enclose LaTeX
    return number


def numerals_in(text: str) -> list[re.Match[str]]:
    """Returns the numerals in `text`, without the digits of units and names, as in cm^2 or CO2."""
    text = plain_typography(text)
    text = _UNIT_WITH_EXPONENT.sub(r"\1", text)
    text = _NAME_WITH_DIGITS.sub(r"\1", text)
    return list(NUMERAL.finditer(text))


def final_number(text: str) -> Number | None:
    """Returns the last number in `text`, or None if there is none or it is inside an expression."""
    for line in reversed(text.split("\n")):
        if not ANY_DIGIT.search(line):
            continue
        numerals = numerals_in(line)
        if numerals:
            return number_of(numerals[-1])
    return None
