"""Per-token outputs of a model for a batch of sequences, without gradients."""

import collections
from collections.abc import Sequence

import numpy as np

from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.devices import arrays, sharding
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.training import passes
from tunix_like.training.readouts import LogProbs, Outputs, Readout

ROWS_AT_ONCE = 1024


def score(
    model: Snapshot, planner: Planner, sequences: Sequences, readout: Readout
) -> dict[str, np.ndarray]:
    """Each output of the readout as a `[B, T]` array, which is zero where nothing was scored."""

    def run(plan: Plan) -> dict[str, np.ndarray]:
        with sharding.using(model.mesh):
            chunks = [
                chunk for micro in plan.micro_batches for chunk in launch(model, micro, readout)
            ]
            return collect(plan, chunks)

    return planner.run(model, planner.plan(model, sequences), run)


def launch(model: Snapshot, micro: MicroBatch, readout: Readout) -> list[Outputs]:
    """Starts a micro-batch's forward pass, and does not wait for it."""
    return passes.forward(model, arrays.put(micro, model.mesh, "batch"), readout)


def collect(plan: Plan, chunks: list[Outputs]) -> dict[str, np.ndarray]:
    """Waits for the outputs of all of a plan's chunks, and lays them out as `[B, T]` arrays."""
    fetched = arrays.fetch(chunks)
    pools = {
        name: np.concatenate([chunk[name] for chunk in fetched])
        for name in (fetched[0] if fetched else ())
    }
    return collections.defaultdict(
        lambda: np.zeros(plan.index.shape, np.float32), plan.unpack(pools)
    )


def log_probs(
    model: Decoder, sequences: Sequence[Sequence[int]], *, temperature: float = 1.0
) -> list[np.ndarray]:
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
        batch = Sequences.of([[Example.after([], sequences[i])] for i in rows])
        scores = score(snapshot, planner, batch, LogProbs(temperature))["log_probs"]
        results |= {i: scores[row, 1 : len(sequences[i])].copy() for row, i in enumerate(rows)}
    return [results[i] for i in range(len(sequences))]
