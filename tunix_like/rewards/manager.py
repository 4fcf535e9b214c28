"""Reward managers, which combine several reward functions into one reward for each completion."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.data.chat.codec import Prompt
from tunix_like.errors import UserError, require
from tunix_like.registry import is_built_in, register_reward_manager
from tunix_like.rewards import functions, results, user_code
from tunix_like.rewards.functions import RewardFn
from tunix_like.rewards.results import TokenRewards

# A reducer gets a metric's values of a whole step or evaluation. It is not called without any.
Reducer = Callable[[np.ndarray], Any]
# Each metric's name, with its values for one batch and its reducer.
LogMetrics = dict[str, tuple[Any, Reducer]]
ScoreMatrix = Float[np.ndarray, "completions functions"]
# Each reward function's name, with its score of each completion, or None where it gave none.
ScoreLists = dict[str, list[float | None]]


class AbstractRewardManager(abc.ABC):
    """The base class of reward managers. A subclass defines `__call__`.

    Args:
        reward_fns: Reward functions, or names that `scorer` takes.
        algo_config: The algorithm's config, which may have fields for the manager.
    """

    def __init__(self, reward_fns: Sequence[RewardFn | str], algo_config: AlgorithmConfig) -> None:
        self.reward_fns = [functions.scorer(fn) for fn in reward_fns]
        self.algo_config = algo_config

    @property
    def can_score(self) -> bool:
        """Whether the manager gives rewards. A user's own may do so without any function."""
        return bool(self.reward_fns) or type(self) is not SequenceRewardManager

    @abc.abstractmethod
    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any
    ) -> dict[str, Any]:
        """Scores a batch of completions. `kwargs` holds the other columns.

        Returns:
            A dict with these entries, of which only the first is required:

            - "rewards": Each completion's reward, or NaN or None if it is unscored.
            - "log_metrics": For each metric's name, a pair of its values and their reducer.
            - "token_rewards": For each completion None, or the part of its reward that each of its
              tokens earned.
            - "scores": For each reward function's name, its unweighted score of each completion,
              or NaN or None where it gave none.
        """

    def _prepare_log_metrics(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        rewards: ScoreMatrix | Sequence[ArrayLike | Sequence[float | None]],
        sum_rewards: Float[np.ndarray, " completions"],
    ) -> LogMetrics:
        """Returns the metrics to log: the mean of each function's unweighted scores.

        Args:
            prompts: The prompt of each completion.
            completions: The texts that were scored.
            rewards: The unweighted scores, with NaN (or in a list, None) where there is none. An
                array is [completions, functions]. A list or tuple is the other way round: it holds
                one list or array for each function. The type alone says which is meant.
            sum_rewards: Each completion's total reward.
        """
        names = self._function_names()
        scores_by_function = _scores_by_function(rewards, len(completions), len(names))
        metrics: LogMetrics = {}
        # A user's manager may add terms of its own, which have no name and are not logged.
        for name, scores in zip(names, scores_by_function, strict=False):
            metrics[f"rewards/{name}"] = (scores[~np.isnan(scores)], np.mean)
        return metrics

    def _function_names(self) -> list[str]:
        """Returns a unique name for each function. A repeated name gets its function's number."""
        names: list[str] = []
        for number, fn in enumerate(self.reward_fns, start=1):
            name = functions.name_of(fn)
            while name in names:
                name = f"{name}_{number}"
            names.append(name)
        return names


def _scores_by_function(
    rewards: ScoreMatrix | Sequence[object], num_completions: int, num_functions: int
) -> Float[np.ndarray, "functions completions"]:
    """Brings both forms of the `rewards` of `_prepare_log_metrics` into one.

    The form is never guessed from the shape, which says nothing when the two numbers are equal.
    """
    if isinstance(rewards, Sequence):
        scores = []
        for number, values in enumerate(rewards, start=1):
            culprit = f"Reward function {number}, in the list given to _prepare_log_metrics,"
            scores.append(results.as_rewards(values, num_completions, culprit))
        return np.array(scores, np.float64)  # None becomes NaN

    shape = tuple(rewards.shape)
    if num_functions != num_completions and shape == (num_functions, num_completions):
        raise UserError(
            "_prepare_log_metrics takes an array of shape [completions, functions], but got one of "
            f"shape {shape}. Transpose it, or give a list with each function's scores."
        )
    return rewards.T


@register_reward_manager("sequence-level")
class SequenceRewardManager(AbstractRewardManager):
    """Rewards a completion with the weighted sum of the scores that the functions gave it.

    The weights are `algo_config.reward_weights`. A completion is unscored only if no function
    scored it.
    """

    def __init__(self, reward_fns: Sequence[RewardFn | str], algo_config: AlgorithmConfig) -> None:
        super().__init__(reward_fns, algo_config)
        num_functions = len(self.reward_fns)
        if algo_config.reward_weights is None:
            self.weights = np.ones(num_functions)
        else:
            self.weights = np.asarray(algo_config.reward_weights, np.float64)
        require(
            len(self.weights) == num_functions,
            f"There are {len(self.weights)} reward_weights for {num_functions} reward functions.",
        )

    def __call__(
        self, prompts: Sequence[Prompt], completions: Sequence[str], **kwargs: Any
    ) -> dict[str, Any]:
        """Returns all the entries that the base class lists, and "rank_last" for `BatchRewards`."""
        columns = {**kwargs, "prompts": prompts, "completions": completions}
        all_scores = functions.call_all(self.reward_fns, columns)
        scores_by_name = dict(zip(self._function_names(), all_scores, strict=True))

        # Both are [completions, functions].
        unweighted = np.stack([scores.totals for scores in all_scores], axis=1)
        weighted = unweighted * self.weights
        rank_last = self._lower_failures(weighted, all_scores)
        is_unscored = np.isnan(weighted).all(axis=1)
        rewards = np.where(is_unscored, np.nan, np.nansum(weighted, axis=1))

        log_metrics = _failure_counts(scores_by_name)
        # A subclass may edit what it is given here.
        log_metrics |= self._prepare_log_metrics(prompts, completions, unweighted, rewards.copy())
        return {
            "rewards": rewards,
            "token_rewards": self._weighted_token_rewards(all_scores, len(completions)),
            "log_metrics": log_metrics,
            "rank_last": rank_last,
            "scores": _unweighted_scores(scores_by_name),
        }

    def _lower_failures(
        self, weighted: ScoreMatrix, all_scores: Sequence[results.Scores]
    ) -> list[int]:
        """Gives each completion that hung or crashed its function's lowest weighted score, or 0.

        `Isolated` gave it the lowest unweighted score, which a negative weight would make the best.

        Returns:
            The indices of the completions whose entries in `weighted` were replaced.
        """
        lowered: set[int] = set()
        for function_index, scores in enumerate(all_scores):
            failures = scores.failures
            if failures is None or not failures.rank_last or self.weights[function_index] == 0:
                continue
            finished_scores = np.delete(weighted[:, function_index], failures.indices)
            weighted[failures.indices, function_index] = np.nanmin(finished_scores, initial=0)
            lowered.update(failures.indices)
        return sorted(lowered)

    def _weighted_token_rewards(
        self, all_scores: Sequence[results.Scores], num_completions: int
    ) -> list[TokenRewards | None]:
        """Returns each completion's weighted sum of rewards for tokens, or None if it got none."""
        sums: dict[int, TokenRewards] = {}
        for weight, scores in zip(self.weights, all_scores, strict=True):
            for index, token_rewards in scores.token_rewards.items():
                sums[index] = sums.get(index, 0) + weight * token_rewards
        return [sums.get(index) for index in range(num_completions)]


def _failure_counts(scores_by_name: Mapping[str, results.Scores]) -> LogMetrics:
    """Returns metrics of how many completions each function left unscored, or did not finish."""
    counts: LogMetrics = {}
    for name, scores in scores_by_name.items():
        counts[f"unscored/{name}"] = (np.isnan(scores.totals), np.sum)
        if scores.failures is not None:
            counts[f"timed_out/{name}"] = (len(scores.failures.timed_out), np.sum)
            counts[f"crashed/{name}"] = (len(scores.failures.crashed), np.sum)
    return counts


def _unweighted_scores(scores_by_name: Mapping[str, results.Scores]) -> ScoreLists:
    lists: ScoreLists = {}
    for name, scores in scores_by_name.items():
        lists[name] = [None if math.isnan(total) else total for total in scores.totals.tolist()]
    return lists


@dataclass
class BatchRewards:
    """What a reward manager returned for a batch of completions, after it was checked.

    Attributes:
        rewards: Each completion's reward, or None if it is unscored.
        token_rewards: For each completion None, or the part of its reward that each token earned.
        log_metrics: For each metric's name, its values and their reducer.
        rank_last: The indices of the completions whose scoring hung or crashed, which must do no
            better than their siblings.
        scores: For each reward function, in order and by its logged name, its unweighted score of
            each completion, or None where it gave none. It is empty if the manager reports none.
    """

    rewards: list[float | None]
    token_rewards: list[TokenRewards | None]
    log_metrics: LogMetrics = field(default_factory=dict)
    rank_last: Sequence[int] = ()
    scores: ScoreLists = field(default_factory=dict)


def call_manager(manager: AbstractRewardManager, columns: functions.Columns) -> BatchRewards:
    """Calls a manager, which may be a user's, and checks what it returns.

    Args:
        manager: The reward manager. A user's gets copies of the columns.
        columns: `prompts`, `completions`, `completion_ids`, and any others.
    """
    culprit = f"The reward manager {type(manager).__name__}"
    if is_built_in(manager):
        result = manager(**columns)
    else:
        # The first two are passed by position, since a user may have named them differently.
        copies = functions.copied_columns(columns)
        prompts = copies.pop("prompts")
        completions = copies.pop("completions")
        result = user_code.call(culprit, lambda: manager(prompts, completions, **copies))
    require(
        isinstance(result, dict) and "rewards" in result,
        f"{culprit} must return a dict with 'rewards'.",
    )

    lengths = [len(ids) for ids in columns["completion_ids"]]
    return BatchRewards(
        rewards=results.as_rewards(result["rewards"], len(lengths), culprit),
        token_rewards=_checked_token_rewards(result.get("token_rewards"), lengths, culprit),
        log_metrics=_checked_log_metrics(result.get("log_metrics") or {}, culprit),
        rank_last=result.get("rank_last", ()),
        scores=_checked_scores(result.get("scores"), len(lengths), culprit),
    )


def _checked_token_rewards(
    token_rewards: object, lengths: Sequence[int], culprit: str
) -> list[TokenRewards | None]:
    checked: list[TokenRewards | None] = [None] * len(lengths)
    if token_rewards is None:
        return checked
    values = results.as_list(token_rewards, len(lengths), f"{culprit}, in 'token_rewards',")
    for index, value in enumerate(values):
        if value is None:
            continue
        checked[index] = results.as_token_rewards(value, lengths[index])
        if checked[index] is None:
            raise UserError(
                f"{culprit} gave completion {index + 1} the token_rewards "
                f"{results.short_repr(value)}. "
                f"Give a finite number for each of its {lengths[index]} tokens, or None."
            )
    return checked


def _checked_scores(scores: object, count: int, culprit: str) -> ScoreLists:
    if scores is None:
        return {}
    if not isinstance(scores, Mapping) or not all(isinstance(name, str) for name in scores):
        raise UserError(
            f"{culprit} must give as 'scores' a dict from each reward function's name to its "
            f"scores, not {results.short_repr(scores)}."
        )
    checked = {}
    for name, values in scores.items():
        entry_culprit = f"{culprit}, in its scores of {name!r},"
        checked[user_code.without_surrogates(name)] = results.as_rewards(
            values, count, entry_culprit
        )
    return checked


def _checked_log_metrics(log_metrics: object, culprit: str) -> LogMetrics:
    if not isinstance(log_metrics, Mapping):
        raise UserError(
            f"{culprit} must give a dict as 'log_metrics', not {results.short_repr(log_metrics)}."
        )
    checked: LogMetrics = {}
    for name, entry in log_metrics.items():
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[1])
        if not (isinstance(name, str) and is_pair):
            raise UserError(
                f"{culprit} must log each name with (values, reducer), "
                f"but {name!r} has {results.short_repr(entry)}."
            )
        values, reducer = entry
        metric_culprit = f"{culprit}, in its metric {name!r},"
        checked[user_code.without_surrogates(name)] = _checked_metric(
            values, reducer, metric_culprit
        )
    return checked


def _checked_metric(values: object, reducer: Reducer, culprit: str) -> tuple[np.ndarray, Reducer]:
    """Returns a metric's values as an array, and a reducer whose failure names `culprit`."""

    def reduce(all_values: np.ndarray) -> float:
        with user_code.naming_failures(culprit):
            return float(reducer(all_values.copy()))

    with user_code.naming_failures(culprit):
        array = np.atleast_1d(results.as_plain(values))
    # The reducer runs after the update, where a failure would lose the step. So it is tried now.
    if len(array) > 0:
        reduce(array)
    return array, reduce
