"""The reference: a frozen model whose log-probs a loss compares with."""

import contextlib
import hashlib
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tunix_like.batching.packing import MicroBatch
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts, sharding
from tunix_like.errors import OutOfMemory, require
from tunix_like.models import copies, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.language_model import LanguageModel
from tunix_like.training import scoring
from tunix_like.training.readouts import LogProbs, Outputs
from tunix_like.training.trainer import Trainer


def check_reference(trained: LanguageModel, reference: LanguageModel | None) -> None:
    if reference is None:
        return
    require(
        not reference.shares_variables_with(trained),
        "The reference is the very model being trained, so it would move with it. "
        "Leave it out to use a frozen copy.",
    )
    require(
        reference.vocab_size == trained.vocab_size or _lacks_only_new_tokens(reference, trained),
        "The reference and the trained model have vocabularies of different sizes.",
    )


def reference_model(trainer: Trainer, given: LanguageModel | None) -> LanguageModel:
    """Returns the given reference in the compute type, or else the trained model as it is now."""
    check_reference(trainer.model, given)
    if given is None:
        return trainer.frozen_copy()
    if isinstance(given, Decoder) and given.vocab_size != trainer.model.vocab_size:
        given = given.shallow_copy()
        vocabulary.grow(given, trainer.model.source.tokenizer, trainer.model.vocab_size)
    return copies.frozen(given)


def _lacks_only_new_tokens(reference: LanguageModel, trained: LanguageModel) -> bool:
    """Returns whether the reference is short of just the rows that the trained model has gained."""
    if not (isinstance(reference, Decoder) and isinstance(trained, Decoder)):
        return False
    if reference.vocab_size > trained.vocab_size:
        return False
    added = trained.source.tokenizer.added_tokens_decoder
    return all(i in added for i in range(reference.vocab_size, trained.vocab_size))


class Reference:
    """Scores sequences with a frozen model."""

    def __init__(self, model: LanguageModel, config: TrainingConfig) -> None:
        self.model = model
        self._planner = Planner(config)
        self._known_totals: dict[bytes, float] = {}

    def log_probs(self, sequences: Sequences, temperature: float = 1.0) -> Float[np.ndarray, "b t"]:
        readout = LogProbs(temperature)
        return scoring.score(self.model, self._planner, sequences, readout)["log_probs"]

    def log_probs_before_step(
        self, trainer: Trainer, sequences: Sequences, temperature: float
    ) -> Float[np.ndarray, "b t"]:
        """Scores sequences that `trainer` is about to train on, and packs them once for both."""
        if not _can_share_plans(self.model, trainer.model):
            return self.log_probs(sequences, temperature)
        readout = LogProbs(temperature)
        chunks: list[Outputs] = []

        def launch(micro_batch: MicroBatch) -> None:
            chunks.extend(scoring.launch(self.model, micro_batch, readout))

        # If this runs out of memory, the reference's own planner takes over.
        recoverable = () if hosts.is_multi_host() else (OutOfMemory,)
        with contextlib.suppress(*recoverable), sharding.using(self.model.mesh):
            plan = trainer.plan_ahead(sequences, launch)
            return scoring.collect(plan, readout, chunks)["log_probs"]
        return self.log_probs(sequences, temperature)

    def totals(self, sequences: Sequences) -> Float[np.ndarray, " b"]:
        """Returns each sequence's summed log-probs. It is computed once, in its first epoch."""
        keys = list(map(_digest, sequences.token_ids, sequences.mask))
        is_new = np.array([key not in self._known_totals for key in keys])
        if is_new.any():
            totals = self.log_probs(replace(sequences, mask=sequences.mask & is_new[:, None])).sum(
                1
            )
            self._known_totals |= {keys[i]: float(totals[i]) for i in np.flatnonzero(is_new)}
        return np.array([self._known_totals[key] for key in keys], np.float32)


def _can_share_plans(a: LanguageModel, b: LanguageModel) -> bool:
    if not (isinstance(a, Decoder) and isinstance(b, Decoder)):
        return False
    return a.mesh == b.mesh and a.spec == b.spec


def _digest(token_ids: np.ndarray, mask: np.ndarray) -> bytes:
    """Identifies a sequence and its targets, whatever padding follows them."""
    targets = np.flatnonzero(mask)
    content = token_ids[: targets[-1] + 1].tobytes() + targets.tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()
