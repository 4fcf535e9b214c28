"""Reward managers, which turn several reward functions into one reward a completion."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.data.chat import Prompt
from tunix_like.errors import require
from tunix_like.registry import register_reward_manager
from tunix_like.rewards import functions
from tunix_like.rewards.functions import RewardFn

# name: (values, reducer). The reducer gets the values of a whole step or evaluation, and is not called on none.
LogMetrics = dict[str, tuple[Any, Callable[[np.ndarray], Any]]]


class AbstractRewardManager(abc.ABC):
    def __init__(self, reward_fns: Sequence[RewardFn | str], algo_config: AlgorithmConfig) -> None:
        self.reward_fns = [functions.scorer(fn) for fn in reward_fns]
        self.algo_config = algo_config

    @property
    def can_score(self) -> bool:
        """A manager of your own may score without any function."""
        return bool(self.reward_fns) or type(self) is not SequenceRewardManager

    @abc.abstractmethod
    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any) -> dict[str, Any]:
        """Returns "rewards", one a completion and NaN where there is none, and "log_metrics".

        It may add "token_rewards": for each completion None, or the part of its reward that each token earned.
        """

    def _prepare_log_metrics(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        rewards: Float[np.ndarray, "completions functions"],
        sum_rewards: Float[np.ndarray, " completions"],
    ) -> LogMetrics:
        """The mean of each function's unweighted scores."""
        metrics: LogMetrics = {}
        for i, (fn, scores) in enumerate(zip(self.reward_fns, rewards.T, strict=False), 1):
            name = f"rewards/{functions.name_of(fn)}"
            metrics[f"{name}_{i}" if name in metrics else name] = scores[~np.isnan(scores)], np.mean
        return metrics


@register_reward_manager("sequence-level")
class SequenceRewardManager(AbstractRewardManager):
    """The weighted sum of the functions that scored a completion. It is unscored only if none of them did."""

    def __init__(self, reward_fns: Sequence[RewardFn | str], algo_config: AlgorithmConfig) -> None:
        super().__init__(reward_fns, algo_config)
        count, weights = len(self.reward_fns), algo_config.reward_weights
        self.weights = np.ones(count) if weights is None else np.asarray(weights, np.float64)
        require(
            len(self.weights) == count, f"There are {len(self.weights)} reward_weights for {count} reward functions."
        )

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any) -> dict[str, Any]:
        arguments = {**kwargs, "prompts": prompts, "completions": completions}
        results = [wait() for wait in [functions.start(fn, arguments) for fn in self.reward_fns]]
        scores = np.stack([result.totals for result in results], 1)
        total = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.weights, 1))
        tokens: list[Any] = [None] * len(total)
        for weight, result in zip(self.weights, results, strict=True):
            for i, values in result.tokens.items():
                tokens[i] = weight * values + (0 if tokens[i] is None else tokens[i])
        metrics = self._prepare_log_metrics(prompts, completions, scores, total)
        return {"rewards": total, "token_rewards": tokens, "log_metrics": metrics}
