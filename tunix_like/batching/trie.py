"""Merges sequences into a trie, in which each common prefix stands once.

The sequences "a b c x" and "a b d y", with their last two tokens as targets, become

    tokens     a b c d           positions  0 1 2 2
    paths      [0 1 2], [0 1 3]
    sources    1 1 2 3           targets    c d x y

So the model runs on four tokens, and the head scores four (source, target) pairs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tunix_like.batching.sequences import Sequences

ID_BITS = 32


class Cells(NamedTuple):
    """Places in the batch's `[B, T]` arrays."""

    sequences: Int[np.ndarray, " cells"]
    columns: Int[np.ndarray, " cells"]


@dataclass(frozen=True)
class Trie:
    """The unique tokens of some sequences, in depth-first order, and the unique pairs to score."""

    tokens: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    paths: list[np.ndarray]  # Each holds the indices of the tokens from a root to a leaf.
    first_paths: Int[np.ndarray, " tokens"]  # The first path that holds each token.
    sources: Int[np.ndarray, " pairs"]  # The index of the token whose output predicts the target.
    targets: Int[np.ndarray, " pairs"]
    target_cells: Cells  # Where the batch has a target.
    pair_of_cell: Int[np.ndarray, " cells"]

    @property
    def subtree_ends(self) -> Int[np.ndarray, " tokens"]:
        """For each token, the index that follows its last descendant."""
        ends = np.zeros(len(self.tokens), np.int32)
        for path in self.paths:
            ends[path] = path[-1] + 1
        return ends


class PrefixOrder(NamedTuple):
    """Sequences, sorted so that each shares its longest prefix with the one just before it."""

    indices: Int[np.ndarray, " n"]
    lengths: Int[np.ndarray, " n"]  # The lengths of their contexts.
    shared: Int[np.ndarray, " n"]  # The tokens that each context shares with the one before.


def in_prefix_order(sequences: Sequences, indices: list[int]) -> PrefixOrder:
    """Sorts some of a batch's sequences by their contexts."""
    order = np.array(sorted(indices, key=lambda i: sequences.context(i).tobytes()), np.int64)
    lengths = sequences.last_target[order]
    # The last column is in no context, so each comparison below has a first difference.
    ids = sequences.token_ids[order, : lengths.max(initial=0) + 1]
    in_both = np.arange(ids.shape[1]) < np.minimum(lengths[1:], lengths[:-1])[:, None]
    is_same = (ids[1:] == ids[:-1]) & in_both
    shared = np.zeros(len(order), np.int64)
    shared[1:] = is_same.argmin(1)
    return PrefixOrder(order, lengths, shared)


def build(sequences: Sequences, indices: list[int]) -> Trie:
    """Returns the trie of some of a batch's sequences."""
    order, lengths, shared = in_prefix_order(sequences, indices)
    columns = np.arange(lengths.max(initial=0) + 1)
    ids = sequences.token_ids[order, : len(columns)]
    mask = sequences.mask[order, : len(columns)]

    # The tokens that a sequence does not share are numbered in reading order. A shared token
    # (".") then takes the highest number above it in its column:
    #     a b c    0 1 2    0 1 2
    #     a b d    . . 3    0 1 3
    is_new = (columns >= shared[:, None]) & (columns < lengths[:, None])
    owners, positions = np.nonzero(is_new)
    token_index = np.zeros(ids.shape, np.int64)
    token_index[is_new] = np.arange(len(positions))
    token_index = np.maximum.accumulate(token_index, 0)

    # A sequence that is a prefix of the next one needs no path of its own.
    is_leaf = np.ones(len(order), bool)
    is_leaf[:-1] = shared[1:] < lengths[:-1]
    path_of_sequence = np.cumsum(is_leaf) - is_leaf
    leaves = zip(token_index[is_leaf], lengths[is_leaf], strict=True)
    paths = [path[:length] for path, length in leaves]

    # A pair is coded as one integer, so that `np.unique` finds those that stand more than once.
    sources = token_index[:, :-1][mask[:, 1:]]
    pairs, pair_of_cell = np.unique((sources << ID_BITS) | ids[mask], return_inverse=True)
    target_rows, target_columns = np.nonzero(mask)
    return Trie(
        tokens=ids[is_new],
        positions=positions,
        paths=paths,
        first_paths=path_of_sequence[owners],
        sources=pairs >> ID_BITS,
        targets=pairs % 2**ID_BITS,
        target_cells=Cells(order[target_rows], target_columns),
        pair_of_cell=pair_of_cell,
    )
