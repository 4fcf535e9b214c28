"""Advantage estimators. They run on the host, in float64. A reward of NaN means "not scored", and earns 0."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tunix_like.errors import require
from tunix_like.registry import register_advantage_estimator

PerRow = Float[np.ndarray, " b"]
Tokens = Float[np.ndarray, "b t"]


class _Centered(NamedTuple):
    deviation: (
        PerRow  # from the mean of the row's group; exactly 0 where a group's rewards are equal
    )
    size: PerRow  # scored rows in the row's group
    std: PerRow  # with Bessel's correction


def _center(rewards: PerRow, group_ids: Int[np.ndarray, " b"]) -> _Centered:
    rewards, groups = np.asarray(rewards, np.float64), np.unique(group_ids, return_inverse=True)[1]
    scored = ~np.isnan(rewards)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, np.where(scored, values, 0))[groups]

    # Measured from the group's best, equal rewards are exactly 0, and so is their mean.
    best = np.full(groups.max() + 1, -np.inf)
    np.fmax.at(best, groups, rewards)
    shifted, count = rewards - best[groups], total(np.ones_like(rewards))
    deviation = np.where(scored, shifted - total(shifted) / np.maximum(count, 1), 0)
    return _Centered(deviation, count, np.sqrt(total(deviation**2) / np.maximum(count - 1, 1)))


@register_advantage_estimator("grpo")
def group_normalized(
    rewards: PerRow, group_ids: Int[np.ndarray, " b"], eps: float = 1e-4, **_: Any
) -> PerRow:
    """(reward - group mean) / (group std + eps). Shao et al. 2024, arXiv:2402.03300."""
    centered = _center(rewards, group_ids)
    return centered.deviation / (centered.std + eps)


@register_advantage_estimator("drgrpo")
def group_centered(rewards: PerRow, group_ids: Int[np.ndarray, " b"], **_: Any) -> PerRow:
    """reward - group mean. Liu et al. 2025, arXiv:2503.20783."""
    return _center(rewards, group_ids).deviation


@register_advantage_estimator("rloo")
def leave_one_out(rewards: PerRow, group_ids: Int[np.ndarray, " b"], **_: Any) -> PerRow:
    """reward - the mean of the others in its group. Ahmadian et al. 2024, arXiv:2402.14740."""
    centered = _center(rewards, group_ids)
    return centered.deviation * centered.size / np.maximum(centered.size - 1, 1)


@register_advantage_estimator("reinforce")
def with_baseline(rewards: PerRow, config: Any, **_: Any) -> PerRow:
    """reward - the batch's mean, or the reward itself. A lone reward has no baseline, which would cancel it."""
    if getattr(config, "baseline", "batch_mean") == "none" or len(rewards) == 1:
        return np.nan_to_num(rewards)
    return _center(rewards, np.zeros(len(rewards), int)).deviation


def gae(
    token_rewards: Tokens, values: Tokens, mask: Bool[np.ndarray, "b t"], gamma: float, lam: float
) -> Tokens:
    """A = r + gamma V' - V + gamma lam A', where ' is the row's next token in the mask. Schulman et al. 2015.

    With U = V + lam A, that is a linear recurrence, which is solved by doubling. It takes NumPy or JAX arrays.
    """
    xp = values.__array_namespace__()

    def later(x: Tokens, distance: int) -> Tokens:
        return xp.pad(x[:, distance:], ((0, 0), (0, distance)))

    ahead, carried = (
        xp.where(mask, (1 - lam) * values + lam * token_rewards, 0),
        xp.where(mask, gamma * lam, 1),
    )
    for power in range((mask.shape[1] - 1).bit_length()):
        ahead, carried = (
            ahead + carried * later(ahead, 2**power),
            carried * later(carried, 2**power),
        )
    return xp.where(mask, token_rewards + gamma * later(ahead, 1) - values, 0)


def whiten(values: Tokens, mask: Bool[np.ndarray, "b t"]) -> Tokens:
    """Zero mean and unit variance over the mask."""
    inside = values[mask]
    return (
        np.where(mask, (values - inside.mean()) / np.sqrt(inside.var(ddof=1) + 1e-8), 0)
        if inside.size > 1
        else values
    )


@register_advantage_estimator("gae")
def from_critic(
    returns: Tokens, values: Tokens, response_mask: Bool[np.ndarray, "b t"], config: Any, **_: Any
) -> Tokens:
    """The returns that GAE gave, less the critic's values."""
    require(values is not None, "The advantage estimator 'gae' needs a critic. Use PPOLearner.")
    return whiten(returns - values, response_mask) if config.whiten_advantages else returns - values


def overlong_penalty(lengths: PerRow, max_length: int, buffer: int, factor: float) -> PerRow:
    """Falls from 0 to -factor over the last `buffer` tokens before `max_length`. Yu et al. 2025, arXiv:2503.14476."""
    return -factor * np.clip((lengths - (max_length - buffer)) / buffer, 0, 1)
