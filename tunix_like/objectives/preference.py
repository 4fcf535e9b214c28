"""Losses on preferences. Log-probs are summed over each answer, and the result has one value a pair.

A loss that names no `ref_` argument is reference-free, and no reference is built for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Bool, Float

from tunix_like.registry import register_preference_loss_fn

Pairs = Float[Array, " pairs"]


def _per_token(total: Pairs, lengths: Pairs) -> Pairs:
    return total / jnp.maximum(lengths, 1)


@register_preference_loss_fn("dpo")
def dpo(
    chosen: Pairs,
    rejected: Pairs,
    ref_chosen: Pairs,
    ref_rejected: Pairs,
    beta: float,
    label_smoothing: float = 0.0,
    **_: Any,
) -> tuple[Pairs, dict[str, Pairs]]:
    """-(1 - e) log sigmoid(m) - e log sigmoid(-m), where m is beta times the chosen log-ratio less the rejected."""
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    return -(1 - label_smoothing) * log_sigmoid(margin) - label_smoothing * log_sigmoid(
        -margin
    ), _ranking(margin)


@register_preference_loss_fn("ipo")
def ipo(
    chosen: Pairs,
    rejected: Pairs,
    ref_chosen: Pairs,
    ref_rejected: Pairs,
    chosen_lengths: Pairs,
    rejected_lengths: Pairs,
    beta: float,
    length_normalize: bool = True,
    **_: Any,
) -> tuple[Pairs, dict[str, Pairs]]:
    """(h - 1 / (2 beta))^2, where h is the chosen log-ratio less the rejected."""
    better, worse = chosen - ref_chosen, rejected - ref_rejected
    if length_normalize:
        better, worse = _per_token(better, chosen_lengths), _per_token(worse, rejected_lengths)
    return (better - worse - 1 / (2 * beta)) ** 2, _ranking(beta * (better - worse))


@register_preference_loss_fn("simpo")
def simpo(
    chosen: Pairs,
    rejected: Pairs,
    chosen_lengths: Pairs,
    rejected_lengths: Pairs,
    beta: float,
    gamma: float = 0.5,
    **_: Any,
) -> tuple[Pairs, dict[str, Pairs]]:
    """-log sigmoid(beta (a - b) - gamma), where a and b are the mean log-probs of a token."""
    margin = beta * (_per_token(chosen, chosen_lengths) - _per_token(rejected, rejected_lengths))
    return -log_sigmoid(margin - gamma), _ranking(margin)


@register_preference_loss_fn("orpo")
def orpo(
    chosen: Pairs,
    rejected: Pairs,
    chosen_lengths: Pairs,
    rejected_lengths: Pairs,
    beta: float,
    **_: Any,
) -> tuple[Pairs, dict[str, Pairs]]:
    """-a - beta log sigmoid(logit(exp a) - logit(exp b)), where a and b are the mean log-probs of a token."""

    def log_odds(mean: Pairs) -> Pairs:
        return mean - jnp.log(
            -jnp.expm1(jnp.minimum(mean, -1e-7))
        )  # a certain answer has infinite odds

    better, worse = _per_token(chosen, chosen_lengths), _per_token(rejected, rejected_lengths)
    margin = log_odds(better) - log_odds(worse)
    return -better - beta * log_sigmoid(margin), _ranking(margin)


def bradley_terry(
    chosen: Pairs, rejected: Pairs, margin: Pairs | float, center_coef: float
) -> tuple[Pairs, dict[str, Pairs]]:
    """-log sigmoid(chosen - rejected - margin) + center_coef (chosen + rejected)^2, on a reward model's scores."""
    return -log_sigmoid(chosen - rejected - margin) + center_coef * (
        chosen + rejected
    ) ** 2, _ranking(chosen - rejected)


def kto(
    log_ratios: Float[Array, " b"],
    desirable: Bool[Array, " b"],
    mismatched_log_ratio: Float[Array, ""] | float,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> tuple[Float[Array, " b"], dict[str, Array]]:
    """w (1 - sigmoid(+-beta (h - z))). z estimates the KL from answers set after other prompts, and is at least 0."""
    kl = jax.lax.stop_gradient(jnp.maximum(mismatched_log_ratio, 0))
    margin = beta * jnp.where(desirable, log_ratios - kl, kl - log_ratios)
    losses = jnp.where(desirable, desirable_weight, undesirable_weight) * jax.nn.sigmoid(-margin)
    return losses, _ranking(margin) | {"reference_point": kl}


def _ranking(margin: Pairs) -> dict[str, Pairs]:
    """A tie counts as half right."""
    return {"accuracy": (jnp.sign(margin) + 1) / 2, "margin": margin}
