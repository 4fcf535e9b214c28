"""Per-token outputs of a model for a batch of sequences, without gradients."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tunix_like.config.training import TrainingConfig
from tunix_like.data.examples import Example
from tunix_like.devices import hosts, memory, sharding
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.training import budget, packing, passes
from tunix_like.training.readouts import LogProbs, Readout
from tunix_like.training.shape_book import ShapeBook
from tunix_like.training.trie import Sequences

ROWS_AT_ONCE = 1024


class Planner:
    """Packs batches for one model. It measures the free memory once, so that one run packs alike throughout."""

    def __init__(self, config: TrainingConfig) -> None:
        self.config = config
        self.spare_bytes: int | None = None
        self.book = ShapeBook()

    def state(self) -> dict[str, Any]:
        return {"spare_bytes": self.spare_bytes, "shapes": self.book.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.spare_bytes, self.book = state["spare_bytes"], ShapeBook(state["shapes"])

    def plan(self, model: Snapshot, sequences: Sequences, training: bool = False) -> packing.Plan:
        if self.spare_bytes is None:
            self.spare_bytes = memory.spare_bytes(model.mesh)
        allowed = budget.choose(model, self.config, self.spare_bytes, sequences.lengths, training)
        setting = allowed, model.spec, sharding.platform(model.mesh)
        return packing.pack(
            sequences,
            allowed,
            sharding.shard_count(model.mesh),
            lambda need: self.book.shape(need, *setting),
            lambda pairs: self.book.chunks(pairs, *setting),
        )


def score(model: Snapshot, plan: packing.Plan, readout: Readout) -> dict[str, np.ndarray]:
    """Each output of the readout as a `[B, T]` array, which is zero where nothing was scored."""
    chunks = []
    with sharding.using(model.mesh):
        for micro in plan.micro_batches:
            chunks += passes.forward(model, sharding.put(micro, model.mesh, "batch"), readout)
    fetched = jax.tree.map(sharding.fetch, chunks) if hosts.several() else jax.device_get(chunks)
    pools = {name: np.concatenate([chunk[name] for chunk in fetched]) for name in (fetched[0] if fetched else ())}
    zeros = np.zeros(plan.index.shape, np.float32)
    return collections.defaultdict(lambda: zeros, plan.unpack(pools))


def log_probs(model: Decoder, sequences: Sequence[Sequence[int]], *, temperature: float = 1.0) -> list[np.ndarray]:
    """For each sequence of ids, the log-prob of every token but the first, given those before it."""
    model.require_language_head()
    require(temperature > 0, f"temperature must be above 0, but is {temperature}.")
    for i, ids in enumerate(sequences, 1):
        require(
            0 < len(ids) <= model.spec.max_positions,
            f"Sequence {i} has {len(ids)} tokens. It needs between 1 and {model.spec.max_positions}.",
        )
        require(
            np.min(ids) >= 0 and np.max(ids) < model.spec.vocab_size,
            f"Sequence {i} has an id outside the vocabulary of {model.spec.vocab_size}.",
        )
    snapshot, planner = Binding(model).for_inference(), Planner(TrainingConfig())
    results: dict[int, np.ndarray] = {}
    # Batches of like length keep the padded host arrays about as large as the input.
    order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    for start in range(0, len(order), ROWS_AT_ONCE):
        rows = order[start : start + ROWS_AT_ONCE]
        plan = planner.plan(snapshot, Sequences.of([[Example.after([], sequences[i])] for i in rows]))
        scores = score(snapshot, plan, LogProbs(temperature))["log_probs"]
        results |= {i: scores[row, 1 : len(sequences[i])].copy() for row, i in enumerate(rows)}
    return [results[i] for i in range(len(sequences))]
