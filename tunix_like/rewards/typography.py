"""Evens out typography that does not change a value, such as `12{,}000`, `10²` and `¾`."""

import re
import unicodedata
from collections.abc import Callable

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"
VULGAR_FRACTIONS = "¼-¾⅐-⅞"  # two ranges, for use in a character class

# LaTeX's commands for upright text, as a part of other patterns.
TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|normal)?|mathrm|mbox)"
_MARKUP = re.compile(rf"{TEXT_COMMAND}|\\[!,; ()\[\]]|[{{}}$*~]")


def _plain_exponent(superscripts: re.Match[str]) -> str:
    exponent = unicodedata.normalize("NFKC", superscripts[0]).replace("−", "-")
    return "^{" + exponent + "}"


def _plain_fraction(vulgar_fraction: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", vulgar_fraction[0])


# Each pattern with its plain spelling. They are applied in this order.
_RESPELLINGS: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(r"\{,\}|,\\!"), ","),  # LaTeX's thousands separators
    (re.compile(r"(?<!\\)\\[,;: ]|[\u00a0\u2009\u202f]"), " "),  # thin and no-break spaces
    (re.compile(r"\\!|\\displaystyle"), ""),
    (re.compile(r"[\u2212\u2013\uff0d]|\{-\}"), "-"),  # minus signs and the en dash
    (re.compile(r"\\%|\uff05"), "%"),
    (re.compile(r"\uff0e(?=\d)"), "."),  # the full-width point
    (re.compile(r"\\[dtc]frac"), r"\\frac"),
    (re.compile(f"[{SUPERSCRIPTS}]+"), _plain_exponent),
    (re.compile(rf"(?<=\d)(?=[{VULGAR_FRACTIONS}])"), " "),  # 1½ must not become 11/2
    (re.compile(f"[{VULGAR_FRACTIONS}]"), _plain_fraction),
    (re.compile(r"\u2044"), "/"),  # the fraction slash, which the line above also writes
    (re.compile("°"), r"^{\\circ}"),
]


def plain_typography(text: str) -> str:
    """Returns `text` with one spelling of each sign, separator and exponent."""
    for pattern, plain in _RESPELLINGS:
        text = pattern.sub(plain, text)
    return text


def without_markup(text: str) -> str:
    """Returns `text` without LaTeX's delimiters, braces, spacing and text commands, or `*`."""
    return _MARKUP.sub("", text)
