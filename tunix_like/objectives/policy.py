"""Policy and value losses. Each returns a value a token or a sequence, and some metrics.

In the formulas, A is the advantage, and r is a token's probability under the current weights over
that under the weights from before this batch's updates.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tunix_like.config.rl import AlgorithmConfig, ppo_setting
from tunix_like.objectives.reduce import Mask, PerToken, sequence_means, sequence_sums
from tunix_like.registry import register_policy_loss_fn, register_value_loss_fn

Result = tuple[Array, dict[str, Array]]

# exp(20) is far past any ratio that matters, and its square still fits a float32.
MAX_LOG_RATIO = 20.0


def bounded_exp(x: Array) -> Array:
    """Returns exp(x), continued as a straight line past `MAX_LOG_RATIO`.

    It is finite, and its gradient never vanishes.
    """
    capped = jnp.minimum(jax.lax.stop_gradient(x), MAX_LOG_RATIO)
    return jnp.exp(capped) * (1 + (x - capped))


def kl_k3(log_probs: PerToken, ref_log_probs: PerToken) -> PerToken:
    """Estimates KL(policy || reference) as exp(d) - d - 1, with d = ref_log_probs - log_probs."""
    gap = ref_log_probs - log_probs
    return jnp.maximum(bounded_exp(gap) - gap - 1, 0)  # Only rounding could take it below 0.


def importance_weights(log_probs: PerToken, sampler_log_probs: PerToken, cap: float) -> PerToken:
    """Returns min(p / p_sampler, cap), without gradient, for tokens that another policy drew."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_probs - sampler_log_probs), cap))


def clipped_surrogate(ratio: Array, advantages: PerToken, config: AlgorithmConfig) -> Result:
    """Returns -min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A).

    Schulman et al. 2017, arXiv:1707.06347.
    """
    unclipped = -ratio * advantages
    clipped = -jnp.clip(ratio, 1 - config.epsilon, _highest_ratio(config)) * advantages
    is_clipped = clipped > unclipped
    loss = jnp.where(is_clipped, clipped, unclipped)
    if config.dual_clip:  # Ye et al. 2019, arXiv:1912.09729.
        is_capped = (advantages < 0) & (ratio > config.dual_clip)
        loss = jnp.where(is_capped, -config.dual_clip * advantages, loss)
        is_clipped |= is_capped
    return loss, {"clip_share": is_clipped}


def _highest_ratio(config: AlgorithmConfig) -> float:
    return 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)


@register_policy_loss_fn("clipped")
def clipped(
    log_probs: PerToken,
    advantages: PerToken,
    old_log_probs: PerToken,
    config: AlgorithmConfig,
    **_: object,
) -> Result:
    """Returns the clipped surrogate with each token's own ratio, as PPO and GRPO use it."""
    return clipped_surrogate(bounded_exp(log_probs - old_log_probs), advantages, config)


@register_policy_loss_fn("gspo")
def gspo(
    log_probs: PerToken,
    advantages: PerToken,
    old_log_probs: PerToken,
    response_mask: Mask,
    config: AlgorithmConfig,
    **_: object,
) -> Result:
    """Returns the clipped surrogate with one ratio a sequence: the geometric mean of its r."""
    log_ratio = sequence_means(log_probs - old_log_probs, response_mask)
    return clipped_surrogate(bounded_exp(log_ratio)[:, None], advantages, config)


@register_policy_loss_fn("gspo-token")
def gspo_token(
    log_probs: PerToken,
    advantages: PerToken,
    old_log_probs: PerToken,
    response_mask: Mask,
    config: AlgorithmConfig,
    **_: object,
) -> Result:
    """Returns GSPO's loss in value, with the gradient of each token's own log-prob."""
    of_sequence = sequence_means(log_probs - old_log_probs, response_mask)[:, None]
    log_ratio = log_probs + jax.lax.stop_gradient(of_sequence - log_probs)
    return clipped_surrogate(bounded_exp(log_ratio), advantages, config)


@register_policy_loss_fn("cispo")
def cispo(
    log_probs: PerToken,
    advantages: PerToken,
    old_log_probs: PerToken,
    config: AlgorithmConfig,
    **_: object,
) -> Result:
    """Returns -min(r, 1 + epsilon_high) A log p, with no gradient through r."""
    cap = _highest_ratio(config)
    weights = importance_weights(log_probs, old_log_probs, cap)
    return -weights * advantages * log_probs, {"clip_share": weights >= cap}


@register_policy_loss_fn("reinforce")
def reinforce(
    log_probs: PerToken,
    advantages: PerToken,
    old_log_probs: PerToken,
    response_mask: Mask,
    **_: object,
) -> Result:
    """Returns -sum(r A log p) for each sequence, with no gradient through r.

    In a batch's first update r is 1, which gives the usual -A sum(log p).
    """
    ratio = jax.lax.stop_gradient(bounded_exp(log_probs - old_log_probs))
    return -sequence_sums(ratio * advantages * log_probs, response_mask), {}


# These are zero wherever the advantage is, so the model need not see a sequence without any.
PROPORTIONAL_TO_ADVANTAGE = (clipped, gspo, gspo_token, cispo, reinforce)


@register_value_loss_fn("clipped")
def clipped_value(
    values: PerToken, old_values: PerToken, returns: PerToken, config: AlgorithmConfig, **_: object
) -> Result:
    """Returns max((V - R)^2, (clip(V, V_old - c, V_old + c) - R)^2) / 2, with c = value_clip."""
    limit = ppo_setting(config, "value_clip")
    clipped_values = old_values + jnp.clip(values - old_values, -limit, limit)
    unclipped_error = (values - returns) ** 2
    clipped_error = (clipped_values - returns) ** 2
    is_clipped = (clipped_error > unclipped_error) & (jnp.abs(values - old_values) > limit)
    return jnp.where(is_clipped, clipped_error, unclipped_error) / 2, {"clip_share": is_clipped}
