"""Advantage estimators. They run on the host, in float64.

A reward of NaN means that the completion was not scored. It gets no advantage, and does not count
in its group's mean.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tunix_like.config.rl import AlgorithmConfig, ppo_setting
from tunix_like.registry import register_advantage_estimator

PerSequence = Float[np.ndarray, " b"]
PerToken = Float[np.ndarray, "b t"]
Mask = Bool[np.ndarray, "b t"]
GroupIds = Int[np.ndarray, " b"]


class _GroupStatistics(NamedTuple):
    """Each field has a value for each sequence, which describes it or its group."""

    deviation: PerSequence  # It is exactly 0 where a group's rewards are all equal.
    size: PerSequence  # The number of scored sequences.
    std: PerSequence  # It has Bessel's correction.


def _group_statistics(rewards: PerSequence, group_ids: GroupIds) -> _GroupStatistics:
    rewards = np.asarray(rewards, np.float64)
    _, groups = np.unique(group_ids, return_inverse=True)
    is_scored = ~np.isnan(rewards)

    def group_sum(values: PerSequence) -> PerSequence:
        return np.bincount(groups, np.where(is_scored, values, 0))[groups]

    # Measured from the group's best, equal rewards are exactly 0, and so is their mean.
    best = np.full(groups.max() + 1, -np.inf)
    np.fmax.at(best, groups, rewards)
    shifted = rewards - best[groups]
    size = group_sum(np.ones_like(rewards))
    deviation = np.where(is_scored, shifted - group_sum(shifted) / np.maximum(size, 1), 0)
    std = np.sqrt(group_sum(deviation**2) / np.maximum(size - 1, 1))
    return _GroupStatistics(deviation, size, std)


@register_advantage_estimator("grpo")
def group_normalized(
    rewards: PerSequence, group_ids: GroupIds, eps: float = 1e-4, **_: object
) -> PerSequence:
    """Returns (reward - group mean) / (group std + eps). Shao et al. 2024, arXiv:2402.03300."""
    group = _group_statistics(rewards, group_ids)
    return group.deviation / (group.std + eps)


@register_advantage_estimator("drgrpo")
def group_centered(rewards: PerSequence, group_ids: GroupIds, **_: object) -> PerSequence:
    """Returns reward - group mean. Liu et al. 2025, arXiv:2503.20783."""
    return _group_statistics(rewards, group_ids).deviation


@register_advantage_estimator("rloo")
def leave_one_out(rewards: PerSequence, group_ids: GroupIds, **_: object) -> PerSequence:
    """Returns reward - the mean of the others in its group. Ahmadian et al., arXiv:2402.14740."""
    group = _group_statistics(rewards, group_ids)
    return group.deviation * group.size / np.maximum(group.size - 1, 1)


@register_advantage_estimator("reinforce")
def with_baseline(rewards: PerSequence, config: AlgorithmConfig, **_: object) -> PerSequence:
    """Returns reward - the batch's mean or, without a baseline, the reward itself.

    A batch of one reward has no baseline, since that would cancel it.
    """
    if getattr(config, "baseline", "batch_mean") == "none" or len(rewards) == 1:
        return np.nan_to_num(rewards)
    return _group_statistics(rewards, np.zeros(len(rewards), int)).deviation


@register_advantage_estimator("gae")
def from_critic(
    returns: PerToken, values: PerToken, response_mask: Mask, config: AlgorithmConfig, **_: object
) -> PerToken:
    """Returns the critic's targets less its values, which is `gae`, and whitens it if asked."""
    advantages = returns - values
    if ppo_setting(config, "whiten_advantages"):
        return whiten(advantages, response_mask)
    return advantages


def gae(
    token_rewards: PerToken, values: PerToken, mask: Mask, gamma: float, lam: float
) -> PerToken:
    """Returns generalised advantage estimates (Schulman et al. 2015, arXiv:1506.02438).

    They are A = r + gamma V' - V + gamma lam A', where ' is the sequence's next token in the mask.
    With U = V + lam A, that is the linear recurrence U = (1 - lam) V + lam r + gamma lam U', which
    is solved in log(T) steps by doubling. It takes NumPy or JAX arrays.
    """
    xp = values.__array_namespace__()

    def later(x: PerToken, distance: int) -> PerToken:
        return xp.pad(x[:, distance:], ((0, 0), (0, distance)))

    # Outside the mask, U is passed on unchanged.
    total = xp.where(mask, (1 - lam) * values + lam * token_rewards, 0)
    factor = xp.where(mask, gamma * lam, 1)
    distance = 1
    while distance < mask.shape[1]:
        total = total + factor * later(total, distance)
        factor = factor * later(factor, distance)
        distance *= 2
    return xp.where(mask, token_rewards + gamma * later(total, 1) - values, 0)


def whiten(values: PerToken, mask: Mask) -> PerToken:
    """Returns the values with zero mean and unit variance over the mask."""
    inside = values[mask]
    if inside.size <= 1:
        return values
    return np.where(mask, (values - inside.mean()) / np.sqrt(inside.var(ddof=1) + 1e-8), 0)


def overlong_penalty(
    lengths: PerSequence, max_length: int, buffer: int, factor: float
) -> PerSequence:
    """Returns a penalty that falls from 0 to -factor over the last `buffer` tokens allowed.

    Yu et al. 2025, arXiv:2503.14476.
    """
    return -factor * np.clip((lengths - (max_length - buffer)) / buffer, 0, 1)
