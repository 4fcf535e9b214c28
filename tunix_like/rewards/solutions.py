"""Finds the result in a worked solution: what follows `####`, or what stands in `\\boxed{}`."""

import re

from tunix_like.errors import UserError
from tunix_like.rewards import numerals
from tunix_like.rewards.numerals import Number

FINAL_MARK = "####"
_FIRST_HEADING = re.compile(r"^#### \**1\. +\S", re.MULTILINE)
_NUMBERED_HEADING = re.compile(r" \**\d\d?\. +\S")
_FURTHER_NUMBER = re.compile(r" ?(?:[-+*/×÷=,;]|\\times|\\cdot|\\pm|or|and|to) ?-?\$?\d")
_ALTERNATIVE = re.compile(
    r"[^\n.]{0,40}?\bor\b(?:[^\n\d.]{0,20}\d| more\b| less\b)|</answer>\s*+<answer>"
)
_LEAD_IN = re.compile(
    r"\A(?:[ *]*+(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?(?:answer|result)"
    r"(?: is\b|(?=\**+ ?[:=]))[ *:=]*+(?=\S))?"
    r"(?:\s*+<answer>)?",
    re.IGNORECASE,
)
_NEXT_QUESTION = re.compile(r"^[ #*\[]*+(?:Question|Problem|Q)\**+[:\]]", re.MULTILINE)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$]|\\[()])*+(?:,? ?(?:and|or)|,)(?:[\s$]|\\[()])*+")
_ANNOUNCES_RESULT = re.compile(r"(?:[\d)] ?=|>>|(?i:answer)(?: is)?:?|\bA:)[\s*]*+\Z")
_LATEX_TEXT = re.compile(
    r"\\(?:text|textbf|mathrm|mbox)\b|\^\{?\\circ|\\[$()\[\]]|(?<=[^\W\d])[-/](?=[^\W\d])"
)
_MATHEMATICS = re.compile(
    r"[-\\^_+/<>≤≥≠±√π∞|]|\b(?:half|halves|thirds?|dozen|than|least|most|or (?:more|less|fewer)|not|root|squared|pi)\b"
)
_VARIABLE = re.compile(r"[A-Za-z](?![A-Za-z])|!")


def marked_number(text: str) -> Number | None:
    """Returns the number that follows `####`, as GSM8K writes its results.

    It is None if that number only begins the result, as in `#### 3 + 4` or `#### 3 or 4`, or if marks disagree.
    """
    first, *others = _marked_numbers(_without_further_questions(text)) or [None]
    return first if first and all(other and other.equals(first) for other in others) else None


def _marked_numbers(text: str) -> list[Number | None]:
    """Returns an entry for each mark that a numeral follows, which is None if that is not a whole result."""
    has_headings = _FIRST_HEADING.search(text)  # Markdown has the same mark
    numbers = []
    for piece in text.split(FINAL_MARK)[1:]:
        if has_headings and _NUMBERED_HEADING.match(piece):
            continue
        if numeral := numerals.leading_numeral(_LEAD_IN.sub("", piece)):
            goes_on = any(
                pattern.match(numeral.string, numeral.end())
                for pattern in (_FURTHER_NUMBER, _ALTERNATIVE)
            )
            numbers.append(None if goes_on else numerals.number_of(numeral))
    return numbers


def _without_further_questions(text: str) -> str:
    """Returns `text` up to the first question after a result. A base model goes on to make up more of them."""
    start = 0
    for question in _NEXT_QUESTION.finditer(text):
        section = text[start : question.start()]
        if _marked_numbers(section) or boxed_result(section):
            return text[: question.start()]
        start = question.start()
    return text


def boxed_result(text: str) -> str | None:
    """Returns what the last whole `\\boxed{}` holds. Boxes that a comma, "and" or "or" joins are one list."""
    boxes: list[
        tuple[int, int, int]
    ] = []  # where each one starts, where its content starts, and where that ends
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if depth == 0:
            if token[0].startswith(("\\boxed", "\\fbox")):
                opening = token
                depth = 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                boxes.append((opening.start(), opening.end(), token.start()))
        elif token[0].endswith("{") and token[0] != "\\{":
            depth += 1

    contents: list[str] = []
    following_start = None
    for start, content_start, content_end in reversed(boxes):
        if following_start is not None and not _BETWEEN_LISTED_BOXES.fullmatch(
            text, content_end + 1, following_start
        ):
            break
        contents.append(text[content_start:content_end].strip())
        following_start = start
    return ", ".join(dict.fromkeys(reversed(contents))) if contents else None


def stated_result(text: str) -> str | None:
    """Returns the marked or boxed result of a solution, whichever comes later, or None if it has neither."""
    text = _without_further_questions(text)
    _, mark, after_mark = text.rpartition(FINAL_MARK)
    after_mark = _LEAD_IN.sub("", after_mark)
    marked_line, _, further_lines = after_mark.strip().partition("\n")
    is_heading = further_lines and (
        _FIRST_HEADING.search(text) or not numerals.leading_numeral(marked_line)
    )
    if not mark or not marked_line or is_heading:
        return boxed_result(text)
    return boxed_result(after_mark) or marked_line.strip().removesuffix("</answer>")


def gold_number(text: str) -> Number:
    """Returns the one number that a gold gives as its result.

    That is the gold itself, its marked or boxed result, its only number among words ("18 apples"), or the last number
    of a solution that ends as in "9 * 2 = 18" or "The answer is 18".

    Raises:
        UserError: If the gold has no number, or leaves open which one is meant.
    """
    result = stated_result(text) or text
    number = numerals.only_number(result) or _number_among_words(result)
    if number is None:
        raise UserError(
            f"The answer {result!r:.80} is not one clear number. Write it like 1200, -2.5 or 3/4, end a "
            "worked solution with '#### 1200', or score with math or exact_match."
        )
    return number


def _number_among_words(text: str) -> Number | None:
    found = numerals.numerals_in(text)
    if not found or numerals.may_be_a_list(found[-1]):
        return None
    before = found[-1].string[: found[-1].start()]
    after = found[-1].string[found[-1].end() :]
    if _VARIABLE.match(after) or _is_mathematics(after):
        return None
    announced = _ANNOUNCES_RESULT.search(before[-numerals.CONTEXT_LENGTH :])
    alone = (
        len(found) == 1 and not _is_mathematics(before) and not re.match("[A-Za-z]", before[-1:])
    )
    return numerals.number_of(found[-1]) if announced or alone else None


def _is_mathematics(text: str) -> bool:
    return bool(_MATHEMATICS.search(_LATEX_TEXT.sub("", text)))
