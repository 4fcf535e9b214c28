"""Policy and value losses. Each gives a value a token or row and some metrics, and its caller averages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.objectives.reduce import Mask, Tokens, row_means, row_sums
from tunix_like.registry import register_policy_loss_fn, register_value_loss_fn

Result = tuple[Tokens, dict[str, Tokens]]

# exp(20) is far past any ratio that matters, and its square still fits a float32.
MAX_LOG_RATIO = 20.0

# The losses that are zero wherever the advantage is. Rows without any advantage need not be computed for them.
PROPORTIONAL_TO_ADVANTAGE: set[Callable[..., Any]] = set()


def proportional(loss: Callable[..., Result]) -> Callable[..., Result]:
    PROPORTIONAL_TO_ADVANTAGE.add(loss)
    return loss


def bounded_exp(x: Tokens) -> Tokens:
    """exp(x), continued as a straight line past `MAX_LOG_RATIO`: finite, and with a gradient that never vanishes."""
    capped = jnp.minimum(jax.lax.stop_gradient(x), MAX_LOG_RATIO)
    return jnp.exp(capped) * (1 + (x - capped))


def kl_k3(log_probs: Tokens, ref_log_probs: Tokens) -> Tokens:
    """exp(d) - d - 1 with d = ref - policy: an estimate of KL(policy || reference) that is never negative."""
    gap = ref_log_probs - log_probs
    return jnp.maximum(bounded_exp(gap) - gap - 1, 0)  # rounding could take it below


def importance_weights(old_log_probs: Tokens, sampler_log_probs: Tokens, cap: float) -> Tokens:
    """min(old / sampler, cap), without gradient: corrects for tokens that a slightly different policy sampled."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(old_log_probs - sampler_log_probs), cap))


def clipped_surrogate(ratio: Tokens, advantages: Tokens, config: AlgorithmConfig) -> Result:
    """-min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A). Schulman et al. 2017, arXiv:1707.06347."""
    plain, limited = (
        -ratio * advantages,
        -jnp.clip(ratio, 1 - config.epsilon, _ceiling(config)) * advantages,
    )
    loss, clips = jnp.where(limited > plain, limited, plain), limited > plain
    if config.dual_clip:  # Ye et al. 2019, arXiv:1912.09729
        capped = (advantages < 0) & (ratio > config.dual_clip)
        loss, clips = jnp.where(capped, -config.dual_clip * advantages, loss), clips | capped
    return loss, {"clip_share": clips}


def _ceiling(config: AlgorithmConfig) -> float:
    return 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)


@register_policy_loss_fn("clipped")
@proportional
def clipped(
    log_probs: Tokens, advantages: Tokens, old_log_probs: Tokens, config: AlgorithmConfig, **_: Any
) -> Result:
    """The clipped surrogate with each token's own ratio, r = new / old."""
    return clipped_surrogate(bounded_exp(log_probs - old_log_probs), advantages, config)


@register_policy_loss_fn("gspo")
@proportional
def gspo(
    log_probs: Tokens,
    advantages: Tokens,
    old_log_probs: Tokens,
    response_mask: Mask,
    config: AlgorithmConfig,
    **_: Any,
) -> Result:
    """The clipped surrogate with one ratio a row: the geometric mean of its tokens' ratios."""
    return clipped_surrogate(
        bounded_exp(row_means(log_probs - old_log_probs, response_mask))[:, None],
        advantages,
        config,
    )


@register_policy_loss_fn("gspo-token")
@proportional
def gspo_token(
    log_probs: Tokens,
    advantages: Tokens,
    old_log_probs: Tokens,
    response_mask: Mask,
    config: AlgorithmConfig,
    **_: Any,
) -> Result:
    """GSPO's ratio in value, with the gradient of each token's own log-prob."""
    row = row_means(log_probs - old_log_probs, response_mask)[:, None]
    return clipped_surrogate(
        bounded_exp(log_probs + jax.lax.stop_gradient(row - log_probs)), advantages, config
    )


@register_policy_loss_fn("cispo")
@proportional
def cispo(
    log_probs: Tokens, advantages: Tokens, old_log_probs: Tokens, config: AlgorithmConfig, **_: Any
) -> Result:
    """-min(r, 1 + epsilon_high) A log p, with no gradient through r."""
    weights = importance_weights(log_probs, old_log_probs, _ceiling(config))
    return -weights * advantages * log_probs, {"clip_share": weights >= _ceiling(config)}


@register_policy_loss_fn("reinforce")
@proportional
def reinforce(
    log_probs: Tokens, advantages: Tokens, old_log_probs: Tokens, response_mask: Mask, **_: Any
) -> Result:
    """-A sum(log p), a value a row. After a batch's first update, each token is weighted by new / old."""
    weights = jax.lax.stop_gradient(bounded_exp(log_probs - old_log_probs))
    return -row_sums(weights * advantages * log_probs, response_mask), {}


@register_value_loss_fn("clipped")
def clipped_value(
    values: Tokens, old_values: Tokens, returns: Tokens, config: Any, **_: Any
) -> Result:
    """max((V - R)^2, (clip(V, old +- value_clip) - R)^2) / 2."""
    near = old_values + jnp.clip(values - old_values, -config.value_clip, config.value_clip)
    plain, limited = (values - returns) ** 2, (near - returns) ** 2
    clips = (limited > plain) & (jnp.abs(values - old_values) > config.value_clip)
    return jnp.where(clips, limited, plain) / 2, {"clip_share": clips}
