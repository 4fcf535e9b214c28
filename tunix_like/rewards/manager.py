"""Reward managers, which turn several reward functions into one reward a completion."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.data.chat.codec import Prompt
from tunix_like.errors import UserError, require
from tunix_like.registry import register_reward_manager
from tunix_like.rewards import functions, results, user_code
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
    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any
    ) -> dict[str, Any]:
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
        return {
            f"rewards/{name}": (scores[~np.isnan(scores)], np.mean)
            for name, scores in zip(self._function_names(), rewards.T, strict=False)
        }

    def _function_names(self) -> list[str]:
        """A name that is taken already gets its function's number."""
        names: list[str] = []
        for number, fn in enumerate(self.reward_fns, 1):
            name = functions.name_of(fn)
            names.append(f"{name}_{number}" if name in names else name)
        return names


@register_reward_manager("sequence-level")
class SequenceRewardManager(AbstractRewardManager):
    """The weighted sum of the functions that scored a completion. It is unscored only if none of them did."""

    def __init__(self, reward_fns: Sequence[RewardFn | str], algo_config: AlgorithmConfig) -> None:
        super().__init__(reward_fns, algo_config)
        count, weights = len(self.reward_fns), algo_config.reward_weights
        self.weights = np.ones(count) if weights is None else np.asarray(weights, np.float64)
        require(
            len(self.weights) == count,
            f"There are {len(self.weights)} reward_weights for {count} reward functions.",
        )

    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any
    ) -> dict[str, Any]:
        all_scores = functions.score(
            self.reward_fns, {**kwargs, "prompts": prompts, "completions": completions}
        )
        unweighted = np.stack([scores.totals for scores in all_scores], 1)
        weighted = unweighted * self.weights
        token_rewards: list[Any] = [None] * len(completions)
        rank_last: set[int] = set()
        for weight, column, scores in zip(self.weights, weighted.T, all_scores, strict=True):
            for i, values in scores.tokens.items():
                token_rewards[i] = weight * values + (
                    0 if token_rewards[i] is None else token_rewards[i]
                )
            if scores.failures and scores.failures.rank_last and weight:
                # Under a negative weight, the lowest score would be the best.
                failed = scores.failures.indices
                column[failed] = np.nanmin(np.delete(column, failed), initial=0)
                rank_last.update(failed)
        total = np.where(np.isnan(weighted).all(1), np.nan, np.nansum(weighted, 1))
        metrics = self._counts(all_scores) | self._prepare_log_metrics(
            prompts, completions, unweighted, total.copy()
        )
        return {
            "rewards": total,
            "token_rewards": token_rewards,
            "log_metrics": metrics,
            "rank_last": sorted(rank_last),
        }

    def _counts(self, all_scores: Sequence[results.Scores]) -> LogMetrics:
        """How many completions each function left unscored, or did not finish."""
        counts: LogMetrics = {}
        for name, scores in zip(self._function_names(), all_scores, strict=True):
            counts[f"unscored/{name}"] = np.isnan(scores.totals), np.sum
            if scores.failures:
                counts[f"timed_out/{name}"] = len(scores.failures.timed_out), np.sum
                counts[f"crashed/{name}"] = len(scores.failures.crashed), np.sum
        return counts


@dataclass
class BatchRewards:
    """What a reward manager returned for a batch of completions, after it was checked."""

    rewards: list[float | None]
    token_rewards: list[np.ndarray | None]
    log_metrics: LogMetrics = field(default_factory=dict)
    rank_last: Sequence[int] = ()  # the completions that must do no better than their siblings


def call_manager(manager: AbstractRewardManager, columns: Mapping[str, Any]) -> BatchRewards:
    """Calls a manager, which may be a user's, with `prompts`, `completions`, `completion_ids` and other columns."""
    culprit = f"The reward manager {type(manager).__name__}"
    if user_code.is_built_in(manager):
        result = manager(**columns)
    else:
        own = functions.copied_columns(columns)
        result = user_code.call(
            culprit, lambda: manager(own.pop("prompts"), own.pop("completions"), **own)
        )
    require(
        isinstance(result, dict) and "rewards" in result,
        f"{culprit} must return a dict with 'rewards'.",
    )

    lengths = [len(ids) for ids in columns["completion_ids"]]
    rewards = results.as_list(result["rewards"], len(lengths), culprit)
    return BatchRewards(
        rewards=[
            None if _is_nan(reward) else results.as_reward(reward, culprit) for reward in rewards
        ],
        token_rewards=_checked_token_rewards(result.get("token_rewards"), lengths, culprit),
        log_metrics=_checked_log_metrics(result.get("log_metrics") or {}, culprit),
        rank_last=result.get("rank_last", ()),
    )


def _is_nan(value: Any) -> bool:
    number = results.as_number(value)
    return number is not None and math.isnan(number)


def _checked_token_rewards(
    given: Any, lengths: Sequence[int], culprit: str
) -> list[np.ndarray | None]:
    checked: list[np.ndarray | None] = [None] * len(lengths)
    if given is None:
        return checked
    for i, value in enumerate(
        results.as_list(given, len(lengths), f"{culprit}, in 'token_rewards',")
    ):
        if value is None:
            continue
        checked[i] = results.as_token_rewards(value, lengths[i])
        if checked[i] is None:
            raise UserError(
                f"{culprit} gave completion {i + 1} the token_rewards {results.brief(value)}. "
                f"Give a finite number for each of its {lengths[i]} tokens, or None."
            )
    return checked


def _checked_log_metrics(given: Any, culprit: str) -> LogMetrics:
    if not isinstance(given, Mapping):
        raise UserError(f"{culprit} must give a dict as 'log_metrics', not {results.brief(given)}.")
    checked: LogMetrics = {}
    for name, entry in given.items():
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[1])
        if not (isinstance(name, str) and is_pair):
            raise UserError(
                f"{culprit} must log each name with (values, reducer), but {name!r} has {results.brief(entry)}."
            )
        values, reducer = entry
        checked[user_code.well_formed(name)] = _checked_metric(
            values, reducer, f"{culprit}, in its metric {name!r},"
        )
    return checked


def _checked_metric(
    values: Any, reducer: Callable[[np.ndarray], Any], culprit: str
) -> tuple[np.ndarray, Any]:
    """The reducer runs after the update, where a failure would lose the step, so it is tried once beforehand."""

    def reduce(all_values: np.ndarray) -> float:
        with user_code.blaming(culprit):
            return float(reducer(all_values.copy()))

    with user_code.blaming(culprit):
        array = np.atleast_1d(results.as_plain(values))
    if len(array):
        reduce(array)
    return array, reduce
