"""Cuts a batch into micro-batches in which each token is computed once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from tunix_like.batching import bins, trie
from tunix_like.batching.budget import Budget
from tunix_like.batching.padding import Padding, Shape
from tunix_like.batching.sequences import Sequences
from tunix_like.batching.trie import Trie
from tunix_like.devices import sharding
from tunix_like.kernels.tree_attention import Forest
from tunix_like.kernels.view import View
from tunix_like.models.footprint import Sizes
from tunix_like.models.layout import Packed
from tunix_like.shapes import HostArray, pad


class Chunk(NamedTuple):
    """The pairs that the head scores at once. Nothing reads the results of its padding."""

    sources: HostArray  # They are indices into the micro-batch's tokens.
    targets: HostArray  # They are token ids.


class MicroBatch(NamedTuple):
    """Each array holds the data shards one after another, and each index is local to its shard."""

    tokens: HostArray
    layout: Packed
    chunks: list[Chunk]

    @property
    def output_count(self) -> int:
        """The number of values that the head gives for it, on all shards and with padding."""
        return sum(len(chunk.sources) for chunk in self.chunks)

    def sizes(self, mesh: Mesh) -> Sizes:
        """Returns what it holds on each data shard of the mesh."""
        shards = sharding.shard_count(mesh)
        tokens = len(self.tokens) // shards
        targets = self.output_count // shards
        chunk = len(self.chunks[0].sources) // shards
        view = self.layout.structure
        if isinstance(view, View):
            return Sizes(tokens, view.token.size // shards, view.token.shape[1], targets, chunk)
        return Sizes(tokens, cells=tokens, width=0, targets=targets, chunk=chunk)


@dataclass(frozen=True)
class Plan:
    """A batch as micro-batches.

    The head's outputs for all chunks of all micro-batches, laid end to end, are the "flat
    outputs". `flat[index]` arranges them as `[B, T]` again.
    """

    sequences: Sequences
    micro_batches: list[MicroBatch]
    index: Int[np.ndarray, "b t"]  # It is -1 where there is no target.
    micro_batch_of: Int[np.ndarray, " b"]  # It is -1 for a sequence without a target.
    recompute: bool

    @property
    def output_count(self) -> int:
        """The length of the flat outputs."""
        return sum(micro_batch.output_count for micro_batch in self.micro_batches)

    def unpack(self, flat: Mapping[str, np.ndarray]) -> dict[str, Float[np.ndarray, "b t"]]:
        """Returns each flat output as a `[B, T]` array, which is zero where there is no target."""
        return {name: np.where(self.index >= 0, x[self.index], 0) for name, x in flat.items()}


def pack(
    sequences: Sequences,
    budget: Budget,
    shards: int,
    on_packed: Callable[[MicroBatch], None] | None = None,
) -> Plan:
    """Packs a batch. `on_packed` gets each micro-batch at once, so that devices can start on it."""
    assert not sequences.mask[:, 0].any(), "nothing predicts the first token of a sequence"
    all_bins = bins.assign(sequences, budget, shards)
    padding = Padding(budget, sequences.context_lengths)

    micro_batches: list[MicroBatch] = []
    index = np.full(sequences.mask.shape, -1, np.int32)
    micro_batch_of = np.full(len(index), -1)
    offset = 0
    for first in range(0, len(all_bins), shards):
        members = [one_bin.indices for one_bin in all_bins[first : first + shards]]
        members += [[]] * (shards - len(members))
        tries = [trie.build(sequences, indices) for indices in members]
        chunk_sizes = np.array(padding.chunk_sizes(max(len(t.sources) for t in tries)))
        for shard, (indices, shard_trie) in enumerate(zip(members, tries, strict=True)):
            places = _output_places(shard_trie.pair_of_cell, chunk_sizes, shard, shards)
            index[shard_trie.target_cells] = offset + places
            micro_batch_of[indices] = len(micro_batches)

        micro_batch = _micro_batch(tries, padding.shape(_needed_shape(tries)), chunk_sizes)
        micro_batches.append(micro_batch)
        offset += micro_batch.output_count
        if on_packed:
            on_packed(micro_batch)
    return Plan(sequences, micro_batches, index, micro_batch_of, budget.recompute)


def _output_places(
    pairs: Int[np.ndarray, " n"], chunk_sizes: Int[np.ndarray, " chunks"], shard: int, shards: int
) -> Int[np.ndarray, " n"]:
    """Returns where a shard's pairs are in the outputs, which go by chunk and then by shard."""
    full_size = chunk_sizes[0]  # Only the last chunk may be smaller.
    chunk, place_in_chunk = np.divmod(pairs, full_size)
    return chunk * shards * full_size + shard * chunk_sizes[chunk] + place_in_chunk


def _needed_shape(tries: list[Trie]) -> Shape:
    return Shape(
        tokens=max(len(t.tokens) for t in tries),
        paths=max(len(t.paths) for t in tries),
        width=max(len(path) for t in tries for path in t.paths),
    )


def _micro_batch(
    tries: list[Trie], shape: Shape, chunk_sizes: Int[np.ndarray, " chunks"]
) -> MicroBatch:
    tokens = pad([t.tokens for t in tries], np.int32, shape.tokens).ravel()
    positions = pad([t.positions for t in tries], np.int32, shape.tokens).ravel()
    structure = _view(tries, shape) if shape.has_view else _forest(tries, positions, shape)

    def in_chunks(by_shard: list[np.ndarray]) -> list[np.ndarray]:
        stacked = pad(by_shard, np.int32, chunk_sizes.sum())
        return [piece.ravel() for piece in np.split(stacked, chunk_sizes.cumsum()[:-1], axis=1)]

    sources = in_chunks([t.sources for t in tries])
    targets = in_chunks([t.targets for t in tries])
    return MicroBatch(tokens, Packed(positions, structure), list(map(Chunk, sources, targets)))


def _view(tries: list[Trie], shape: Shape) -> View:
    empty_path = np.zeros(0, np.int32)
    paths = []
    for shard_trie in tries:
        paths += shard_trie.paths + [empty_path] * (shape.paths - len(shard_trie.paths))
    homes = [t.first_paths * shape.width + t.positions for t in tries]
    return View(
        pad(paths, np.int32, shape.width, value=-1),
        pad(homes, np.int32, shape.tokens, value=-1).ravel(),
    )


def _forest(tries: list[Trie], positions: HostArray, shape: Shape) -> Forest:
    ends: HostArray = pad([t.subtree_ends for t in tries], np.int32, shape.tokens)
    # A padding token is a tree of its own, so that it attends to something.
    ends = np.maximum(ends, np.arange(1, shape.tokens + 1, dtype=np.int32))
    return Forest(positions, ends.ravel())
