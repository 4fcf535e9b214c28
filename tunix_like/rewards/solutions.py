r"""Finds the result in a worked solution: what follows `####`, or what stands in `\boxed{}`."""

import re
from typing import NamedTuple

from tunix_like.errors import UserError
from tunix_like.rewards import numerals
from tunix_like.rewards.numerals import Number

FINAL_MARK = "####"

# Markdown uses the same mark for headings, as in "#### 1. Count the apples".
_FIRST_HEADING = re.compile(r"^#### \**1\. +\S", re.MULTILINE)
_NUMBERED_HEADING = re.compile(r" \**\d\d?\. +\S")
# Words between the mark and its result, as in "#### So the answer is 5", and an <answer> tag.
_LEAD_IN = re.compile(
    r"\A(?:[ *]*+(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?(?:answer|result)"
    r"(?: is\b|(?=\**+ ?[:=]))[ *:=]*+(?=\S))?"
    r"(?:\s*+<answer>)?",
    re.IGNORECASE,
)
# After a marked number, these show that it is not the whole result: "3 + 4", "3 cats or maybe 4".
_FURTHER_NUMBER = re.compile(r" ?(?:[-+*/×÷=,;]|\\times|\\cdot|\\pm|or|and|to) ?-?\$?\d")
_ALTERNATIVE = re.compile(
    r"[^\n.]{0,40}?\bor\b(?:[^\n\d.]{0,20}\d| more\b| less\b)|</answer>\s*+<answer>"
)
_NEXT_QUESTION = re.compile(r"^[ #*\[]*+(?:Question|Problem|Q)\**+[:\]]", re.MULTILINE)

# An escaped character matches too, so that \{ and \} are not counted as braces.
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$]|\\[()])*+(?:,? ?(?:and|or)|,)(?:[\s$]|\\[()])*+")

# The text just before the result in "9 * 2 = 18", "<<9*2=18>>18" and "The answer is 18".
_ANNOUNCES_RESULT = re.compile(r"(?:[\d)] ?=|>>|(?i:answer)(?: is)?:?|\bA:)[\s*]*+\Z")
# Signs and words that make a number mean something other than its value: "less than 5".
_MATHEMATICS = re.compile(
    r"[-\\^_+/<>≤≥≠±√π∞|]"
    r"|\b(?:half|halves|thirds?|dozen|than|least|most|or (?:more|less|fewer)|not|root|squared|pi)\b"
)
# Harmless uses of those signs: text commands, degrees, delimiters, "well-known" and "km/h".
_NOT_MATHEMATICS = re.compile(
    r"\\(?:text|textbf|mathrm|mbox)\b|\^\{?\\circ|\\[$()\[\]]|(?<=[^\W\d])[-/](?=[^\W\d])"
)
_VARIABLE_OR_FACTORIAL = re.compile(r"[A-Za-z](?![A-Za-z])|!")


def marked_number(text: str) -> Number | None:
    """Returns the number that follows `####`, as GSM8K writes its results.

    The result is None if that number only begins the result, as in `#### 3 + 4` or `#### 3 or 4`,
    or if several marks disagree.
    """
    numbers = _marked_numbers(_without_further_questions(text))
    if not numbers:
        return None
    first, *others = numbers
    if first is None:
        return None
    all_agree = all(other is not None and other.equals(first) for other in others)
    return first if all_agree else None


def _marked_numbers(text: str) -> list[Number | None]:
    """Returns an entry for each mark before a numeral: its number, or None if more follows it."""
    has_headings = _FIRST_HEADING.search(text)
    numbers: list[Number | None] = []
    for after_mark in text.split(FINAL_MARK)[1:]:
        if has_headings and _NUMBERED_HEADING.match(after_mark):
            continue
        numeral = numerals.leading_numeral(_LEAD_IN.sub("", after_mark))
        if numeral is not None:
            numbers.append(None if _result_goes_on(numeral) else numerals.number_of(numeral))
    return numbers


def _result_goes_on(numeral: re.Match[str]) -> bool:
    text = numeral.string
    end = numeral.end()
    return bool(_FURTHER_NUMBER.match(text, end) or _ALTERNATIVE.match(text, end))


def _without_further_questions(text: str) -> str:
    """Returns `text` up to the first question after a result, which a base model may make up."""
    section_start = 0
    for question in _NEXT_QUESTION.finditer(text):
        section = text[section_start : question.start()]
        if _marked_numbers(section) or boxed_result(section):
            return text[: question.start()]
        section_start = question.start()
    return text


class _Box(NamedTuple):
    r"""A `\boxed{}` that takes up `text[start:end]`, and what it holds."""

    start: int
    end: int
    content: str


def _find_boxes(text: str) -> list[_Box]:
    """Returns the outermost boxes of `text` in order, without one that is never closed."""
    boxes = []
    depth = 0  # of braces, counted from the box's own
    for token in _BOX_OR_BRACE.finditer(text):
        if depth == 0:
            if token[0].startswith(("\\boxed", "\\fbox")):
                opening = token
                depth = 1
        elif token[0] == "}":
            depth -= 1
            if depth == 0:
                content = text[opening.end() : token.start()].strip()
                boxes.append(_Box(opening.start(), token.end(), content))
        elif token[0].endswith("{") and token[0] != "\\{":
            depth += 1
    return boxes


def boxed_result(text: str) -> str | None:
    r"""Returns what the last whole `\boxed{}` holds, or None if there is none.

    Boxes that a comma, "and" or "or" joins are one result, which lists their distinct contents.
    """
    boxes = _find_boxes(text)
    if not boxes:
        return None
    first = len(boxes) - 1
    while first > 0:
        if not _BETWEEN_LISTED_BOXES.fullmatch(text, boxes[first - 1].end, boxes[first].start):
            break
        first -= 1
    contents = [box.content for box in boxes[first:]]
    return ", ".join(dict.fromkeys(contents))


def stated_result(text: str) -> str | None:
    """Returns a solution's marked or boxed result, whichever is later, or None without either."""
    text = _without_further_questions(text)
    _, mark, after_mark = text.rpartition(FINAL_MARK)
    after_mark = _LEAD_IN.sub("", after_mark)
    marked_line, _, further_lines = after_mark.strip().partition("\n")
    if not mark or not marked_line:
        return boxed_result(text)
    if further_lines and (_FIRST_HEADING.search(text) or not numerals.leading_numeral(marked_line)):
        return boxed_result(text)  # the mark begins a Markdown heading
    return boxed_result(after_mark) or marked_line.strip().removesuffix("</answer>")


def gold_number(text: str) -> Number:
    """Returns the one number that a gold gives as its result.

    That is the gold itself, its marked or boxed result, its only number among words ("18 apples"),
    or the last number of a solution that ends as in "9 * 2 = 18" or "The answer is 18".

    Raises:
        UserError: If the gold has no number, or leaves open which one is meant.
    """
    result = stated_result(text) or text
    number = numerals.only_number(result) or _number_among_words(result)
    if number is None:
        raise UserError(
            f"The answer {result!r:.80} is not one clear number. Write it like 1200, -2.5 or 3/4, "
            "end a worked solution with '#### 1200', or score with math or exact_match."
        )
    return number


def _number_among_words(text: str) -> Number | None:
    """Returns the last number of `text` if it is announced as the result, or is the only one."""
    all_numerals = numerals.numerals_in(text)
    if not all_numerals:
        return None
    last = all_numerals[-1]
    before = last.string[: last.start()]
    after = last.string[last.end() :]
    if numerals.may_be_a_list(last):
        return None
    if _VARIABLE_OR_FACTORIAL.match(after) or _is_mathematics(after):
        return None

    is_announced = _ANNOUNCES_RESULT.search(before[-numerals.CONTEXT_LENGTH :])
    follows_a_letter = re.match("[A-Za-z]", before[-1:])
    is_alone = len(all_numerals) == 1 and not _is_mathematics(before) and not follows_a_letter
    return numerals.number_of(last) if is_announced or is_alone else None


def _is_mathematics(text: str) -> bool:
    return bool(_MATHEMATICS.search(_NOT_MATHEMATICS.sub("", text)))
