"""Learning from pairs (DPO and its relatives), and from answers marked good or bad (KTO)."""

from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.batching.sequences import Sequences
from tunix_like.config.supervised import DPOConfig, KTOConfig, PreferenceConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import require
from tunix_like.learners.supervised import EncodedRow, SupervisedBatch, SupervisedLearner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.own_model import as_language_model
from tunix_like.objectives import preference, reduce
from tunix_like.objectives.pairs import PairLoss
from tunix_like.training.objective import LossResult
from tunix_like.training.readouts import LogProbs
from tunix_like.training.reference import Reference, reference_model


class DPOLearner(SupervisedLearner):
    """Minimises any registered preference loss on `prompt`, `chosen` and `rejected`.

    The `reference` defaults to the model as it is now. None is built for a loss that reads none.
    """

    config_class = DPOConfig
    default_learning_rate = 1e-6

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: PreferenceConfig | None = None,
        training_config: TrainingConfig | None = None,
        *,
        reference: nnx.Module | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.pair_loss = PairLoss(self.algo_config)
        if self.pair_loss.needs_reference:
            self.reference = _reference(self, reference)
        require(
            self.reference or reference is None,
            f"The reference would have no effect: the loss {self.name!r} does not read one. "
            "Leave it out.",
        )

    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        return self.pair_loss(log_probs, batch.response_mask, batch.ref_log_probs)

    def _encode(self, row: LocatedRow) -> EncodedRow:
        return EncodedRow(self.examples.pair(row))

    def _registered_loss(self) -> Any:
        return self.pair_loss.function

    def _apply_algo_config(self) -> None:
        self.pair_loss = PairLoss(self.algo_config)
        super()._apply_algo_config()

    def _user_code(self) -> dict[str, Any]:
        return super()._user_code() | {"preference loss": self.pair_loss.function}


class KTOLearner(SupervisedLearner):
    """Minimises KTO's loss on `prompt`, `completion` and a true or false `label`.

    A row with a pair counts as one answer of each kind.
    """

    config_class = KTOConfig
    default_learning_rate = 1e-6
    reference: Reference

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: KTOConfig | None = None,
        training_config: TrainingConfig | None = None,
        *,
        reference: nnx.Module | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.reference = _reference(self, reference)

    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        config = self.algo_config
        totals = reduce.sequence_sums(log_probs, batch.response_mask)
        return preference.kto(
            log_ratios=totals - batch.ref_log_probs[:, 0],
            desirable=batch.labels > 0,
            mismatched_log_ratio=batch.mismatched_log_ratio,
            beta=config.beta,
            desirable_weight=config.desirable_weight,
            undesirable_weight=config.undesirable_weight,
        )

    def _encode(self, row: LocatedRow) -> EncodedRow:
        labelled = self.examples.labelled(row)
        return EncodedRow([example for example, _ in labelled], [label for _, label in labelled])

    def _add_model_outputs(self, batch: SupervisedBatch, metrics: MetricsBuffer) -> None:
        super()._add_model_outputs(batch, metrics)
        batch.mismatched_log_ratio = np.float32(0)
        has_several_prompts = len(np.unique(batch.group_ids)) > 1
        if has_several_prompts:
            with metrics.phase("reference"):
                mismatched = _with_other_answers(batch.sequences())
                log_probs = self.trainer.score(mismatched, LogProbs())["log_probs"]
                log_ratios = log_probs - self.reference.log_probs(mismatched)
                batch.mismatched_log_ratio = log_ratios.sum(1).mean()


def _reference(learner: SupervisedLearner, given: nnx.Module | None) -> Reference:
    trainer = learner.trainer
    model = None if given is None else as_language_model(given, learner.tokenizer, trainer.mesh)
    return Reference(reference_model(trainer, model), learner.training_config)


def _with_other_answers(sequences: Sequences) -> Sequences:
    """Returns each prompt, followed by the answer from half a batch away."""
    prompts = []
    answers = []
    for ids, mask in zip(sequences.token_ids, sequences.mask, strict=True):
        targets = np.flatnonzero(mask)
        prompts.append(ids[: targets[0]])
        answers.append(ids[targets[0] : targets[-1] + 1])
    half = len(answers) // 2
    pairs = zip(prompts, answers[half:] + answers[:half], strict=True)
    return Sequences.of(
        [[Example.from_prompt_and_answer(prompt, answer)] for prompt, answer in pairs]
    )
