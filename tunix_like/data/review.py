"""Looks over the data once before training, for columns that would go unused and held-out rows that are not held out.

The work is bounded, so a large data set is judged by a random sample. The sample is seeded: every host, and every
rerun, comes to the same verdict.
"""

import math
import random
import time
from collections.abc import Collection, Iterator

from tunix_like.data.concatenation import Concatenation
from tunix_like.data.contents import texts_in, trained_columns
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Row, Rows, listing
from tunix_like.data.unused_columns import ANY_COLUMN, check_columns, is_bookkeeping
from tunix_like.errors import UserError

MOST_ROWS_FOR_COLUMNS = 2_000
MOST_ROWS_FOR_OVERLAP = 60_000
MOST_SECONDS_FOR_OVERLAP = (
    4.0  # for each side. The overlap stops no job, so hosts need not agree on it.
)
CHARACTERS_PER_ROW = 1_500  # A sample of longer rows has fewer of them.
CHARACTERS_PER_TEXT = 16  # What one more text costs, however short it is.


def review(
    rows: Rows, eval_rows: Rows | None, method: str, used: Collection[str] = ()
) -> list[str]:
    """Returns lines to tell the user, and raises `UserError` where an unused column makes the job ambiguous.

    Args:
        rows: The training rows.
        eval_rows: The held-out rows, if there are any.
        method: "sft", "dpo", "kto", "reward" or "rl".
        used: The columns that reward functions or environments ask for, with "*" if they take any.
    """
    lines = []
    for source in _sources(rows) + ([] if eval_rows is None else _sources(eval_rows)):
        lines += _column_lines(source, method, used)
    if eval_rows is not None:
        lines += _overlap_lines(rows, eval_rows, method, used)
    return list(dict.fromkeys(lines))


def _sources(rows: Rows) -> list[Rows]:
    """Each file has a layout of its own, and so is judged on its own."""
    return rows.sources if isinstance(rows, Concatenation) else [rows]


class _Sample:
    """Up to `most` rows with their indices, in random order. `count` is how many have been looked at."""

    def __init__(self, rows: Rows, most: int, seconds: float = math.inf) -> None:
        self._rows = rows
        self._most = most
        self._seconds = seconds
        self.count = 0

    def __iter__(self) -> Iterator[tuple[int, LocatedRow]]:
        characters_left = self._most * CHARACTERS_PER_ROW
        deadline = time.monotonic() + self._seconds
        for index in random.Random(0).sample(
            range(len(self._rows)), min(self._most, len(self._rows))
        ):
            if characters_left <= 0 or time.monotonic() > deadline:
                return
            self.count += 1
            try:
                row = row_at(self._rows, index)
            except UserError:
                characters_left -= CHARACTERS_PER_ROW
                continue  # Training reports a malformed row if it gets there.
            texts = texts_in(row)
            characters_left -= sum(map(len, texts)) + CHARACTERS_PER_TEXT * (len(texts) + len(row))
            yield index, row


def _column_lines(rows: Rows, method: str, used: Collection[str]) -> list[str]:
    sample = _Sample(rows, MOST_ROWS_FOR_COLUMNS)
    in_order = [row for _, row in sorted(sample, key=lambda indexed: indexed[0])]
    unused = check_columns(in_order, method, used)
    if not unused:
        return []
    part = (
        ""
        if sample.count == len(rows)
        else f" (in a sample of {sample.count:,} of the {len(rows):,} rows)"
    )
    if ANY_COLUMN in used:
        return [
            f"Columns that are not part of the prompt, and reach only your own code{part}: {listing(unused)}."
        ]
    return [f"Columns that are not used{part}: {listing(unused)}."]


def _overlap_lines(rows: Rows, eval_rows: Rows, method: str, used: Collection[str]) -> list[str]:
    training = _Sample(rows, MOST_ROWS_FOR_OVERLAP, MOST_SECONDS_FOR_OVERLAP)
    training_rows = set()
    training_prompts = set()
    for _, row in training:
        training_rows.add(_hash_of(row, _identifying_columns(row, method, used)))
        training_prompts.add(_hash_of_question(row))
    training_rows.discard(None)
    training_prompts.discard(None)

    held_out = _Sample(eval_rows, MOST_ROWS_FOR_OVERLAP, MOST_SECONDS_FOR_OVERLAP)
    same_rows = 0
    same_prompts = 0
    for _, row in held_out:
        if _hash_of(row, _identifying_columns(row, method, used)) in training_rows:
            same_rows += 1
        elif _hash_of_question(row) in training_prompts:
            same_prompts += 1

    findings = []
    if same_rows:
        findings.append(
            f"{same_rows:,} of the {held_out.count:,} held-out rows are also training rows"
        )
    if same_prompts:
        which = "more" if same_rows else f"of the {held_out.count:,} held-out rows"
        findings.append(f"{same_prompts:,} {which} have the prompt of a training row")
    line = (
        f"{', and '.join(findings)}, so the evaluation may look better than it would on new data."
    )
    if training.count == len(rows) and held_out.count == len(eval_rows):
        return [line] if findings else []
    compared = (
        f"a sample of {training.count:,} of the {len(rows):,} training rows"
        f" with {held_out.count:,} of the {len(eval_rows):,} held-out rows"
    )
    if findings:
        return [f"{line} There may be more: this compared {compared}."]
    return [f"No overlap was found by comparing {compared}."]


def _identifying_columns(row: Row, method: str, used: Collection[str]) -> list[str]:
    """Two rows are the same if the job reads the same in them, whatever their ids are."""
    trained = trained_columns(row, method)
    if ANY_COLUMN in used:
        return trained + sorted((name for name in row if not is_bookkeeping(name)), key=str)
    return trained + sorted(name for name in used if name in row)


def _hash_of_question(row: Row) -> int | None:
    """A question has been seen, even if that was under another system message."""
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        prompt = [message for message in prompt if message["role"] != "system"]
    return _hash_of({"prompt": prompt}, ["prompt"])


def _hash_of(row: Row, names: list[str]) -> int | None:
    """It goes by the text alone, so that a row is found again in another layout."""
    texts = texts_in([row.get(name) for name in names])
    return hash(tuple(texts)) if texts else None
