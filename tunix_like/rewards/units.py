"""Finds and removes the unit of a result, such as the "cm" of `3 cm`.

math-verify's own removal of units is not used, because it also drops the `t` of `4t`.
"""

import re

from tunix_like.rewards.typography import TEXT_COMMAND

# How many characters at the end of a text are searched for its unit.
SEARCHED_LENGTH = 80

# The spellings of each unit that can be told from another one. A result may have any other word as
# its unit, too.
_KNOWN_UNITS = {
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
_KNOWN_UNIT = "|".join(f"(?P<{name}>{spellings})" for name, spellings in _KNOWN_UNITS.items())
# The group that matches is named after the unit.
_FINAL_UNIT = re.compile(
    r"(?:[\d}$]|\\circ|°)[\s~]*+"  # the end of the amount
    rf"(?:\\[a-z]++\{{[\s~]*+)?(?:{_KNOWN_UNIT})"  # the unit, perhaps inside \text{}
    r"(?:\^\{?\d|[\s.}$*])*+\Z"  # a power, and closing markup
)

_POWER = r"(?:\^(?:\d|\{-?\d\}))?"
_UNIT_SYMBOL = r"(?:[ckm]m|kg|m[lL]|ft|yd|lbs?|oz|hrs?|mph)"
_UNIT_NAME = r"(?:[^\W\d]|[\s~./()'-]|(?<=[A-Z])\d|\^\{?\d\}?)++"
# Any unit at the end of a result, or of an item of a list. Other bare letters are variables.
_UNIT = re.compile(
    rf"""
    (?:
        # Words in a text command, other than the constants e and i.
        (?<=[\w}})])
        (?:(?:[\s~/]|\\quad)*+{TEXT_COMMAND}\{{(?![ei]\}}){_UNIT_NAME}\}}{_POWER})++
        # After a space, a word of three letters or more, or a unit's symbol: 3 apples, 4 sq ft.
      | (?:(?<=[\d}})])|(?<=\\pi))[ ]++(?:sq[ ])?
        (?:[^\W\d_]{{3,}}+|{_UNIT_SYMBOL})(?:[ /][^\W\d_]++)*+{_POWER}
        # Without a space, only a unit's symbol: 5km/h.
      | (?<=[\d}}]){_UNIT_SYMBOL}(?:/[hs])?{_POWER}
      | (?<=[\d}}])[ ]m/s{_POWER}
        # The scale of a temperature.
      | (?:(?<=\\circ\}})|(?<=\\circ))[ ]?[CF]
        # The ending of an ordinal: 1st.
      | (?<=1)st | (?<=2)nd | (?<=3)rd | (?<=\d)th | (?<=\d)\^\{{(?:\\text\{{)(?:st|nd|rd|th)\}}\}}
    )
    (?=[\s.]*+(?:\Z|[,)]))
    """,
    re.VERBOSE,
)
# These could be variables, so they are units only after a number that is the whole result: 5 m.
_AMOUNT_WITH_SHORT_UNIT = re.compile(rf"\A([-\d.]++) (?:m{_POWER}|[gshL]|in|mi|mg)\Z")
# Words that stand where a unit would, but are a part of the answer: 3 dozen, 5 or more.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and$|not|and (?:a|one)|than|least|most|half|halves|thirds?|dozen|squared|cubed"
    r"|factorial|percent|sqrt|[xyz]{2,}|(?:hundred|thousand|[mb]illion|trillion)(?:th)?s?)\b"
)
# In "5 meters squared" it is the unit that is squared, and not the value.
_SQUARED_AFTER_A_UNIT = re.compile(r"(?<=[a-z]{2}) (?:squared|cubed)\b")
_FINAL_COMMAND = re.compile(r"\\(?!pi|circ)[A-Za-z]+\Z")


def final_unit(text: str) -> str | None:
    """Returns the well-known unit that `text` ends with, such as "cm" for "3 centimetres"."""
    match = _FINAL_UNIT.search(text[-SEARCHED_LENGTH:])
    return match.lastgroup if match else None


def without_units(latex: str) -> str:
    """Returns a result without its unit, or a list of results without theirs."""
    latex = _UNIT.sub(_drop_if_unit, latex)
    return _AMOUNT_WITH_SHORT_UNIT.sub(r"\1", latex)


def _drop_if_unit(match: re.Match[str]) -> str:
    """Returns an empty text for a unit, and the matched text if it only looks like one."""
    candidate = match[0]
    text_before = match.string[: match.start()]
    if _FINAL_COMMAND.search(text_before):
        return candidate  # it is the command's argument, as in \angle \text{A}
    if _CHANGES_THE_VALUE.search(_SQUARED_AFTER_A_UNIT.sub("", candidate)):
        return candidate
    return ""
