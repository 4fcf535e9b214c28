"""Computes a model's outputs for the targets of some sequences, without gradients."""

from collections.abc import Sequence

import numpy as np
from flax import nnx
from jaxtyping import Float

from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.data.chat.examples import Example
from tunix_like.devices import arrays, sharding
from tunix_like.errors import require
from tunix_like.models import copies
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import as_language_model
from tunix_like.training import passes
from tunix_like.training.readouts import LogProbs, Outputs, Readout

SEQUENCES_AT_ONCE = 1024

HostOutputs = dict[str, Float[np.ndarray, "b t"]]


def score(
    model: LanguageModel, planner: Planner, sequences: Sequences, readout: Readout
) -> HostOutputs:
    """Returns each output of the readout as a `[B, T]` array, which is zero off the targets."""

    def run(plan: Plan) -> HostOutputs:
        with sharding.using(model.mesh):
            chunks = []
            for micro_batch in plan.micro_batches:
                chunks += launch(model, micro_batch, readout)
            return collect(plan, readout, chunks)

    return planner.run(model, planner.plan(model, sequences), run)


def launch(model: LanguageModel, micro_batch: MicroBatch, readout: Readout) -> list[Outputs]:
    """Starts a micro-batch's forward pass, and does not wait for it."""
    return passes.forward(model, arrays.put(micro_batch, model.mesh, "batch"), readout)


def collect(plan: Plan, readout: Readout, chunks: list[Outputs]) -> HostOutputs:
    """Waits for the outputs of all of a plan's chunks, and lays them out as `[B, T]` arrays."""
    if not chunks:
        return {name: np.zeros(plan.index.shape, np.float32) for name in readout.names}
    fetched = arrays.fetch(chunks)
    flat = {name: np.concatenate([chunk[name] for chunk in fetched]) for name in readout.names}
    return plan.unpack(flat)


def log_probs(
    model: nnx.Module, sequences: Sequence[Sequence[int]], *, temperature: float = 1.0
) -> list[np.ndarray]:
    """Returns, for each sequence of ids, the log-prob of every token but the first."""
    model = as_language_model(model, tokenizer=None)
    model.require_language_head()
    require(temperature > 0, f"temperature must be above 0, but is {temperature}.")
    for number, ids in enumerate(sequences, 1):
        require(
            0 < len(ids) <= model.max_positions,
            f"Sequence {number} has {len(ids)} tokens. "
            f"It needs between 1 and {model.max_positions}.",
        )
        require(
            np.min(ids) >= 0 and np.max(ids) < model.vocab_size,
            f"Sequence {number} has an id outside the vocabulary of {model.vocab_size}.",
        )

    model = copies.in_compute_dtype(model)
    planner = Planner()
    results: dict[int, np.ndarray] = {}
    # Batches of like length keep the padded host arrays about as large as the input.
    order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    for start in range(0, len(order), SEQUENCES_AT_ONCE):
        indices = order[start : start + SEQUENCES_AT_ONCE]
        batch = Sequences.of([[Example.from_prompt_and_answer([], sequences[i])] for i in indices])
        scores = score(model, planner, batch, LogProbs(temperature))["log_probs"]
        for i, padded in zip(indices, scores, strict=True):
            results[i] = padded[1 : len(sequences[i])].copy()
    return [results[i] for i in range(len(sequences))]
