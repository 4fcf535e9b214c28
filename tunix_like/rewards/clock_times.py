"""Compares answers that are times of day, which math-verify would read as ratios."""

import re

from tunix_like.rewards.typography import without_markup

_CLOCK_TIME = re.compile(
    r"(?<![\d:.])(?P<hour>[01]?\d|2[0-4]):"
    r"(?P<minutes>[0-5]\d(?::[0-5]\d)?)(?![\d:])"  # with the seconds, if there are any
    r"(?: *+(?P<meridiem>[ap])\.? ?m\b)?",
    re.IGNORECASE,
)
_BETWEEN_LISTED_TIMES = re.compile(r"[ .,]*+(?:or|and)? *+")


def is_clock_time(text: str) -> bool:
    r"""Returns whether all of `text` is a time such as `2:30` or `\text{4:30 p.m.}`."""
    return bool(_CLOCK_TIME.fullmatch(without_markup(text).strip(" .")))


def same_clock_time(gold: str, text: str) -> bool | None:
    """Returns whether `text` ends with the time `gold`, or None if either of them gives no time.

    A time does not count if another number follows it, or if it ends a list like "2:30 or 3:30".
    """
    text = without_markup(text)
    expected = _CLOCK_TIME.search(without_markup(gold))
    times = list(_CLOCK_TIME.finditer(text))
    if not expected or not times:
        return None

    given = times[-1]
    if len(times) > 1 and _BETWEEN_LISTED_TIMES.fullmatch(text, times[-2].end(), given.start()):
        return False
    if re.search(r"\d", text[given.end() :]):
        return False
    return given["minutes"] == expected["minutes"] and _same_hour(given, expected)


def _same_hour(given: re.Match[str], expected: re.Match[str]) -> bool:
    """Returns whether the hours agree. "4:30 pm" agrees with both "16:30" and "4:30"."""
    if _hour_of_day(given) == _hour_of_day(expected):
        return True
    if given["meridiem"] and expected["meridiem"]:
        return False
    return int(given["hour"]) == int(expected["hour"])


def _hour_of_day(time: re.Match[str]) -> int:
    """Returns the hour on a 24-hour clock."""
    hour = int(time["hour"])
    if not time["meridiem"]:
        return hour
    is_afternoon = time["meridiem"].lower() == "p"
    return hour % 12 + (12 if is_afternoon else 0)
