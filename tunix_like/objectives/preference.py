"""Losses on preferences. Log-probs are summed over each answer, and a loss has a value a pair.

A "log-ratio" is an answer's log-prob less the reference's. A loss that names no `ref_` argument is
reference-free, and no reference is built for it.
"""

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Bool, Float

from tunix_like.registry import register_preference_loss_fn

Pairs = Float[Array, " pairs"]
Result = tuple[Array, dict[str, Array]]


@register_preference_loss_fn("dpo")
def dpo(
    chosen: Pairs,
    rejected: Pairs,
    ref_chosen: Pairs,
    ref_rejected: Pairs,
    beta: float,
    label_smoothing: float = 0.0,
    **_: object,
) -> Result:
    """Returns -(1 - e) log sigmoid(m) - e log sigmoid(-m), where e is the label smoothing.

    The margin m is beta times the chosen answer's log-ratio less the rejected one's.
    """
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    loss = -(1 - label_smoothing) * log_sigmoid(margin) - label_smoothing * log_sigmoid(-margin)
    return loss, _ranking_metrics(margin)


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
    **_: object,
) -> Result:
    """Returns (h - 1 / (2 beta))^2, where h is the chosen log-ratio less the rejected one."""
    chosen_ratio = chosen - ref_chosen
    rejected_ratio = rejected - ref_rejected
    if length_normalize:
        chosen_ratio = _per_token(chosen_ratio, chosen_lengths)
        rejected_ratio = _per_token(rejected_ratio, rejected_lengths)
    lead = chosen_ratio - rejected_ratio
    return (lead - 1 / (2 * beta)) ** 2, _ranking_metrics(beta * lead)


@register_preference_loss_fn("simpo")
def simpo(
    chosen: Pairs,
    rejected: Pairs,
    chosen_lengths: Pairs,
    rejected_lengths: Pairs,
    beta: float,
    gamma: float = 0.5,
    **_: object,
) -> Result:
    """Returns -log sigmoid(beta (a - b) - gamma), where a and b are the answers' mean log-probs."""
    margin = beta * (_per_token(chosen, chosen_lengths) - _per_token(rejected, rejected_lengths))
    return -log_sigmoid(margin - gamma), _ranking_metrics(margin)


@register_preference_loss_fn("orpo")
def orpo(
    chosen: Pairs,
    rejected: Pairs,
    chosen_lengths: Pairs,
    rejected_lengths: Pairs,
    beta: float,
    **_: object,
) -> Result:
    """Returns -a - beta log sigmoid(logit(exp a) - logit(exp b)), with a and b as in `simpo`."""

    def log_odds(mean_log_prob: Pairs) -> Pairs:
        below_certain = jnp.minimum(mean_log_prob, -1e-7)  # A certain answer has infinite odds.
        return mean_log_prob - jnp.log(-jnp.expm1(below_certain))

    chosen_mean = _per_token(chosen, chosen_lengths)
    rejected_mean = _per_token(rejected, rejected_lengths)
    margin = log_odds(chosen_mean) - log_odds(rejected_mean)
    return -chosen_mean - beta * log_sigmoid(margin), _ranking_metrics(margin)


def bradley_terry(
    chosen: Pairs, rejected: Pairs, margin: Pairs | float, center_coef: float
) -> Result:
    """Returns -log sigmoid(c - r - margin) + center_coef (c + r)^2, on a reward model's scores."""
    loss = -log_sigmoid(chosen - rejected - margin) + center_coef * (chosen + rejected) ** 2
    return loss, _ranking_metrics(chosen - rejected)


def kto(
    log_ratios: Float[Array, " b"],
    desirable: Bool[Array, " b"],
    mismatched_log_ratio: Float[Array, ""] | float,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Result:
    """Returns w (1 - sigmoid(s beta (h - z))) for each answer with the log-ratio h.

    The sign s is 1 for a desirable answer and -1 for any other. The reference point z estimates the
    KL divergence from answers that are set after other prompts, and is at least 0.
    """
    kl = jax.lax.stop_gradient(jnp.maximum(mismatched_log_ratio, 0))
    margin = beta * jnp.where(desirable, log_ratios - kl, kl - log_ratios)
    losses = jnp.where(desirable, desirable_weight, undesirable_weight) * jax.nn.sigmoid(-margin)
    return losses, _ranking_metrics(margin) | {"reference_point": kl}


def _per_token(total: Pairs, lengths: Pairs) -> Pairs:
    return total / jnp.maximum(lengths, 1)


def _ranking_metrics(margin: Pairs) -> dict[str, Pairs]:
    """A tie counts as half right."""
    return {"accuracy": (jnp.sign(margin) + 1) / 2, "margin": margin}
