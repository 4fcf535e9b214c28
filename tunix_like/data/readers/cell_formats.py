"""Writes the value of a workbook's cell as the text that the spreadsheet shows.

Dates and times are the exception. What a spreadsheet shows for them depends on the reader's
country, so they are written as in ISO 8601.
"""

import datetime
import decimal
import re

# A spreadsheet keeps this many digits, so 0.1 + 0.2 shows as 0.3.
SIGNIFICANT_DIGITS = 15
# The pieces of a number format: quoted or escaped text, a currency, a colour or a condition,
# padding, or one character.
FORMAT_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].|.')
CURRENCY = re.compile(r"\[\$([^-\]]*)")
DIGIT_PLACES = ("0", "#", "?")
# A format with a fraction, an exponent, a condition or a scale is not applied.
NOT_APPLIED = re.compile(r"general|@|[0#?]/|e[+-]|\[[<>=]|[0#],+(?![0#?,])", re.IGNORECASE)


def cell_text(value: object, number_format: str | None) -> str:
    """Returns the text of a cell. For example, 7 in the format "000" gives "007"."""
    match value:
        case None:
            return ""
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float():
            return _number_text(value, number_format or "General")
        case datetime.datetime():
            return _date_text(value, number_format or "")
        case datetime.time():
            return _time_text(value, number_format or "")
        case datetime.timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _date_text(moment: datetime.datetime, number_format: str) -> str:
    day = moment.date().isoformat()
    if "h" not in _codes(number_format):
        return day
    return f"{day} {_time_text(moment.time(), number_format)}"


def _time_text(time: datetime.time, number_format: str) -> str:
    return time.isoformat("seconds" if "s" in _codes(number_format) else "minutes")


def _codes(number_format: str) -> set[str]:
    """Returns the characters of a format that are not quoted."""
    return {token.lower() for token in FORMAT_TOKEN.findall(number_format) if len(token) == 1}


def _number_text(value: float, number_format: str) -> str:
    number = decimal.Decimal(value if isinstance(value, int) else f"{value:.{SIGNIFICANT_DIGITS}g}")
    if NOT_APPLIED.search(re.sub(r'"[^"]*"|\\.', "", number_format.split(";")[0])):
        return f"{number:f}"

    # A format has sections for positive numbers, negative ones and zero.
    sections: list[list[str]] = [[]]
    for token in FORMAT_TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if number < 0 and len(sections) > 1:
        return _formatted(-number, sections[1])
    if number == 0 and len(sections) > 2:
        return _formatted(number, sections[2])
    return ("-" if number < 0 else "") + _formatted(abs(number), sections[0])


def _formatted(number: decimal.Decimal, tokens: list[str]) -> str:
    """Puts the digits of a number that is not negative into the places of a format's section."""
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    decimals = sum(token in DIGIT_PLACES for token in after)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        rounded = f"{number * 100 ** tokens.count('%'):.{decimals}f}"
    whole, _, fraction = rounded.partition(".")

    text = _whole_part(whole.lstrip("0"), before)
    if point < len(tokens):
        text += "." + _fill(after, list(fraction.rstrip("0")))
    return text.strip()


def _whole_part(digits: str, tokens: list[str]) -> str:
    """Fills the places from the right. The first place takes all the digits that are left."""
    places = [index for index, token in enumerate(tokens) if token in DIGIT_PLACES]
    if not places:
        return _fill(tokens, [])
    if "," in tokens[places[0] : places[-1]]:
        grouped = f"{int(digits):,}" if digits else "0" * (tokens[places[-1]] == "0")
        return _fill(tokens[: places[0]], []) + grouped + _fill(tokens[places[-1] + 1 :], [])

    surplus = max(len(digits) - len(places), 0)
    pieces = [digits[: surplus + 1], *digits[surplus + 1 :]]
    return _fill(tokens, [""] * (len(places) - len(pieces)) + pieces)


def _fill(tokens: list[str], digits: list[str]) -> str:
    """Gives each place the next of `digits`. A place "0" that gets none shows a zero."""
    remaining = iter(digits)
    text = ""
    for token in tokens:
        if token in DIGIT_PLACES:
            text += next(remaining, "") or ("0" if token == "0" else "")
        elif token.startswith('"'):
            text += token[1:-1]
        elif currency := CURRENCY.match(token):
            text += currency[1]
        elif token.startswith("\\") or len(token) == 1:
            text += token[-1]
    return text
