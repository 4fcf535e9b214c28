"""Rewrites the notation that math-verify would misread: units, words, bases, ratios and plain-text functions.

Left to itself, it drops the `t` of `4t` as a unit, and reads `no` as a product that equals `on`.
"""

import re

# The spellings of each unit that can be told from another one. A result may have any other word as its unit, too.
_UNITS = {
    "mm": "mm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
    "m": "m|met(?:er|re)s?",
    "km": "km|kilomet(?:er|re)s?",
    "in": "in|inch(?:es)?",
    "ft": "ft|foot|feet",
    "yd": "yds?|yards?",
    "mi": "mi|miles?",
    "mg": "mg|milligrams?",
    "g": "g|grams?",
    "kg": "kg|kilograms?",
    "oz": "oz|ounces?",
    "lb": "lbs?|pounds?",
    "ml": "m[lL]|millilit(?:er|re)s?",
    "l": "L|lit(?:er|re)s?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "day": "days?",
    "week": "weeks?",
    "month": "months?",
    "year": "yrs?|years?",
    "cent": "cents?",
    "dollar": "dollars?",
    "celsius": "C|Celsius",
    "fahrenheit": "F|Fahrenheit",
}
_ANY_UNIT = "|".join(f"(?P<{name}>{spellings})" for name, spellings in _UNITS.items())
_FINAL_UNIT = re.compile(
    rf"(?:[\d}}$]|\\circ|°)[\s~]*+(?:\\[a-z]++\{{[\s~]*+)?(?:{_ANY_UNIT})(?:\^\{{?\d|[\s.}}$*])*+\Z"
)

_FUNCTIONS = "pi|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|log|ln|exp"
_TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|normal)?|mathrm|mbox)"
_POWER = r"(?:\^(?:\d|\{-?\d\}))?"
_SYMBOL_OF_A_UNIT = r"(?:[ckm]m|kg|m[lL]|ft|yd|lbs?|oz|hrs?|mph)"
_NAME_OF_A_UNIT = r"(?:[^\W\d]|[\s~./()'-]|(?<=[A-Z])\d|\^\{?\d\}?)++"
# A word in \text{} is a unit. Bare letters are variables, unless they are a word or a unit's symbol, set apart.
_UNIT = re.compile(
    rf"""
    (?:
        (?<=[\w}})])(?:(?:[\s~/]|\\quad)*+{_TEXT_COMMAND}\{{(?![ei]\}}){_NAME_OF_A_UNIT}\}}{_POWER})++
      | (?:(?<=[\d}})])|(?<=\\pi))[ ]++(?:sq[ ])?(?:[^\W\d_]{{3,}}+|{_SYMBOL_OF_A_UNIT})(?:[ /][^\W\d_]++)*+{_POWER}
      | (?<=[\d}}]){_SYMBOL_OF_A_UNIT}(?:/[hs])?{_POWER}
      | (?<=[\d}}])[ ]m/s{_POWER}
      | (?:(?<=\\circ\}})|(?<=\\circ))[ ]?[CF]
      | (?<=1)st | (?<=2)nd | (?<=3)rd | (?<=\d)th | (?<=\d)\^\{{(?:\\text\{{)(?:st|nd|rd|th)\}}\}}
    )
    (?=[\s.]*+(?:\Z|[,)]))
    """,
    re.VERBOSE,
)
_ONE_LETTER_UNIT = re.compile(rf"\A([-\d.]++) (?:m{_POWER}|[gshL]|in|mi|mg)\Z")
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and$|not|and (?:a|one)|than|least|most|half|halves|thirds?|dozen|squared|cubed|factorial"
    r"|percent|sqrt|[xyz]{2,}|(?:hundred|thousand|[mb]illion|trillion)(?:th)?s?)\b"
)
_UNIT_SQUARED = re.compile(r"(?<=[a-z]{2}) (?:squared|cubed)\b")
_AMOUNT_IN_TEXT = re.compile(rf"\A{_TEXT_COMMAND}\{{ ?(-?\d++(?:\.\d++)?)( [A-Za-z ]++)\}}\Z")
_PERCENT = re.compile(rf"{_TEXT_COMMAND}\{{ ?per ?cent\}}")
_TEXT_OR_FUNCTION = re.compile(
    rf"{_TEXT_COMMAND}\{{[^{{}}]*+\}}|(?<![\\A-Za-z])(?P<function>{_FUNCTIONS})(?![A-Za-z])"
)
_TEXT_OR_LETTER = re.compile(
    r"\\(?:text[a-z]*+|math[a-z]++|mbox|begin|end)\{[^{}]*+\}|\\[A-Za-z]++|([A-Za-z])(?!_)"
)
_WORD = re.compile(
    r"(?:\A|(?<=,)|(?<=\()(?=\w++,))\s*+(?![xyz]++\b)([A-Za-z]{2,}+)(?=\s*+(?:\Z|,|\)\Z))"
)
_POINTS = re.compile(r"(?<![\\{A-Za-z])[A-Z]{3,}+(?![a-z_])")
_IN_A_BASE = re.compile(
    r"(?<![\w\\.^])\(?(\d[\dA-F]*+)\)?_(\d++|\{\(?\w++\)?\}|\{\\text\{\w++\}\})"
)
_LONG_RATIO = re.compile(r"[^:,=]++(?::[^:,=]++){2,}+")
_ANGLE_IN_DEGREES = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?([\d.]++)\^(?:\\circ|\{\\circ\})(?(2)\))"
)
_SPACE_BETWEEN_NUMBERS = re.compile(r"(?<![\w^])(\d++) ++(?=\d++(?![/\d]))")
_CLOCK_TIME = re.compile(
    r"(?<![\d:.])(?P<hour>[01]?\d|2[0-4]):(?P<rest>[0-5]\d(?::[0-5]\d)?)(?![\d:])(?: *+(?P<half>[ap])\.? ?m\b)?",
    re.IGNORECASE,
)
_MARKUP = re.compile(rf"{_TEXT_COMMAND}|\\[!,; ()\[\]]|[{{}}$*~]")


def final_unit(text: str) -> str | None:
    """Returns the name of the well-known unit that `text` ends with, such as "cm" for `3 \\text{ centimetres}`."""
    match = _FINAL_UNIT.search(text[-80:])
    return match.lastgroup if match else None


def is_clock_time(text: str) -> bool:
    """Whether all of `text` is a time such as `2:30` or `\\text{4:30 p.m.}`."""
    return bool(_CLOCK_TIME.fullmatch(_MARKUP.sub("", text).strip(" .")))


def same_clock_time(gold: str, text: str) -> bool | None:
    """Whether `text` gives the time `gold` and no later number. It is None if either of them gives no time."""
    text = _MARKUP.sub("", text)
    expected = _CLOCK_TIME.search(_MARKUP.sub("", gold))
    times = list(_CLOCK_TIME.finditer(text))
    if not expected or not times:
        return None
    given = times[-1]
    is_listed = len(times) > 1 and re.fullmatch(
        r"[ .,]*+(?:or|and)? *+", text[times[-2].end() : given.start()]
    )
    if is_listed or re.search(r"\d", text[given.end() :]) or given["rest"] != expected["rest"]:
        return False
    if given["half"] and expected["half"]:
        return _hour_of_day(given) == _hour_of_day(expected)
    return int(given["hour"]) == int(expected["hour"]) or _hour_of_day(given) == _hour_of_day(
        expected
    )


def _hour_of_day(time: re.Match[str]) -> int:
    if not time["half"]:
        return int(time["hour"])
    return int(time["hour"]) % 12 + (12 if time["half"].lower() == "p" else 0)


def explicit_latex(latex: str) -> str:
    """Returns one result in LaTeX that math-verify reads as it is meant, without its unit."""
    latex = _PERCENT.sub("%", latex.strip())
    latex = _AMOUNT_IN_TEXT.sub(r"\1\\text{\2}", latex)
    latex = _TEXT_OR_FUNCTION.sub(_with_backslash, latex)
    latex = _ONE_LETTER_UNIT.sub(r"\1", _UNIT.sub(_without_unit, latex))
    latex = latex.replace(r"\langle", "(").replace(r"\rangle", ")")
    latex = _ANGLE_IN_DEGREES.sub(r"\1(\\frac{\3\\pi}{180})", latex)
    latex = _SPACE_BETWEEN_NUMBERS.sub(r"\1, ", latex)  # it would add them
    # What stands in \text{} becomes one symbol, which equals only itself.
    latex = _IN_A_BASE.sub(
        lambda match: rf"\text{{{match[1]}base{_MARKUP.sub('', match[2]).strip('()')}}}", latex
    )
    latex = _WORD.sub(r"\\text{\1}", latex)
    latex = _POINTS.sub(r"\\text{\g<0>}", latex)
    if _LONG_RATIO.fullmatch(latex):  # as divisions, 1:2:3 would equal 1:3:2
        first, *others = latex.split(":")
        latex = (
            r"(\text{ratio}, " + ", ".join(rf"\frac{{{term}}}{{{first}}}" for term in others) + ")"
        )
    return _with_distinct_capitals(latex)


def _with_backslash(match: re.Match[str]) -> str:
    is_seconds = match["function"] == "sec" and match.end() == len(match.string)
    return "\\" + match[0] if match["function"] and not is_seconds else match[0]


def _without_unit(unit: re.Match[str]) -> str:
    follows_a_command = re.search(
        r"\\(?!pi|circ)[A-Za-z]+\Z", unit.string[: unit.start()]
    )  # as in \angle \text{A}
    return (
        unit[0]
        if follows_a_command or _CHANGES_THE_VALUE.search(_UNIT_SQUARED.sub("", unit[0]))
        else ""
    )


def _with_distinct_capitals(latex: str) -> str:
    """math-verify ignores case, which is right for the choice `B`, but would make `R - r` zero."""
    letters = set(_TEXT_OR_LETTER.findall(latex))

    def rename(match: re.Match[str]) -> str:
        letter = match[1]
        return (
            rf"\text{{capital{letter}}}"
            if letter and letter.isupper() and letter.lower() in letters
            else match[0]
        )

    return _TEXT_OR_LETTER.sub(rename, latex)
