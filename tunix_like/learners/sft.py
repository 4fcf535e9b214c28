"""Supervised fine-tuning."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from tunix_like import registry
from tunix_like.config.supervised import SFTConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import LocatedRow
from tunix_like.learners.supervised import EncodedRow, SupervisedBatch, SupervisedLearner
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.objectives.results import checked_loss
from tunix_like.rewards.functions import name_of
from tunix_like.training.objective import LossResult


class SFTLearner(SupervisedLearner):
    """Trains on the assistant's turns, on a completion, or on all of a plain text."""

    config_class = SFTConfig
    default_learning_rate = 2e-5

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: SFTConfig | None = None,
        training_config: TrainingConfig | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.loss_fn = registry.sft_losses[self.algo_config.loss_fn]

    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        """Calls the registered loss that `loss_fn` names. The default is the cross-entropy."""
        result = self.loss_fn(log_probs=log_probs, **batch.fields(), config=self.algo_config)
        return checked_loss(result, log_probs.shape, name_of(self.loss_fn))

    def _encode(self, row: LocatedRow) -> EncodedRow:
        return EncodedRow(self.examples.supervised(row))

    def _registered_loss(self) -> Any:
        return self.loss_fn

    def _user_code(self) -> dict[str, Any]:
        return super()._user_code() | {"SFT loss": self.loss_fn}

    def _evaluation_weight(self, batch: SupervisedBatch) -> float:
        return batch.response_mask.sum()
