"""Merges sequences so that each common prefix stands once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tunix_like.data.chat.examples import Example
from tunix_like.shapes import pad


@dataclass(frozen=True, eq=False)
class Sequences:
    """Rows of token ids, and which of them to score. Whatever follows a row's last scored token is ignored.

    Rows with one group id are expected to share a prefix, and are kept together where memory allows.
    """

    token_ids: Int[np.ndarray, "b t"]
    mask: Bool[np.ndarray, "b t"]
    group_ids: Int[np.ndarray, " b"]

    @classmethod
    def of(cls, groups: Sequence[Sequence[Example]]) -> "Sequences":
        examples = [example for group in groups for example in group]
        return cls(
            pad([example.ids for example in examples], np.int32),
            pad([example.trained for example in examples], bool),
            np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        )

    def has_rows_of(self, other: "Sequences") -> bool:
        """Whether a plan or a score of one serves for the other. Groups are only a hint for packing."""
        return np.array_equal(self.token_ids, other.token_ids) and np.array_equal(
            self.mask, other.mask
        )

    @functools.cached_property
    def last_scored(self) -> Int[np.ndarray, " b"]:
        return self.mask.shape[1] - 1 - self.mask[:, ::-1].argmax(1)

    @property
    def lengths(self) -> Int[np.ndarray, " scored"]:
        """Of the context of each row that has a token to score."""
        return self.last_scored[self.mask.any(1)]

    def context(self, row: int) -> np.ndarray:
        """The tokens that the model must see to score a row: all before its last scored one."""
        return self.token_ids[row, : self.last_scored[row]]


@dataclass(frozen=True)
class Trie:
    """Unique tokens, the whole sequences that they make up, and the unique (source, target) pairs to score."""

    tokens: Int[np.ndarray, " n"]
    positions: Int[np.ndarray, " n"]
    home_rows: Int[np.ndarray, " n"]  # the first path that holds each token
    paths: list[np.ndarray]  # indices into `tokens`, from a root to a leaf
    sources: Int[np.ndarray, " s"]
    targets: Int[np.ndarray, " s"]
    cells: tuple[np.ndarray, np.ndarray]  # the (row, column) of each scored place in the batch ...
    pairs: np.ndarray  # ... and the pair that scores it

    @property
    def ends(self) -> Int[np.ndarray, " n"]:
        """One past each token's last descendant. The tokens are in depth-first order."""
        ends = np.zeros(len(self.tokens), np.int32)
        for path in self.paths:
            ends[path] = path[-1] + 1
        return ends


class PrefixOrder(NamedTuple):
    """Some rows, ordered so that none shares a longer prefix with an earlier row than with the one just before it."""

    rows: Int[np.ndarray, " r"]
    lengths: Int[np.ndarray, " r"]  # of their contexts
    shared: Int[np.ndarray, " r"]  # tokens that each context shares with the one before


def in_prefix_order(sequences: Sequences, rows: list[int]) -> PrefixOrder:
    ordered = np.array(sorted(rows, key=lambda row: sequences.context(row).tobytes()), np.int64)
    lengths = sequences.last_scored[ordered]
    ids = sequences.token_ids[ordered, : lengths.max(initial=0) + 1]
    in_both = np.arange(ids.shape[1]) < np.minimum(lengths[1:], lengths[:-1])[:, None]
    shared = np.zeros(len(ordered), np.int64)
    shared[1:] = ((ids[1:] == ids[:-1]) & in_both).argmin(1)  # the last column is in no context
    return PrefixOrder(ordered, lengths, shared)


def build(sequences: Sequences, rows: list[int]) -> Trie:
    ordered, lengths, shared = in_prefix_order(sequences, rows)
    columns = np.arange(lengths.max(initial=0) + 1)
    ids, mask = (
        sequences.token_ids[ordered, : len(columns)],
        sequences.mask[ordered, : len(columns)],
    )
    is_new = (columns >= shared[:, None]) & (columns < lengths[:, None])
    new_rows, positions = np.nonzero(is_new)
    # New tokens are numbered row by row, so a shared token has the highest number that is above it in its column.
    numbers = np.zeros(ids.shape, np.int64)
    numbers[is_new] = np.arange(len(positions))
    numbers = np.maximum.accumulate(numbers, 0)

    # A row that the next one goes on from needs no path of its own.
    ends_path = np.ones(len(ordered), bool)
    ends_path[:-1] = shared[1:] < lengths[:-1]
    path_of_row = np.cumsum(ends_path) - ends_path
    paths = [
        path[:length] for path, length in zip(numbers[ends_path], lengths[ends_path], strict=True)
    ]

    scored_rows, scored_columns = np.nonzero(mask)
    sources = numbers[:, :-1][mask[:, 1:]]
    unique, pairs = np.unique(sources << 32 | ids[mask], return_inverse=True)
    cells = ordered[scored_rows], scored_columns
    return Trie(
        ids[is_new],
        positions,
        path_of_row[new_rows],
        paths,
        unique >> 32,
        unique & 0xFFFFFFFF,
        cells,
        pairs,
    )
