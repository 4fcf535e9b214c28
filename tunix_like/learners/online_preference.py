"""Online DPO, IPO and SimPO."""

import numpy as np
from jaxtyping import Array

from tunix_like.config.rl import OnlineDPOConfig
from tunix_like.learners.rl import RLLearner
from tunix_like.objectives.pairs import PairLoss
from tunix_like.rl.batch import RolloutBatch
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.summary import rewards_differ
from tunix_like.training.objective import LossResult


class OnlineDPOLearner(RLLearner):
    """Minimises a preference loss on the best and the worst of each group. A tie gives no pair."""

    config_class = OnlineDPOConfig

    @property
    def needs_reference(self) -> bool:
        return PairLoss(self.algo_config).needs_reference

    def flatten(self, graph: Graph) -> list[Node]:
        """Returns each pair's chosen step, and then its rejected one."""
        steps = []
        for group in graph.groups():
            if rewards_differ(group):
                scored = [step for step in group if step.total_reward is not None]
                steps += [max(scored, key=_reward), min(scored, key=_reward)]
        return steps

    def compute_advantages(self, batch: RolloutBatch) -> np.ndarray:
        return np.resize([1, -1], len(batch.rewards))

    def compute_loss(
        self, new_log_probs: Array, batch: RolloutBatch, advantages: Array
    ) -> LossResult:
        return PairLoss(self.algo_config)(new_log_probs, batch.response_mask, batch.ref_log_probs)


def _reward(step: Node) -> float:
    return step.total_reward or 0.0
