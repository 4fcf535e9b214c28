"""Merges sequences so that each common prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from tunix_like.data.examples import Example
from tunix_like.shapes import pad


@dataclass(frozen=True)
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

    @property
    def lengths(self) -> Int[np.ndarray, " scored"]:
        """Of the context of each row that has a token to score."""
        return self.mask.shape[1] - 1 - self.mask[self.mask.any(1), ::-1].argmax(1)

    def context(self, row: int) -> np.ndarray:
        """The tokens that the model must see to score a row: all before its last scored one."""
        return self.token_ids[row, : np.flatnonzero(self.mask[row])[-1]]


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


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size


def in_prefix_order(sequences: Sequences, rows: list[int]) -> list[tuple[int, np.ndarray, int]]:
    """(row, context, tokens shared with the one before), ordered so that no earlier row shares more."""
    ordered = sorted(((row, sequences.context(row)) for row in rows), key=lambda item: item[1].tobytes())
    return [
        (row, context, common_prefix(ordered[i - 1][1], context) if i else 0)
        for i, (row, context) in enumerate(ordered)
    ]


def build(sequences: Sequences, rows: list[int]) -> Trie:
    nothing = np.zeros(0, np.int64)
    tokens, positions, homes, sources, cell_rows, columns = ([nothing] for _ in range(6))
    paths: list[np.ndarray] = []
    path, count = nothing, 0
    for row, context, shared in in_prefix_order(sequences, rows):
        if paths and shared == len(path):
            paths.pop()  # this row goes on where that one ends
        new = len(context) - shared
        path = np.concatenate([path[:shared], np.arange(count, count + new)])
        count += new
        tokens.append(context[shared:])
        positions.append(np.arange(shared, len(context)))
        homes.append(np.full(new, len(paths)))
        paths.append(path)
        scored = np.flatnonzero(sequences.mask[row])
        sources.append(path[scored - 1])
        columns.append(scored)
        cell_rows.append(np.full(len(scored), row))
    cells = np.concatenate(cell_rows), np.concatenate(columns)
    unique, pairs = np.unique(np.concatenate(sources) << 32 | sequences.token_ids[cells], return_inverse=True)
    flat = [np.concatenate(pieces) for pieces in (tokens, positions, homes)]
    return Trie(flat[0], flat[1], flat[2], paths, unique >> 32, unique & 0xFFFFFFFF, cells, pairs)
