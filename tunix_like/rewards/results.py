"""Checks the rewards and metrics that users' code returns, and turns them into plain numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunix_like.errors import UserError


@dataclass
class Failures:
    """The completions, by index, that a function in worker processes did not finish."""

    timed_out: list[int] = field(default_factory=list)
    crashed: list[int] = field(default_factory=list)
    rank_last: bool = (
        False  # whether they must do no better than the completions that were finished
    )

    @property
    def indices(self) -> list[int]:
        return self.timed_out + self.crashed


class ScoresWithFailures(list[Any]):
    """A reward function's list of scores, in which some may stand in for completions that it did not finish."""

    def __init__(self, scores: Sequence[Any], failures: Failures) -> None:
        super().__init__(scores)
        self.failures = failures


@dataclass
class Scores:
    """What one reward function gave a batch of completions."""

    totals: np.ndarray  # one for each completion, and NaN where it is unscored
    tokens: dict[int, np.ndarray]  # by index, for the completions that got a reward for each token
    failures: Failures | None = None


def brief(value: Any) -> str:
    """The start of a value's repr on one line, for a message."""
    return " ".join(repr(value).split())[:80]


def as_plain(value: Any) -> Any:
    """Turns an array or a scalar of NumPy, JAX, torch or pandas, of any dtype, into Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_number(value: Any) -> float | None:
    """Returns the value as a float, or None if it is not a single real number."""
    value = as_plain(value)
    if not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _as_finite(value: Any) -> float | None:
    number = as_number(value)
    return number if number is not None and math.isfinite(number) else None


def as_reward(value: Any, culprit: str) -> float | None:
    """Checks a single reward, for which None means that there is none."""
    reward = _as_finite(value)
    if reward is None and value is not None:
        raise UserError(f"{culprit} gave the reward {brief(value)}. Give a finite number, or None.")
    return reward


def as_list(result: Any, count: int, culprit: str) -> Sequence[Any]:
    """Checks that there is a value for each of `count` completions."""
    values = as_plain(result)
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != count:
        found = len(values) if is_list else brief(result)
        raise UserError(
            f"{culprit} must return {count} values, one a completion, but returned {found}."
        )
    return values


def as_token_rewards(value: Any, length: int | None) -> np.ndarray | None:
    """Returns the value as an array, or None if it is not a list of `length` finite numbers."""
    values = as_plain(value)
    if not isinstance(values, list | tuple) or len(values) != length:
        return None
    if not {float}.issuperset(map(type, values)):
        values = [as_number(one) for one in values]
    rewards = np.array(values, np.float64)  # None becomes NaN
    return rewards if np.isfinite(rewards).all() else None


def as_scores(
    result: Any, count: int, completion_ids: Sequence[Sequence[int]] | None, culprit: str
) -> Scores:
    """Checks what a reward function returned for `count` completions."""
    scores = Scores(
        np.full(count, np.nan),
        {},
        result.failures if isinstance(result, ScoresWithFailures) else None,
    )
    for i, value in enumerate(as_list(result, count, culprit)):
        if value is None:
            continue
        if (number := _as_finite(value)) is not None:
            scores.totals[i] = number
            continue
        token_rewards = as_token_rewards(value, len(completion_ids[i]) if completion_ids else None)
        if token_rewards is None:
            raise UserError(
                f"{culprit} returned {brief(value)} for completion {i + 1}. Return a finite number, "
                "one for each of its completion_ids, or None to leave it unscored."
            )
        scores.totals[i] = token_rewards.sum()
        scores.tokens[i] = token_rewards
    return scores
