"""Reads gold answers, and scores completions against them.

A gold is the cell of a row's `answer` column. Every scorer that takes one reads it through here.
"""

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
Scorer = TypeVar("Scorer", bound=Callable[..., object])

# Where verl, SQuAD, TriviaQA and others keep the accepted answers of a gold that is a mapping.
ANSWER_KEYS = ("target", "ground_truth", "answer", "answers", "text", "value", "aliases")
_STARTS_LIKE_A_COLLECTION = re.compile(r"""\s*+[\[{]\s*+["']""")
# NumPy prints numbers without commas. With commas, [3, 4] may be an interval, and stays a text.
_ARRAY_OF_NUMBERS = re.compile(r"\s*+\[\s*+-?\d[-+\d.e\s]*+\]\s*+")
# Only NumPy prints `array(`, or `...` in place of the middle of a long array.
_NUMPY_SPELLING = re.compile(r"""\barray\(|['"\d]\s++\.\.\.\s++['"\d-]""")


class _Verbatim(str):
    """A gold that stands for its own text, although that spells a list or a mapping."""


def verbatim(text: str) -> str:
    """Returns `text` as a gold that accepts only itself, even if it is JSON."""
    return _Verbatim(text) if _looks_like_a_collection(text) else text


def gold_texts(gold: object) -> list[str]:
    """Returns the texts that a row accepts as its answer: none if the gold is null, NaN or blank.

    A gold is a text or a number, a list of them, or a mapping that holds them under one of
    `ANSWER_KEYS`. A text that spells a list of texts, a NumPy array or such a mapping, as a CSV
    cell must, is read as one.

    Raises:
        UserError: If the gold is anything else.
    """
    if isinstance(gold, _Verbatim):
        return _spellings(gold)
    if isinstance(gold, str) and _looks_like_a_collection(gold):
        gold = _parse_collection(gold)
    return _accepted_texts(gold)


def _looks_like_a_collection(text: str) -> bool:
    return bool(_STARTS_LIKE_A_COLLECTION.match(text) or _ARRAY_OF_NUMBERS.fullmatch(text))


def _parse_collection(text: str) -> object:
    """Returns the list or mapping of answers that `text` spells, or `text` if it spells none."""
    try:
        collection = _parse_json_or_literal(text)
    except ValueError as error:
        require(
            not _NUMPY_SPELLING.search(text),
            f"The answer {text!r:.80} is a list that can't be read. {error}",
        )
        return text
    if isinstance(collection, dict):
        return collection if collection.keys() & ANSWER_KEYS else text
    holds_texts = all(member is None or isinstance(member, str) for member in collection)
    return collection if holds_texts or _ARRAY_OF_NUMBERS.fullmatch(text) else text


def _parse_json_or_literal(text: str) -> Any:
    """Parses JSON, or else a value as Python and NumPy print it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return literal_of(text)


def _accepted_texts(gold: object) -> list[str]:
    if isinstance(gold, Mapping):
        return _texts_in_mapping(gold)
    if isinstance(gold, list | tuple) or (isinstance(gold, np.ndarray) and gold.ndim > 0):
        return [text for member in gold for text in _spellings(member)]
    return _spellings(gold)


def _texts_in_mapping(gold: Mapping[str, object]) -> list[str]:
    """Returns the distinct texts under `ANSWER_KEYS`. Keys other than "aliases" must agree."""
    texts_by_key = {key: _accepted_texts(gold[key]) for key in ANSWER_KEYS if key in gold}
    require(
        texts_by_key,
        f"The answer {gold!r:.80} has none of the keys {', '.join(ANSWER_KEYS)}. "
        "Give its text instead.",
    )
    answer_keys = [key for key in texts_by_key if key != "aliases"]
    for key, other_key in itertools.combinations(answer_keys, 2):
        texts = set(texts_by_key[key])
        other_texts = set(texts_by_key[other_key])
        require(
            texts <= other_texts or other_texts <= texts,
            f"The answer {gold!r:.80} has different answers under {key!r} and {other_key!r}. "
            "Keep one of them.",
        )
    all_texts = itertools.chain.from_iterable(texts_by_key.values())
    return list(dict.fromkeys(all_texts))


def _spellings(value: object) -> list[str]:
    """Returns the texts that stand for one value: none for a blank, and two for a boolean."""
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return []
    if isinstance(value, bool | np.bool_):
        return [str(value), str(value).lower()]
    if not isinstance(value, str | numbers.Number | datetime.date | datetime.time):
        raise UserError(
            "An answer must be a text, a number or a list of them, "
            f"but this one holds {value!r:.80}."
        )
    text = split_reasoning(str(value)).answer
    if text is None:
        raise UserError(
            f"The answer {value!r:.80} ends inside its reasoning. Give the final answer."
        )
    text = text.strip()
    return [text] if text else []


def usable_gold(read: Callable[[object], list[Gold]], gold: object) -> list[Gold]:
    """Returns `read(gold)`, or an empty list if it fails, so that a bad row does not stop a run."""
    try:
        return read(gold)
    except UserError:
        return []


def prefills_or_blanks(prefill: Sequence[str] | None, count: int) -> Sequence[str]:
    """Returns the `prefill` column, or `count` empty texts if a scorer was called without it."""
    return [""] * count if prefill is None else prefill


def final_answers(completions: Sequence[str], prefill: Sequence[str] | None) -> list[str]:
    """Returns each completion without its reasoning and the white space at its ends.

    A completion that ends inside its reasoning has given no answer, and gets an empty text.
    """
    openings = prefills_or_blanks(prefill, len(completions))
    answers = []
    for completion, opening in zip(completions, openings, strict=True):
        answer = split_reasoning(completion, opening).answer or ""
        answers.append(answer.strip())
    return answers


def score_answers(
    score: Callable[[str, list[Gold]], float],
    read: Callable[[object], list[Gold]],
    completions: Sequence[str],
    answer: Sequence[object],
    prefill: Sequence[str] | None,
) -> list[float | None]:
    """Returns `score(final answer, read(gold))` for each completion, or None without a usable gold.

    Args:
        score: Scores one final answer against the answers that its row accepts.
        read: Returns the answers that a gold accepts, or raises `UserError`.
        completions: The texts to score, with their reasoning.
        answer: The gold of each completion.
        prefill: For each completion, the opening of a thought that its prompt ends in.
    """
    scores: list[float | None] = []
    accepted: list[Gold] = []
    previous_gold = None
    for text, gold in zip(final_answers(completions, prefill), answer, strict=True):
        # The samples of a row come one after another, so each row's gold is read only once.
        if gold is not previous_gold:
            accepted = usable_gold(read, gold)
            previous_gold = gold
        scores.append(score(text, accepted) if accepted else None)
    return scores


def checks_gold(read: Callable[[object], object]) -> Callable[[Scorer], Scorer]:
    """Returns a decorator that gives a scorer a `check_row`, which tries `read` on a row's gold."""

    def check_row(row: Row) -> None:
        read(row.get("answer"))

    def decorate(scorer: Scorer) -> Scorer:
        vars(scorer)["check_row"] = check_row
        return scorer

    return decorate
