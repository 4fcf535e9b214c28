"""Cuts a batch into micro-batches in which each token is computed once."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from tunix_like.batching import trie
from tunix_like.batching.budget import SLOTS_PER_TOKEN, Budget, Sizes
from tunix_like.batching.shape_book import Shape
from tunix_like.batching.trie import Sequences, Trie
from tunix_like.devices import sharding
from tunix_like.kernels.tree_attention import Forest
from tunix_like.kernels.view import View
from tunix_like.models.layout import Packed
from tunix_like.shapes import HostArray, pad, round_up


class Chunk(NamedTuple):
    """Pairs that the head scores at once. Padding scores the first token, and nothing reads the result."""

    sources: Int[np.ndarray, " pairs"]
    targets: Int[np.ndarray, " pairs"]


class MicroBatch(NamedTuple):
    """Each array holds the data shards one after another, and each index is local to its shard."""

    tokens: Int[np.ndarray, " tokens"]
    layout: Packed
    chunks: list[Chunk]

    def sizes(self, mesh: Mesh) -> Sizes:
        """What it holds on each data shard of the mesh."""
        shards, view = sharding.shard_count(mesh), self.layout.structure
        tokens, chunks = (
            len(self.tokens) // shards,
            [len(chunk.sources) // shards for chunk in self.chunks],
        )
        slots, width = (
            (view.token.size // shards, view.token.shape[1])
            if isinstance(view, View)
            else (tokens, 0)
        )
        return Sizes(tokens, slots, width, sum(chunks), chunks[0])


@dataclass(frozen=True)
class Plan:
    """Laid end to end, the outputs of all chunks form a pool, and `index` finds each scored place in it."""

    sequences: Sequences
    micro_batches: list[MicroBatch]
    index: Int[np.ndarray, "b t"]  # -1 where nothing is scored
    pool_size: int
    recompute: bool

    def unpack(self, pools: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Each pool as a `[B, T]` array, which is zero where nothing was scored."""
        return {
            name: np.where(self.index >= 0, pool[self.index], 0) for name, pool in pools.items()
        }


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
        self.rows, self.tokens, self.width = (
            self.rows + rows,
            self.tokens + tokens,
            max(self.width, width),
        )


def pack(
    sequences: Sequences,
    budget: Budget,
    shards: int,
    fit: Callable[[Shape], Shape],
    cut: Callable[[int], list[int]],
    launch: Callable[[MicroBatch], None] = lambda micro: None,
) -> Plan:
    """Packs a batch.

    Args:
        fit: Gives the padded shape for what a micro-batch needs.
        cut: Gives the sizes of the chunks for a micro-batch's scored pairs.
        launch: Is called with each micro-batch as soon as it is packed.
    """
    assert not sequences.mask[:, 0].any(), (
        "the first token of a row has nothing to be predicted from"
    )
    bins = _bins(_bundles(sequences, budget), budget, shards)
    index = np.full(sequences.mask.shape, -1, np.int32)
    micro_batches, pool_size = [], 0
    for start in range(0, len(bins), shards):
        rows = [bins[i].rows if i < len(bins) else [] for i in range(start, start + shards)]
        tries = [trie.build(sequences, some) for some in rows]
        shape = fit(Shape(*np.max([_need(one, budget.flat) for one in tries], 0).tolist()))
        sizes = np.array(cut(max(len(one.sources) for one in tries)))
        for shard, one in enumerate(tries):
            chunk, place = np.divmod(one.pairs, sizes[0])  # only the last chunk may be smaller
            index[one.cells] = pool_size + chunk * shards * sizes[0] + shard * sizes[chunk] + place
        micro_batches.append(_micro_batch(tries, shape, sizes))
        launch(micro_batches[-1])
        pool_size += shards * int(sizes.sum())
    return Plan(sequences, micro_batches, index, pool_size, budget.recompute)


def _bundles(sequences: Sequences, budget: Budget) -> list[_Bundle]:
    """A bundle a group, widest first. A group that is too large is split, and each piece repeats the prefix."""
    groups: dict[int, list[int]] = {}
    for row in np.flatnonzero(sequences.mask.any(1)).tolist():
        groups.setdefault(int(sequences.group_ids[row]), []).append(row)
    bundles: list[_Bundle] = []
    for rows in groups.values():
        order = (values.tolist() for values in trie.in_prefix_order(sequences, rows))
        for i, (row, length, shared) in enumerate(zip(*order, strict=True)):
            width = 0 if budget.flat else length
            if i and bundles[-1].has_room(1, length - shared, width, budget.limit):
                bundles[-1].add([row], length - shared, width)
            else:
                bundles.append(_Bundle([row], length, width))
    return sorted(bundles, key=lambda bundle: (-bundle.width, -bundle.tokens))


def _bins(bundles: list[_Bundle], budget: Budget, shards: int) -> list[_Bundle]:
    """As few micro-batches as the budget prefers, with their shards filled as evenly as the order allows."""

    def fill(most: int) -> list[_Bundle]:
        bins: list[_Bundle] = []
        for bundle in bundles:
            # A view stays tight only among neighbours in width. Without one, any gap will do.
            for target in bins if budget.flat else bins[-1:]:
                if target.has_room(len(bundle.rows), bundle.tokens, bundle.width, most):
                    break
            else:
                bins.append(target := _Bundle([], 0, 0))
            target.add(bundle.rows, bundle.tokens, bundle.width)
        return bins

    full = fill(budget.preferred)
    if budget.flat and shards == 1:  # full ones all have one shape
        return full
    count = round_up(len(full), shards)
    return fill(
        bisect.bisect_left(range(budget.preferred), True, key=lambda most: len(fill(most)) <= count)
    )


def _need(one: Trie, flat: bool) -> Shape:
    paths = [] if flat else one.paths
    return Shape(len(one.tokens), len(paths), max(map(len, paths), default=0))


def _micro_batch(tries: list[Trie], shape: Shape, sizes: np.ndarray) -> MicroBatch:
    def stack(arrays: list[np.ndarray], width: int, value: int = 0) -> HostArray:
        return pad(arrays, np.int32, width, value)

    positions = stack([one.positions for one in tries], shape.tokens).ravel()
    if shape.rows:
        no_path = np.zeros(0, np.int32)
        paths = [
            path for one in tries for path in one.paths + [no_path] * (shape.rows - len(one.paths))
        ]
        homes = stack(
            [one.home_rows * shape.width + one.positions for one in tries], shape.tokens, -1
        )
        layout = Packed(positions, View(stack(paths, shape.width, -1), homes.ravel()))
    else:
        ends: HostArray = np.maximum(
            stack([one.ends for one in tries], shape.tokens), np.arange(1, shape.tokens + 1)
        )
        layout = Packed(positions, Forest(positions, ends.astype(np.int32).ravel()))
    sources, targets = (
        np.split(stack(arrays, sizes.sum()), sizes.cumsum()[:-1], 1)
        for arrays in ([one.sources for one in tries], [one.targets for one in tries])
    )
    chunks = [Chunk(a.ravel(), b.ravel()) for a, b in zip(sources, targets, strict=True)]
    return MicroBatch(stack([one.tokens for one in tries], shape.tokens).ravel(), layout, chunks)
