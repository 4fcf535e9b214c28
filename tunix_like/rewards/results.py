"""Checks the rewards that users' code returns, and turns them into plain numbers.

In this module, `culprit` names that code at the start of an error message, as in "The reward
function polite".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from tunix_like.errors import UserError

TokenRewards = Float[np.ndarray, " tokens"]


@dataclass
class Failures:
    """The completions, by index, that a function in worker processes did not finish.

    Attributes:
        timed_out: Those that ran out of time.
        crashed: Those whose worker died.
        rank_last: Whether they must do no better than the completions that were finished.
    """

    timed_out: list[int] = field(default_factory=list)
    crashed: list[int] = field(default_factory=list)
    rank_last: bool = False

    @property
    def indices(self) -> list[int]:
        return self.timed_out + self.crashed


class ScoresWithFailures(list[Any]):
    """A reward function's list of scores, with stand-ins for the completions in `failures`."""

    def __init__(self, scores: Sequence[object], failures: Failures) -> None:
        super().__init__(scores)
        self.failures = failures


@dataclass
class Scores:
    """What one reward function gave a batch of completions.

    Attributes:
        totals: Each completion's score, or NaN if it is unscored. Rewards for tokens are summed.
        token_rewards: By index, the rewards of the completions that got one for each token.
        failures: The completions that were not finished, if the function ran in workers.
    """

    totals: Float[np.ndarray, " completions"]
    token_rewards: dict[int, TokenRewards]
    failures: Failures | None = None


def short_repr(value: object) -> str:
    """Returns the start of a value's repr on one line, for an error message."""
    return " ".join(repr(value).split())[:80]


def as_plain(value: object) -> Any:
    """Turns an array or a scalar of NumPy, JAX, torch or pandas into Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_number(value: object) -> float | None:
    """Returns the value as a float, or None if it is not a single real number."""
    plain = as_plain(value)
    if not hasattr(plain, "__float__"):  # `float` would also parse a text
        return None
    try:
        return float(plain)
    except (TypeError, ValueError, OverflowError):
        return None


def _as_finite(value: object) -> float | None:
    number = as_number(value)
    if number is None or not math.isfinite(number):
        return None
    return number


def as_reward(value: object, culprit: str) -> float | None:
    """Returns a single reward as a float, or None for None. Anything else is refused."""
    if value is None:
        return None
    reward = _as_finite(value)
    if reward is None:
        raise UserError(
            f"{culprit} gave the reward {short_repr(value)}. Give a finite number, or None."
        )
    return reward


def as_list(result: object, count: int, culprit: str) -> Sequence[Any]:
    """Returns `result` as a list or tuple, which must have a value for each of `count` items."""
    values = as_plain(result)
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != count:
        returned = len(values) if is_list else short_repr(result)
        raise UserError(
            f"{culprit} must return {count} values, one a completion, but returned {returned}."
        )
    return values


def as_rewards(result: object, count: int, culprit: str) -> list[float | None]:
    """Returns a manager's number for each of `count` completions, with None for None and NaN."""
    rewards: list[float | None] = []
    for value in as_list(result, count, culprit):
        number = as_number(value)
        is_nan = number is not None and math.isnan(number)
        rewards.append(None if is_nan else as_reward(value, culprit))
    return rewards


def as_token_rewards(value: object, length: int | None) -> TokenRewards | None:
    """Returns the value as an array, or None if it is not a list of `length` finite numbers."""
    values = as_plain(value)
    if not isinstance(values, list | tuple) or len(values) != length:
        return None
    # A list of plain floats is the common case, and needs no call for each token.
    all_are_floats = set(map(type, values)) <= {float}
    if not all_are_floats:
        values = [as_number(token_value) for token_value in values]
    rewards = np.array(values, np.float64)  # None becomes NaN
    return rewards if np.isfinite(rewards).all() else None


def as_scores(
    result: object, count: int, completion_ids: Sequence[Sequence[int]] | None, culprit: str
) -> Scores:
    """Checks what a reward function returned for `count` completions."""
    totals = np.full(count, np.nan)
    token_rewards: dict[int, TokenRewards] = {}
    for index, value in enumerate(as_list(result, count, culprit)):
        if value is None:
            continue
        number = _as_finite(value)
        if number is not None:
            totals[index] = number
            continue
        length = len(completion_ids[index]) if completion_ids else None
        rewards = as_token_rewards(value, length)
        if rewards is None:
            raise UserError(
                f"{culprit} returned {short_repr(value)} for completion {index + 1}. "
                "Return a finite "
                "number, one for each of its completion_ids, or None to leave it unscored."
            )
        totals[index] = rewards.sum()
        token_rewards[index] = rewards
    failures = result.failures if isinstance(result, ScoresWithFailures) else None
    return Scores(totals, token_rewards, failures)
