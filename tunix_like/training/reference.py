"""A frozen model that scores sequences for a loss to compare with."""

import contextlib
import hashlib
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tunix_like.batching.packing import MicroBatch
from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts, sharding
from tunix_like.errors import OutOfMemory, require
from tunix_like.models.decoder import Decoder
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.training import scoring
from tunix_like.training.readouts import LogProbs
from tunix_like.training.trainer import Trainer


def check_reference(trained: Decoder, reference: Decoder | None) -> None:
    require(
        reference is not trained,
        "The reference is the very model being trained, so it would move with it. Leave it out to use a frozen copy.",
    )
    require(
        reference is None or reference.spec.vocab_size == trained.spec.vocab_size,
        "The reference and the trained model have vocabularies of different sizes.",
    )


def reference_weights(trained: Binding, reference: Decoder | None) -> Snapshot:
    """Without a `reference`, a copy of the trained weights as they now are. Frozen base weights are shared."""
    check_reference(trained.model, reference)
    return (
        trained.snapshot().frozen_copy()
        if reference is None
        else Binding(reference).for_inference()
    )


class Reference:
    def __init__(self, weights: Snapshot, config: TrainingConfig) -> None:
        self.weights, self.planner = weights, Planner(config)
        self._totals: dict[bytes, float] = {}

    def log_probs(self, sequences: Sequences, temperature: float = 1.0) -> Float[np.ndarray, "b t"]:
        return scoring.score(self.weights, self.planner, sequences, LogProbs(temperature))[
            "log_probs"
        ]

    def log_probs_for(
        self, trainer: Trainer, sequences: Sequences, temperature: float
    ) -> Float[np.ndarray, "b t"]:
        """As `log_probs`, for sequences that `trainer` is about to train on. They are packed once for both."""
        model, chunks = self.weights, []
        if model.mesh != trainer.mesh or model.spec != trainer.binding.model.spec:
            return self.log_probs(sequences, temperature)

        def launch(micro: MicroBatch) -> None:
            chunks.extend(scoring.launch(model, micro, LogProbs(temperature)))

        # If this runs out of memory, the reference's own planner takes over, and finds a plan that does not.
        recoverable = () if hosts.several() else (OutOfMemory,)
        with contextlib.suppress(*recoverable), sharding.using(model.mesh):
            return scoring.collect(trainer.plan_ahead(sequences, launch), chunks)["log_probs"]
        return self.log_probs(sequences, temperature)

    def totals(self, sequences: Sequences) -> Float[np.ndarray, " b"]:
        """Each row's summed log-probs. A row is computed once, however many epochs it comes in."""
        keys = [
            hashlib.blake2b(
                ids[: scored[-1] + 1].tobytes() + scored.tobytes(), digest_size=16
            ).digest()
            for ids, scored in zip(
                sequences.token_ids, map(np.flatnonzero, sequences.mask), strict=True
            )
        ]
        new = np.array([key not in self._totals for key in keys])
        if new.any():
            found = self.log_probs(replace(sequences, mask=sequences.mask & new[:, None])).sum(1)
            self._totals |= {keys[i]: float(found[i]) for i in np.flatnonzero(new)}
        return np.array([self._totals[key] for key in keys], np.float32)
