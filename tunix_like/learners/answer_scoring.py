"""Scores a model's own answers to held-out rows, for a learner that otherwise samples nothing."""

from collections.abc import Sequence

from tunix_like.config import checks
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.rows import LocatedRow
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.rewards.functions import RewardFn
from tunix_like.rewards.manager import SequenceRewardManager
from tunix_like.rl import summary
from tunix_like.rl.cluster import RLCluster, Role
from tunix_like.rl.evaluation import with_gold_answer
from tunix_like.rl.rollouts import RolloutInputs, SingleTurn
from tunix_like.training.trainer import Trainer


class AnswerScorer:
    """Decodes one greedy answer for each row, and gives it to the reward functions."""

    def __init__(
        self,
        trainer: Trainer,
        tokenizer: Tokenizer,
        reward_fns: Sequence[RewardFn | str],
        config: RolloutConfig,
    ) -> None:
        checks.unread(config, ["top_k", "top_p"], "on held-out answers, which are greedy")
        if config.temperature:
            checks.unread(config, ["temperature"], "on held-out answers, which are greedy")
        manager = SequenceRewardManager(list(reward_fns), AlgorithmConfig())
        self.reward_fns = manager.reward_fns
        self.max_tokens_to_generate = config.max_tokens_to_generate
        self._trainer = trainer
        self._cluster = RLCluster(trainer.model, tokenizer)
        self._source = SingleTurn().attached(self._cluster, config, manager)

    def check(self, rows: Sequence[LocatedRow]) -> None:
        """Refuses rows that could not be answered or scored."""
        self._source.check([with_gold_answer(row) for row in rows])

    def score(self, rows: Sequence[LocatedRow], metrics: MetricsBuffer) -> None:
        """Adds the rewards of the current model's answers to `metrics`, and some as samples."""
        inputs = RolloutInputs(
            rows=[with_gold_answer(row) for row in rows],
            seeds=range(len(rows)),
            count=1,
            model=self._cluster.place(self._trainer.compute_copy(), Role.ROLLOUT),
            version=self._trainer.updates,
            metrics_buffer=metrics,
            greedy=True,
        )
        summary.describe(self._source.collect(inputs), metrics)
