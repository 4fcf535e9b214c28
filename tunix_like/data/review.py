"""Checks the data before training, for unused columns and for held-out rows that are trained on.

The work is bounded, so a large data set is judged by a random sample. The sample is seeded, so
that every host and every rerun comes to the same verdict.
"""

import math
import random
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tunix_like.data.concatenation import Concatenation
from tunix_like.data.contents import texts_in, trained_columns
from tunix_like.data.mixing import Mix
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Row, Rows, listing
from tunix_like.data.unused_columns import ANY_COLUMN, check_columns, is_bookkeeping
from tunix_like.errors import UserError

MOST_ROWS_FOR_COLUMNS = 2_000
MOST_ROWS_FOR_OVERLAP = 60_000
# This holds for the training rows and for the held-out rows, each. An overlap stops no job, so
# hosts need not agree on it.
MOST_SECONDS_FOR_OVERLAP = 4.0
# A sample may read this many characters for each of its rows. If rows are longer, it has fewer.
CHARACTERS_PER_ROW = 1_500
# Each text and each column counts as this many more characters, however short it is.
CHARACTERS_PER_TEXT = 16


def review(
    rows: Rows, eval_rows: Rows | None, method: str, used: Collection[str] = ()
) -> list[str]:
    """Returns lines to tell the user about the data.

    It raises `UserError` if an unused column makes it unclear what the job should train on.

    Args:
        rows: The training rows.
        eval_rows: The held-out rows, if there are any.
        method: "sft", "dpo", "kto", "reward" or "rl".
        used: The columns that reward functions or environments ask for. "*" stands for any.
    """
    lines = []
    if isinstance(rows, Mix):
        lines.append(rows.summary())
        rows = Concatenation(rows.sources)
    sources = _sources(rows)
    if eval_rows is not None:
        sources = sources + _sources(eval_rows)
    for source in sources:
        lines += _column_lines(source, method, used)
    if eval_rows is not None:
        lines += _overlap_lines(rows, eval_rows, method, used)
    return list(dict.fromkeys(lines))  # Several files may give the same line.


def _sources(rows: Rows) -> list[Rows]:
    """Returns the rows file by file. Each file has its own columns, so each is judged apart."""
    if not isinstance(rows, Concatenation | Mix):
        return [rows]
    return [file for source in rows.sources for file in _sources(source)]


class _Sample:
    """Yields up to `most_rows` rows with their indices, in random order.

    Attributes:
        count: The number of rows that have been looked at so far, malformed ones included.
    """

    def __init__(self, rows: Rows, most_rows: int, most_seconds: float = math.inf) -> None:
        self._rows = rows
        self._most_rows = most_rows
        self._most_seconds = most_seconds
        self.count = 0

    @property
    def is_whole(self) -> bool:
        """Whether every row has been looked at."""
        return self.count == len(self._rows)

    def __iter__(self) -> Iterator[tuple[int, LocatedRow]]:
        characters_left = self._most_rows * CHARACTERS_PER_ROW
        deadline = time.monotonic() + self._most_seconds
        size = min(self._most_rows, len(self._rows))
        indices = random.Random(0).sample(range(len(self._rows)), size)
        for index in indices:
            if characters_left <= 0 or time.monotonic() > deadline:
                return
            self.count += 1
            try:
                row = row_at(self._rows, index)
            except UserError:  # Training reports a malformed row if it gets there.
                characters_left -= CHARACTERS_PER_ROW
                continue
            characters_left -= _cost_in_characters(row)
            yield index, row


def _cost_in_characters(row: Row) -> int:
    texts = texts_in(row)
    characters = sum(len(text) for text in texts)
    overhead = CHARACTERS_PER_TEXT * (len(texts) + len(row))
    return characters + overhead


def _column_lines(rows: Rows, method: str, used: Collection[str]) -> list[str]:
    """Returns a line that names the unused columns, if there are any."""
    sample = _Sample(rows, MOST_ROWS_FOR_COLUMNS)
    row_by_index = dict(sample)
    in_order = [row_by_index[index] for index in sorted(row_by_index)]
    unused = check_columns(in_order, method, used)
    if not unused:
        return []

    if ANY_COLUMN in used:
        heading = "Columns that are not part of the prompt, and reach only your own code"
    else:
        heading = "Columns that are not used"
    if not sample.is_whole:
        heading += f" (in a sample of {sample.count:,} of the {len(rows):,} rows)"
    return [f"{heading}: {listing(unused)}."]


def _overlap_lines(rows: Rows, eval_rows: Rows, method: str, used: Collection[str]) -> list[str]:
    """Returns a line if held-out rows are also training rows, or if not all could be compared."""
    training = _Sample(rows, MOST_ROWS_FOR_OVERLAP, MOST_SECONDS_FOR_OVERLAP)
    held_out = _Sample(eval_rows, MOST_ROWS_FOR_OVERLAP, MOST_SECONDS_FOR_OVERLAP)
    overlap = _count_overlap(training, held_out, method, used)
    warning = _overlap_warning(overlap, held_out.count)
    if training.is_whole and held_out.is_whole:
        return [warning] if warning else []

    compared = (
        f"a sample of {training.count:,} of the {len(rows):,} training rows"
        f" with {held_out.count:,} of the {len(eval_rows):,} held-out rows"
    )
    if warning:
        return [f"{warning} There may be more: this compared {compared}."]
    return [f"No overlap was found by comparing {compared}."]


class _Overlap(NamedTuple):
    """Counts of held-out rows."""

    same_rows: int  # These are training rows too.
    same_prompts: int  # These share only their prompt with a training row.


def _count_overlap(
    training: _Sample, held_out: _Sample, method: str, used: Collection[str]
) -> _Overlap:
    row_hashes = set()
    prompt_hashes = set()
    for _, row in training:
        row_hashes.add(_hash_of_row(row, method, used))
        prompt_hashes.add(_hash_of_prompt(row))
    # A row without any text matches nothing.
    row_hashes.discard(None)
    prompt_hashes.discard(None)

    same_rows = 0
    same_prompts = 0
    for _, row in held_out:
        if _hash_of_row(row, method, used) in row_hashes:
            same_rows += 1
        elif _hash_of_prompt(row) in prompt_hashes:
            same_prompts += 1
    return _Overlap(same_rows, same_prompts)


def _overlap_warning(overlap: _Overlap, held_out_count: int) -> str | None:
    of_all = f"of the {held_out_count:,} held-out rows"
    findings = []
    if overlap.same_rows:
        findings.append(f"{overlap.same_rows:,} {of_all} are also training rows")
    if overlap.same_prompts:
        which = "more" if overlap.same_rows else of_all
        findings.append(f"{overlap.same_prompts:,} {which} have the prompt of a training row")
    if not findings:
        return None
    found = ", and ".join(findings)
    return f"{found}, so the evaluation may look better than it would on new data."


def _hash_of_row(row: Row, method: str, used: Collection[str]) -> int | None:
    """Hashes the columns that the job reads, so that a row with a new id is still the same row."""
    if ANY_COLUMN in used:
        read_by_user = sorted((name for name in row if not is_bookkeeping(name)), key=str)
    else:
        read_by_user = sorted(name for name in used if name in row)
    names = trained_columns(row, method) + read_by_user
    return _hash_of_texts([row.get(name) for name in names])


def _hash_of_prompt(row: Row) -> int | None:
    """Leaves out system messages, since a question under another one has still been seen."""
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        prompt = [message for message in prompt if message["role"] != "system"]
    return _hash_of_texts([prompt])


def _hash_of_texts(values: list[object]) -> int | None:
    """Hashes the text alone, so that a row is found again in another layout. None means no text."""
    texts = texts_in(values)
    return hash(tuple(texts)) if texts else None
