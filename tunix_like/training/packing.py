"""Cuts a batch into micro-batches in which each token is computed once."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tunix_like.kernels.view import View
from tunix_like.models.layout import Packed
from tunix_like.shapes import HostArray, pad, round_up
from tunix_like.training import trie
from tunix_like.training.budget import SLOTS_PER_TOKEN, Budget
from tunix_like.training.shape_book import Shape
from tunix_like.training.trie import Sequences, Trie


class Chunk(NamedTuple):
    """Pairs that the head scores at once. Padding scores the first token, and nothing reads the result."""

    sources: Int[np.ndarray, " pairs"]
    targets: Int[np.ndarray, " pairs"]


class MicroBatch(NamedTuple):
    """Each array holds the data shards one after another, and each index is local to its shard."""

    tokens: Int[np.ndarray, " tokens"]
    layout: Packed
    chunks: list[Chunk]


@dataclass(frozen=True)
class Plan:
    """Laid end to end, the outputs of all chunks form a pool, and `index` finds each scored place in it."""

    micro_batches: list[MicroBatch]
    index: Int[np.ndarray, "b t"]  # -1 where nothing is scored
    pool_size: int
    recompute: bool


@dataclass
class _Bundle:
    """Rows that go together, with an upper bound on their unique tokens."""

    rows: list[int]
    tokens: int
    width: int

    def has_room(self, rows: int, tokens: int, width: int, most: int) -> bool:
        slots = (len(self.rows) + rows) * max(self.width, width)
        return self.tokens + tokens <= most and slots <= SLOTS_PER_TOKEN * most

    def add(self, rows: list[int], tokens: int, width: int) -> None:
        self.rows, self.tokens, self.width = self.rows + rows, self.tokens + tokens, max(self.width, width)


def pack(sequences: Sequences, budget: Budget, shards: int, fit: Callable[[Shape], Shape]) -> Plan:
    """`fit` gives the padded shape for what a micro-batch needs."""
    assert not sequences.mask[:, 0].any(), "the first token of a row has nothing to be predicted from"
    bins = _balance(_bundles(sequences, budget.limit), budget.preferred, shards)
    index = np.full(sequences.mask.shape, -1, np.int32)
    micro_batches, pool_size = [], 0
    for start in range(0, len(bins), shards):
        rows = [bins[i].rows if i < len(bins) else [] for i in range(start, start + shards)]
        tries = [trie.build(sequences, some) for some in rows]
        need = Shape(*np.max([_need(one) for one in tries], 0).tolist())
        shape = fit(need)
        scored = round_up(need.chunk, shape.chunk)
        for shard, one in enumerate(tries):
            chunk, place = np.divmod(one.pairs, shape.chunk)
            index[one.cells] = pool_size + (chunk * shards + shard) * shape.chunk + place
        micro_batches.append(_micro_batch(tries, shape, scored))
        pool_size += shards * scored
    return Plan(micro_batches, index, pool_size, budget.recompute)


def _bundles(sequences: Sequences, limit: int) -> list[_Bundle]:
    """A bundle a group, widest first. A group that is too large is split, and each piece repeats the prefix."""
    groups: dict[int, list[int]] = {}
    for row in np.flatnonzero(sequences.mask.any(1)).tolist():
        groups.setdefault(int(sequences.group_ids[row]), []).append(row)
    bundles: list[_Bundle] = []
    for rows in groups.values():
        for i, (row, context, shared) in enumerate(trie.in_prefix_order(sequences, rows)):
            if i and bundles[-1].has_room(1, len(context) - shared, len(context), limit):
                bundles[-1].add([row], len(context) - shared, len(context))
            else:
                bundles.append(_Bundle([row], len(context), len(context)))
    return sorted(bundles, key=lambda bundle: -bundle.width)


def _balance(bundles: list[_Bundle], preferred: int, shards: int) -> list[_Bundle]:
    """As few micro-batches as `preferred` allows, with their shards filled as evenly as the order allows."""

    def fill(most: int) -> list[_Bundle]:
        bins: list[_Bundle] = []
        for bundle in bundles:
            if not bins or not bins[-1].has_room(len(bundle.rows), bundle.tokens, bundle.width, most):
                bins.append(_Bundle([], 0, 0))
            bins[-1].add(bundle.rows, bundle.tokens, bundle.width)
        return bins

    count = round_up(len(fill(preferred)), shards)
    return fill(bisect.bisect_left(range(preferred), True, key=lambda most: len(fill(most)) <= count))


def _need(one: Trie) -> Shape:
    return Shape(len(one.tokens), len(one.paths), max(map(len, one.paths), default=0), len(one.sources))


def _micro_batch(tries: list[Trie], shape: Shape, scored: int) -> MicroBatch:
    def stack(arrays: list[np.ndarray], width: int, value: int = 0) -> HostArray:
        return pad(arrays, np.int32, width, value)

    no_path = np.zeros(0, np.int32)
    paths = [path for one in tries for path in one.paths + [no_path] * (shape.rows - len(one.paths))]
    homes = stack([one.home_rows * shape.width + one.positions for one in tries], shape.tokens, -1)
    view = View(stack(paths, shape.width, -1), homes.ravel())
    layout = Packed(stack([one.positions for one in tries], shape.tokens).ravel(), view)
    sources, targets = stack([one.sources for one in tries], scored), stack([one.targets for one in tries], scored)
    pieces = [slice(start, start + shape.chunk) for start in range(0, scored, shape.chunk)]
    chunks = [Chunk(sources[:, piece].ravel(), targets[:, piece].ravel()) for piece in pieces]
    return MicroBatch(stack([one.tokens for one in tries], shape.tokens).ravel(), layout, chunks)
