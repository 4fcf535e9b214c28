"""Online DPO, IPO and SimPO."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from tunix_like.config.rl import OnlineDPOConfig, OnlinePreferenceConfig
from tunix_like.learners.rl import RLLearner
from tunix_like.objectives.pairs import PairLoss
from tunix_like.rl import losses, summary
from tunix_like.rl.batch import Array, RolloutBatch
from tunix_like.rl.graph import Graph, Node


class OnlineDPOLearner(RLLearner):
    """Any registered preference loss on the best and the worst of each group. A tie gives no pair."""

    config_class = OnlineDPOConfig
    config_base = OnlinePreferenceConfig

    @functools.cached_property
    def pair_loss(self) -> PairLoss:
        return PairLoss(self.algo_config)

    def flatten(self, graph: Graph) -> list[Node]:
        """Each pair's chosen step, and then its rejected one."""
        scored = [
            [step for step in group if step.total_reward is not None] for group in graph.groups()
        ]
        return [
            pick(group, key=_reward)
            for group in scored
            if summary.informative(group)
            for pick in (max, min)
        ]

    def compute_advantages(self, batch: RolloutBatch) -> Array:
        return np.resize([1, -1], len(batch.rewards))

    def compute_loss(
        self, new_log_probs: Array, batch: RolloutBatch, advantages: Array
    ) -> losses.Result:
        reference = None if batch.ref_log_probs is None else batch.ref_log_probs.sum(1)
        pairs = jnp.arange(len(new_log_probs)).reshape(-1, 2)
        values, metrics = self.pair_loss(new_log_probs, batch.response_mask, reference, pairs)
        return values.mean(), metrics

    def _apply_algo_config(self) -> None:
        self.pair_loss = PairLoss(self.algo_config)
        super()._apply_algo_config()

    def _code(self) -> dict[str, Any]:
        return super()._code() | {"preference loss": self.pair_loss.function}

    @property
    def _needs_reference(self) -> bool:
        return self.pair_loss.needs_reference

    @property
    def _built_in_loss(self) -> bool:
        return type(self).compute_loss is OnlineDPOLearner.compute_loss


def _reward(step: Node) -> float:
    return step.total_reward or 0.0
