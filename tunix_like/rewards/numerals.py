"""Reads numbers as people and models write them: `1,200`, `-$7.40`, `3/4`, `\\frac{3}{4}`, `1e-05` or `50%`.

Values are exact fractions. Every pattern here takes linear time: its repeats are bounded or possessive.
"""

import dataclasses
import functools
import re
import unicodedata
from fractions import Fraction

MAX_DIGITS = 2000
CONTEXT_LENGTH = 40  # how far before a numeral an operator is looked for
SCALES = {
    **{"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12},
    **{"lakh": 10**5, "crore": 10**7, "mn": 10**6, "mln": 10**6, "bn": 10**9, "bln": 10**9},
    **{"百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8},
    **{"천": 10**3, "만": 10**4, "억": 10**8},
}
_SCALE_WORDS = "|".join(scale for scale in SCALES if scale.isascii())
_SCALE_SIGNS = "".join(scale for scale in SCALES if not scale.isascii())
# In 千米 (kilometre) and 百分点 (percentage point), the first sign belongs to the unit.
_SCALE = rf"(?:(?i:{_SCALE_WORDS})s?\b|(?!千[米克瓦卡焦帕赫伏]|百[分帕])[{_SCALE_SIGNS}])"

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"
VULGAR_FRACTIONS = "¼-¾⅐-⅞"
ANY_DIGIT = re.compile(rf"[\d{VULGAR_FRACTIONS}]")
_UNIT_WITH_EXPONENT = re.compile(
    r"(?<![A-Za-z])((?:[kcm]?m|in|ft|yd|mi|s|units?|feet|inches|meters|metres)\}?)(?:\^?[23](?!\d)|\^\{[23]\})"
)
# A name such as CO2, H_2O or v1.5. A currency's code, a function, or the x or e of 3x4 and 1e5 does not begin one.
_NAME_WITH_DIGITS = re.compile(
    r"(?<![\\A-Za-z])(?!(?:USD|EUR|GBP|INR|JPY|CNY|RMB|CHF|CAD|AUD|Rs|sqrt|log|ln|sin|cos|tan)\d|x10[\^*])"
    r"(?!(?<=\d)(?:[a-z]|[EX]\d)|(?<=\d\.)[eE]\d|(?<=\d )x\d)"
    r"([A-Za-z]++)(?:\d|(?<=[A-Z])\}?_(?:\d|\{\d++\}))(?:[A-Za-z\d]|[._]\d)*+"
)
# Typography that does not change a value, with the plain spelling that the patterns below read.
_RESPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\{,\}|,\\!", ","),
        (r"(?<!\\)\\[,;: ]|[\u00a0\u2009\u202f]", " "),
        (r"\\!|\\displaystyle", ""),
        (r"[\u2212\u2013\uff0d]|\{-\}", "-"),
        (r"\\%|\uff05", "%"),
        (r"\uff0e(?=\d)", "."),
        (r"\\[dtc]frac", r"\\frac"),
        (
            f"[{SUPERSCRIPTS}]+",
            lambda match: "^{" + unicodedata.normalize("NFKC", match[0]).replace("−", "-") + "}",
        ),
        (rf"(?<=\d)(?=[{VULGAR_FRACTIONS}])", " "),
        (f"[{VULGAR_FRACTIONS}]", lambda match: unicodedata.normalize("NFKC", match[0])),
        (r"\u2044", "/"),
        ("°", r"^{\\circ}"),
    )
]

_COMMA_GROUPS = (
    r"(?!0)(?:\d{1,3}(?:,\d{3})++|\d\d?(?:,\d\d(?=,))++,\d{3})(?:\.\d++)?"  # 1,200.5 and 1,00,000
)
_POINT_GROUPS = r"(?!0)\d{1,3}(?:(?:\.\d{3})++,\d++|(?:\.\d{3}){2,}+)"  # 1.200,5 and 1.200.000
# 1 200,5 and 1'200, but not "3 100-dollar bills" or "Step 1 250".
_SPACE_GROUPS = r"(?<!Step[ ])(?<!Day[ ])(?!0)\d{1,3}(?:(?![ ][1-9]\d\d-[A-Za-z])[ _'’]\d{3}(?!\d))++(?:[.,]\d++)?"
_DECIMAL_COMMA = r"\d++,\d++"
_DECIMAL = (
    rf"(?>(?<!\d[.,])(?:{_COMMA_GROUPS}|{_POINT_GROUPS}|{_DECIMAL_COMMA})(?![.,]?\d)"
    rf"|{_SPACE_GROUPS}|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"
)
_ARGUMENT = rf"\{{[ ]?[-+]?{_DECIMAL}[ ]?\}}|\d"
_EXPONENT = r"\{[ ]?[-+]?\d++[ ]?\}|\([-+]?\d++\)|[-+]?\d++"
_CURRENCY = r"\\?\$|[€£¥₹₩₽]"
NUMERAL = re.compile(
    rf"""
    (?=[-+.\\$€£¥₹₩₽\dNnMm])
    # A hyphen after a word, a digit or a bracket is a subtraction or a range, not a sign.
    (?P<sign>
        (?:(?<=[={{$])|(?<==[ ]))-[ ]
      | (?<=approx)-
      | (?<![A-Za-z\d)])(?:-(?:\\left)?\(|[-+]|[Nn]egative[ ]|(?<!\d[ ])[Mm]inus[ ])
    )?
    (?:(?P<currency>{_CURRENCY})[ ]?(?P<inner_sign>-[ ]?)?)?
    (?:
        (?:(?P<whole>\d++)[ ]?)?\\frac[ ]?(?P<top>{_ARGUMENT})[ ]?(?P<bottom>{_ARGUMENT})
      | (?P<mixed_whole>\d++)[ ](?P<mixed_top>\d\d?)/(?P<mixed_bottom>\d++)
      | (?P<decimal>{_DECIMAL})
        (?:
            [ ]?(?:[/÷]|\\div|\\over)[ ]?(?P<divisor>-?{_DECIMAL})
          | (?:\.?[eE](?=[-+]?\d)|[ ]?(?:\\times|\\cdot|[x×*·⋅])[ ]?10(?:\^|\*\*))(?P<power_of_ten>{_EXPONENT})
          | (?:\^|\*\*)(?P<power>{_EXPONENT})
        )?
    )
    (?:[ ]?(?P<in_text>\\text\{{[ ]?)?(?P<scale>{_SCALE}(?:[ ]?{_SCALE})?)(?(in_text)\}}?))?
    (?P<percent>[ ]?(?:%|per[ ]?cent\b|\\text\{{[ ]?%\}}))?
    """,
    re.VERBOSE,
)
# A numeral beside one of these is a part of something else, as in \sqrt{2}, x^2, 2\pi, 5k or 10:30.
_BOUND_BEFORE = re.compile(
    r"(?:[\^√±]|\w_|[\w)}] ?(?:[/÷]|\\div|\\over) ?\(?|\d[.:]|(?:sqrt|\\log|\\ln|\\sin|\\cos|\\tan|\\pm|\\frac) ?"
    rf"|\d ?(?:[{_SCALE_SIGNS}]++零?|(?:{_SCALE_WORDS}) )"  # the end of 3万5千 or of 1 million 200 thousand
    r"|(?:[\^_}\]]|\\sqrt|\\frac|\\overline|\\bar|\\dot)\{[^{}]*+|(?:[\^√]|sqrt|\b(?:log|ln|sin|cos|tan|exp))\([^()]*+)\Z"
)
_BOUND_AFTER = re.compile(
    r"[kMB]\b|‰|[.:/]\d|\.?\\(?:overline|bar|dot)\b|\)?\^(?!\{?\\circ)| ?[*/]? ?(?:\\?sqrt|\\?pi\b|[√π])"
    rf"|(?<=[{_SCALE_SIGNS}])零?\d"
    r"| (?i:and a half|halves|thirds|tenths|(?:hundred|thousand|million)ths?|millionen|millones|milliard\w*|mio|mrd)\b"
)
_SHORT_SCALE = re.compile(r"[Kmb]\b| [kKMB]\b")  # after an amount of money, as in $5m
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

    def equals(self, other: "Number") -> bool:
        """Whether the values are equal. `50%` equals both 0.5 and 50, since a question may ask for a percentage."""
        if _same_value(self.value, other.value):
            return True
        if self.percent == other.percent:
            return False
        percentage, share = (self, other) if self.percent else (other, self)
        return _same_value(percentage.value / 100, share.value)


def _same_value(first: Fraction, second: Fraction) -> bool:
    """Allows for the last digit of a float, so that 0.3333333333333333 is 1/3. Integers must be exactly equal."""
    return first == second or abs(first - second) * 10**15 <= min(abs(first), Fraction(10**6))


def plain_typography(text: str) -> str:
    """Returns `text` with one spelling of each sign, separator and exponent, which is the one that `NUMERAL` reads."""
    for pattern, plain in _RESPELLINGS:
        text = pattern.sub(plain, text)
    return text


def number_of(numeral: re.Match[str]) -> Number | None:
    """Returns the number that a match of `NUMERAL` stands for.

    It is None if the numeral is only a part of an expression, divides by zero, or has over `MAX_DIGITS` digits.
    """
    text, (start, end) = numeral.string, numeral.span()
    if _BOUND_BEFORE.search(text, max(start - CONTEXT_LENGTH, 0), start) or _BOUND_AFTER.match(
        text, end
    ):
        return None
    if numeral["currency"] and _SHORT_SCALE.match(text, end):
        return None
    magnitude = _magnitude(numeral) if end - start <= MAX_DIGITS else None
    if magnitude is None:
        return None
    if numeral["scale"]:
        for scale in re.findall("|".join(SCALES), numeral["scale"].lower()):
            magnitude *= SCALES[scale]
    negative = numeral["sign"] not in (None, "+") or numeral["inner_sign"]
    currency = (numeral["currency"] or "").removeprefix("\\")
    return Number(-magnitude if negative else magnitude, bool(numeral["percent"]), currency)


def _magnitude(numeral: re.Match[str]) -> Fraction | None:
    top = _decimal(numeral["decimal"] or numeral["top"] or numeral["mixed_top"])
    if bottom_text := numeral["divisor"] or numeral["bottom"] or numeral["mixed_bottom"]:
        bottom = _decimal(bottom_text)
        if whole := numeral["whole"] or numeral["mixed_whole"]:
            return int(whole) + top / bottom if 0 < top < bottom else None
        return top / bottom if bottom else None
    if numeral["power_of_ten"]:
        exponent = int(numeral["power_of_ten"].strip("{}() "))
        return top * Fraction(10) ** exponent if abs(exponent) <= MAX_DIGITS else None
    if numeral["power"]:
        exponent = int(numeral["power"].strip("{}() "))
        return (
            top**exponent if top and abs(exponent) * len(numeral["decimal"]) <= MAX_DIGITS else None
        )
    return top


def _decimal(text: str) -> Fraction:
    """Returns the value of a run of digits and separators, which may have a sign and braces."""
    text = text.strip("{} ")
    digits = text.lstrip("-+")
    if digits.isdecimal():
        return Fraction(int(text))
    if re.fullmatch(_COMMA_GROUPS, digits):
        return Fraction(text.replace(",", ""))
    if re.fullmatch(_POINT_GROUPS, digits):
        text = text.replace(".", "")
    return Fraction(re.sub("[ _'’]", "", text).replace(",", "."))


def may_be_a_list(numeral: re.Match[str]) -> bool:
    """Whether the numeral is like `2,5`, which is two and a half in some countries and two numbers in others."""
    digits = numeral["decimal"] or ""
    return bool(re.fullmatch(_DECIMAL_COMMA, digits)) and not re.fullmatch(_COMMA_GROUPS, digits)


def leading_numeral(text: str) -> re.Match[str] | None:
    """Returns the numeral that `text` begins with, after any markup such as `**` or `\\boxed{`."""
    text = plain_typography(text)
    markup = _OPENING_MARKUP.match(text)
    assert markup  # it may be empty
    return NUMERAL.match(text, markup.end())


@functools.lru_cache(maxsize=1024)  # short answers repeat
def only_number(text: str) -> Number | None:
    """Returns the number that is all of `text`, apart from markup and a full stop, or None if there is more or less."""
    numeral = leading_numeral(text)
    if numeral is None or may_be_a_list(numeral):
        return None
    closing = _CLOSING_MARKUP.fullmatch(numeral.string, numeral.end())
    number = number_of(numeral)
    if closing is None or number is None:
        return None
    if closing["currency"]:
        return dataclasses.replace(number, currency=closing["currency"].strip())
    if numeral["currency"] == "$" and "$" in closing[0]:  # they enclose LaTeX
        return dataclasses.replace(number, currency="")
    return number


def numerals_in(text: str) -> list[re.Match[str]]:
    """Returns all the numerals in `text`. The digits of a unit or a name, as in cm^2 or CO2, are not one."""
    text = _UNIT_WITH_EXPONENT.sub(r"\1", plain_typography(text))
    return list(NUMERAL.finditer(_NAME_WITH_DIGITS.sub(r"\1", text)))


def final_number(text: str) -> Number | None:
    """Returns the last number in `text`, or None if there is none or it is a part of an expression."""
    for line in reversed(text.split("\n")):
        if ANY_DIGIT.search(line) and (numerals := numerals_in(line)):
            return number_of(numerals[-1])
    return None
