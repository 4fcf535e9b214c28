"""Supervised fine-tuning."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from tunix_like import digests, registry
from tunix_like.config.checks import listed
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.supervised import SFTConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.errors import require
from tunix_like.learners import reward_fns as rewards
from tunix_like.learners.answer_scoring import AnswerScorer
from tunix_like.learners.base import LEAST_SAMPLING_BATCH
from tunix_like.learners.supervised import EncodedRow, SupervisedBatch, SupervisedLearner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.objectives.results import checked_loss
from tunix_like.rewards.functions import RewardFn, name_of
from tunix_like.training.objective import LossResult
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy, Readout, WithAccuracy


class SFTLearner(SupervisedLearner):
    """Trains on the assistant's turns, on a completion, or on all of a plain text.

    Args:
        reward_fns: Functions, or the names of scorers. Each evaluation then also scores the
            model's greedy answers. The gold is a row's `answer`, or else what it would train on.
        rollout_config: The limits of those answers.
    """

    config_class = SFTConfig
    default_learning_rate = 2e-5

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: SFTConfig | None = None,
        training_config: TrainingConfig | None = None,
        *,
        reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
        rollout_config: RolloutConfig | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.loss_fn = registry.sft_losses[self.algo_config.loss_fn]

        rollout_config = rollout_config or RolloutConfig()
        self._scorer: AnswerScorer | None = None
        if reward_fns := listed(reward_fns):
            variables = self.algo_config.chat_template_kwargs | rollout_config.chat_template_kwargs
            rollout_config = dataclasses.replace(rollout_config, chat_template_kwargs=variables)
            self._scorer = AnswerScorer(self.trainer, tokenizer, reward_fns, rollout_config)
        else:
            rollout_config.refuse_sampling_settings("without a reward, where nothing is sampled")

    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        """Calls the registered loss that `loss_fn` names. The default is the cross-entropy."""
        result = self.loss_fn(log_probs=log_probs, **batch.fields(), config=self.algo_config)
        return checked_loss(result, log_probs.shape, name_of(self.loss_fn))

    def _encode(self, row: LocatedRow) -> EncodedRow:
        return EncodedRow(self.examples.supervised(row))

    def _readout(self, with_entropy: bool) -> Readout:
        return WithAccuracy(LogProbsAndEntropy() if with_entropy else LogProbs())

    def _registered_loss(self) -> Any:
        return self.loss_fn

    def _user_code(self) -> dict[str, Any]:
        return super()._user_code() | {"SFT loss": self.loss_fn}

    def _evaluation_weight(self, batch: SupervisedBatch) -> float:
        return batch.response_mask.sum()

    # Scoring answers to the held-out rows.

    def _evaluate_rows(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> None:
        super()._evaluate_rows(rows, start, metrics)
        if self._scorer and (kept := list(filter(self._keeps, rows))):
            self._scorer.score(kept, metrics)

    def _check_held_out(self, held_out: Rows | None) -> None:
        require(
            held_out or not self._scorer,
            "SFT scores answers to held-out rows only. Give eval_rows (--eval_data or "
            "--eval_fraction), or leave out the reward.",
        )
        super()._check_held_out(held_out)

    def _check_held_out_rows(self, rows: Sequence[LocatedRow]) -> None:
        kept = list(filter(self._keeps, rows))
        if self._scorer:
            self._scorer.check(kept)

    @property
    def _eval_batch_size(self) -> int:
        return max(super()._eval_batch_size, LEAST_SAMPLING_BATCH if self._scorer else 1)

    @property
    def _columns_asked_for(self) -> Collection[str]:
        return rewards.columns_read(self._scorer.reward_fns) if self._scorer else ()

    def _shown_settings(self) -> dict[str, Any]:
        if not self._scorer:
            return {}
        names = [name_of(fn) for fn in self._scorer.reward_fns]
        return {"rewards": names, "max_tokens_to_generate": self._scorer.max_tokens_to_generate}

    def _evaluation_digest(self, held_out: Rows) -> int:
        rows = super()._evaluation_digest(held_out)
        if not self._scorer:
            return rows
        return digests.of_data([rows, rewards.digest(self._scorer.reward_fns)])
