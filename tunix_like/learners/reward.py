"""Training a reward model."""

import math

from tunix_like.config.supervised import RewardConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import UserError
from tunix_like.learners.supervised import SupervisedLearner
from tunix_like.models import score_head
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.objectives import preference
from tunix_like.rl.batch import Array
from tunix_like.training.readouts import Outputs, Scores
from tunix_like.training.reward_model import to_be_scored


class RewardLearner(SupervisedLearner):
    """The Bradley-Terry loss on pairs. It gives `model` a scalar head, in place, and so exports as a classifier."""

    name = method = "reward"
    config_class = RewardConfig
    default_learning_rate = 1e-5
    scalar_head = True

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        algo_config: RewardConfig | None = None,
        training_config: TrainingConfig | None = None,
    ) -> None:
        score_head.attach(model, tokenizer.pad_token_id)
        super().__init__(model, tokenizer, algo_config, training_config)

    @property
    def _readout(self) -> Scores:
        return Scores()

    def _encode(self, row: LocatedRow) -> tuple[list[Example], list]:
        try:
            margin = float(row.get("margin") or 0)
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise UserError(f"'margin' must be a number, but is {row['margin']!r:.40}.")
        return [
            to_be_scored(self.model, self.examples.codec, row, one)
            for one in self.examples.pair(row)
        ], [margin] * 2

    def _loss(self, outputs: Outputs, arrays: dict[str, Array]) -> tuple[Array, dict]:
        chosen, rejected = outputs["scores"].sum(1).reshape(-1, 2).T
        losses, metrics = preference.bradley_terry(
            chosen, rejected, arrays["extra"][::2], self.algo_config.center_coef
        )
        return losses.mean(), metrics
