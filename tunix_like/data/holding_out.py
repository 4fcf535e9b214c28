"""Holds out a share of the rows for evaluation.

A row's side follows from a digest of its prompt, and not from its place or a seed. So rows with
one prompt stay together, and adding, mending or reordering rows moves no other row.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from tunix_like import digests
from tunix_like.data import grain_datasets
from tunix_like.data.concatenation import Concatenation, concatenate
from tunix_like.data.contents import normalize_case_and_space, texts_in
from tunix_like.data.mixing import Mix
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.errors import UserError, require

# An opening that leads to more prompts than this, or to most of them, is a greeting or a few-shot
# example, and not the start of one conversation.
MOST_PROMPTS_PER_OPENING = 100
DIGEST_RANGE = 2**64


def split(rows: Rows | Iterable[Row], eval_fraction: float) -> tuple[Rows, Rows]:
    """Returns the rows to train on, and the held-out rows. It reads every row once.

    Rows with the same prompt, or whose conversations open with the same message, are on one side.
    System messages, letter case and white space make no difference to that.

    Args:
        rows: Any finite data set. Of a mix, the training rows are a mix with the same weights.
        eval_fraction: Each prompt's chance of being held out. Each side gets at least one prompt.
    """
    require(
        0 < eval_fraction < 1, f"eval_fraction must be between 0 and 1, but is {eval_fraction}."
    )
    require(
        not grain_datasets.may_be_endless(rows),
        "eval_fraction can't hold out part of a stream. Give held-out rows with --eval_data, or "
        "take only the stream's first rows, as in hf:NAME@train[:100000].",
    )
    sources = rows.sources if isinstance(rows, Mix | Concatenation) else [as_rows(rows)]
    is_held_out = _choose(sources, eval_fraction)

    training: list[Rows] = []
    held_out: list[Rows] = []
    ends = np.cumsum([len(source) for source in sources])
    for source, flags in zip(sources, np.split(is_held_out, ends[:-1]), strict=True):
        training.append(_Subset(source, np.flatnonzero(~flags)))
        held_out.append(_Subset(source, np.flatnonzero(flags)))

    if isinstance(rows, Mix):
        for number, source in enumerate(training, 1):
            require(
                len(source),
                f"eval_fraction holds out every row of data set {number} of the mix. "
                "Lower it, or give held-out rows with --eval_data.",
            )
        return Mix(training, rows.weights), _joined(held_out)
    return _joined(training), _joined(held_out)


def _joined(sources: list[Rows]) -> Rows:
    return concatenate([source for source in sources if len(source)])


def _choose(sources: list[Rows], eval_fraction: float) -> Bool[np.ndarray, " rows"]:
    """Returns which rows of all the sources are held out."""
    row_count = sum(map(len, sources))
    prompts = np.zeros(row_count, np.uint64)
    openings = np.zeros(row_count, np.uint64)
    is_readable = np.zeros(row_count, bool)
    places = ((source, index) for source in sources for index in range(len(source)))
    first_error = None
    for position, (source, index) in enumerate(places):
        try:
            prompts[position], openings[position] = _digests_of(row_at(source, index))
            is_readable[position] = True
        except UserError as error:  # It stays a training row, which is reported when it is reached.
            first_error = first_error or error

    groups = _groups(prompts[is_readable], openings[is_readable])
    distinct = np.unique(groups)
    if len(distinct) < 2:
        raise first_error or UserError(
            "eval_fraction needs at least two different prompts, since the rows of one prompt stay "
            "on one side. Give held-out rows with --eval_data."
        )
    count = np.searchsorted(distinct, np.uint64(int(eval_fraction * DIGEST_RANGE)))
    first_trained = distinct[np.clip(count, 1, len(distinct) - 1)]
    is_held_out = np.zeros(row_count, bool)
    is_held_out[is_readable] = groups < first_trained
    return is_held_out


def _groups(
    prompts: UInt64[np.ndarray, " rows"], openings: UInt64[np.ndarray, " rows"]
) -> UInt64[np.ndarray, " rows"]:
    """Returns the digest that decides each row's side: its opening's, unless that is common."""
    distinct_prompts, first_rows = np.unique(prompts, return_index=True)
    distinct_openings, prompt_counts = np.unique(openings[first_rows], return_counts=True)
    limit = min(MOST_PROMPTS_PER_OPENING, len(distinct_prompts) / 2)
    is_common = np.isin(openings, distinct_openings[prompt_counts > limit])
    return np.where(is_common, prompts, openings)


class _Digests(NamedTuple):
    prompt: int
    opening: int  # of the prompt's first text


def _digests_of(row: Row) -> _Digests:
    """Plain text counts as its own prompt. So does the whole of a row that has neither."""
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        prompt = [message["content"] for message in prompt if message["role"] != "system"]
    texts = [normalize_case_and_space(text) for text in texts_in(prompt or row.get("text"))]
    if not texts:
        return _Digests(digests.of_row(row), digests.of_row(row))
    return _Digests(_digest("\n".join(texts)), _digest(texts[0]))


def _digest(text: str) -> int:
    """A change to this would move rows between the sides, and stop runs from resuming."""
    encoded = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())


class _Subset:
    """Some rows of a data set. Each keeps the place that it has there."""

    def __init__(self, rows: Rows, indices: Int[np.ndarray, " kept"]) -> None:
        self._rows = rows
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> LocatedRow:
        return row_at(self._rows, int(self._indices[index]))
