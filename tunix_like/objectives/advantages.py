"""Advantage estimators. They run on the host, in float64. A reward of NaN means "not scored", and earns 0."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tunix_like.registry import register_advantage_estimator

Rows = Float[np.ndarray, " b"]


class _Centered(NamedTuple):
    deviation: Rows  # from the mean of the row's group; exactly 0 where a group's rewards are equal
    size: Rows  # scored rows in the row's group
    std: Rows  # with Bessel's correction


def _center(rewards: Rows, group_ids: Int[np.ndarray, " b"]) -> _Centered:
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
def group_normalized(rewards: Rows, group_ids: Int[np.ndarray, " b"], eps: float = 1e-4, **_: Any) -> Rows:
    """(reward - group mean) / (group std + eps). Shao et al. 2024, arXiv:2402.03300."""
    centered = _center(rewards, group_ids)
    return centered.deviation / (centered.std + eps)
