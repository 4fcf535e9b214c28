"""Reads gold answers, and scores completions against them. Every scorer that takes an `answer` goes through here."""

import contextlib
import datetime
import itertools
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tunix_like.data.readers.literals import literal_of
from tunix_like.data.reasoning import split_reasoning
from tunix_like.data.rows import Row
from tunix_like.errors import UserError, require

Gold = TypeVar("Gold")
Scorer = TypeVar("Scorer", bound=Callable[..., Any])

# Where data sets keep the accepted answers of a gold that is a mapping: verl, SQuAD, TriviaQA and others.
ANSWER_KEYS = ("target", "ground_truth", "answer", "answers", "text", "value", "aliases")
_STARTS_LIKE_A_COLLECTION = re.compile(r"""\s*+[\[{]\s*+["']""")
# NumPy prints numbers without commas. With them, [3, 4] may as well be an interval, and stays a text.
_ARRAY_OF_NUMBERS = re.compile(r"\s*+\[\s*+-?\d[-+\d.e\s]*+\]\s*+")
_NUMPY_SPELLING = re.compile(r"""\barray\(|['"\d]\s++\.\.\.\s++['"\d-]""")


def gold_texts(gold: Any) -> list[str]:
    """Returns the texts that a row accepts as its answer. There are none if the gold is null, NaN or blank.

    A gold is a text or a number, a list of them, or a mapping that holds them under one of `ANSWER_KEYS`. A text
    that spells a list of texts, a NumPy array or such a mapping, as a CSV cell must, is read as one.

    Raises:
        UserError: If the gold is anything else.
    """
    if isinstance(gold, str) and (
        _STARTS_LIKE_A_COLLECTION.match(gold) or _ARRAY_OF_NUMBERS.fullmatch(gold)
    ):
        gold = _collection_in(gold)
    return _accepted_texts(gold)


def _collection_in(text: str) -> Any:
    """Returns the answers that `text` spells in JSON, or as Python and NumPy print them. Else it returns `text`."""
    try:
        value = _parsed(text)
    except ValueError as error:
        require(
            not _NUMPY_SPELLING.search(text),
            f"The answer {text!r:.80} is a list that can't be read. {error}",
        )
        return text
    if isinstance(value, dict):
        return value if value.keys() & ANSWER_KEYS else text
    holds_texts = all(member is None or isinstance(member, str) for member in value)
    return value if holds_texts or _ARRAY_OF_NUMBERS.fullmatch(text) else text


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return literal_of(text)


def _accepted_texts(gold: Any) -> list[str]:
    if isinstance(gold, Mapping):
        keys = [key for key in ANSWER_KEYS if key in gold]
        require(
            keys,
            f"The answer {gold!r:.80} has none of the keys {', '.join(ANSWER_KEYS)}. Give its text instead.",
        )
        texts = {key: _accepted_texts(gold[key]) for key in keys}
        answers = {key: set(texts[key]) for key in keys if key != "aliases"}
        for (key, one), (other_key, other) in itertools.combinations(answers.items(), 2):
            require(
                one <= other or other <= one,
                f"The answer {gold!r:.80} has different answers under {key!r} and {other_key!r}. Keep one of them.",
            )
        return list(dict.fromkeys(text for key in keys for text in texts[key]))
    if isinstance(gold, list | tuple) or (isinstance(gold, np.ndarray) and gold.ndim):
        return [text for member in gold for text in _spellings(member)]
    return _spellings(gold)


def _spellings(value: Any) -> list[str]:
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return []
    if isinstance(value, bool | np.bool_):
        return [str(value), str(value).lower()]
    if not isinstance(value, str | numbers.Number | datetime.date | datetime.time):
        raise UserError(
            f"An answer must be a text, a number or a list of them, but this one holds {value!r:.80}."
        )
    text = split_reasoning(str(value)).answer
    if text is None:
        raise UserError(
            f"The answer {value!r:.80} ends inside its reasoning. Give the final answer."
        )
    return [text.strip()] if text.strip() else []


def usable_gold(read: Callable[[Any], list[Gold]], gold: Any) -> list[Gold]:
    """Returns `read(gold)`, or nothing if it can't be read, so that a bad row is unscored and the run goes on."""
    try:
        return read(gold)
    except UserError:
        return []


def final_answers(completions: Sequence[str], prefill: Sequence[str] | None) -> list[str | None]:
    """Returns each completion without its reasoning and the white space at its ends, or None if that was cut off."""
    openings = [""] * len(completions) if prefill is None else prefill
    answers = [
        split_reasoning(text, opened).answer
        for text, opened in zip(completions, openings, strict=True)
    ]
    return [answer and answer.strip() for answer in answers]


def score_answers(
    score: Callable[[str, list[Gold]], float],
    read: Callable[[Any], list[Gold]],
    completions: Sequence[str],
    answer: Sequence[Any],
    prefill: Sequence[str] | None,
) -> list[float | None]:
    """Returns `score(final answer, read(gold))` for each completion, and None where there is no usable gold.

    A completion whose reasoning was cut off has said nothing, and is scored as an empty text.
    """
    scores: list[float | None] = []
    accepted: list[Gold] = []
    previous_gold = None
    for text, gold in zip(final_answers(completions, prefill), answer, strict=True):
        if gold is not previous_gold:  # the samples of a row come one after another
            accepted = usable_gold(read, gold)
            previous_gold = gold
        scores.append(score(text or "", accepted) if accepted else None)
    return scores


def checks_gold(read: Callable[[Any], object]) -> Callable[[Scorer], Scorer]:
    """A decorator that gives a scorer its `check_row`, which refuses a row whose gold `read` refuses."""

    def check_row(row: Row) -> None:
        read(row.get("answer"))

    def decorate(scorer: Scorer) -> Scorer:
        vars(scorer)["check_row"] = check_row
        return scorer

    return decorate
