"""Training a reward model."""

import math

from flax import nnx
from jaxtyping import Array, Float

from tunix_like.config.supervised import RewardConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import UserError
from tunix_like.learners.supervised import EncodedRow, SupervisedBatch, SupervisedLearner
from tunix_like.models import score_head
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.objectives import preference
from tunix_like.training.objective import LossResult
from tunix_like.training.readouts import Scores
from tunix_like.training.reward_model import for_scalar_head


class RewardLearner(SupervisedLearner):
    """Minimises the Bradley-Terry loss on pairs.

    It gives `model` a scalar head, in place, so the model then exports as a classifier.
    """

    config_class = RewardConfig
    default_learning_rate = 1e-5

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: RewardConfig | None = None,
        training_config: TrainingConfig | None = None,
    ) -> None:
        score_head.attach(model, tokenizer.pad_token_id)
        super().__init__(model, tokenizer, algo_config, training_config)

    def compute_loss(self, scores: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        """In place of log-probs, each sequence has its score at the one place in the mask."""
        totals = scores.sum(1)
        return preference.bradley_terry(
            chosen=totals[0::2],
            rejected=totals[1::2],
            margin=batch.labels[0::2],
            center_coef=self.algo_config.center_coef,
        )

    def _encode(self, row: LocatedRow) -> EncodedRow:
        try:
            margin = float(row.get("margin") or 0)
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise UserError(f"'margin' must be a number, but is {row['margin']!r:.40}.")
        examples = [
            for_scalar_head(self.trainer.model, self.examples.codec, row, answer)
            for answer in self.examples.pair(row)
        ]
        return EncodedRow(examples, labels=[margin, margin])

    def _readout(self, with_entropy: bool) -> Scores:
        return Scores()
