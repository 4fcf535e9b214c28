"""Policy losses. Each gives a value a token and some metrics, and leaves the averaging to its caller."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.objectives.reduce import Tokens
from tunix_like.registry import register_policy_loss_fn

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
    return bounded_exp(gap) - gap - 1


def importance_weights(old_log_probs: Tokens, sampler_log_probs: Tokens, cap: float) -> Tokens:
    """min(old / sampler, cap), without gradient: corrects for tokens that a slightly different policy sampled."""
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(old_log_probs - sampler_log_probs), cap))


def clipped_surrogate(ratio: Tokens, advantages: Tokens, config: AlgorithmConfig) -> Result:
    """-min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A). Schulman et al. 2017, arXiv:1707.06347."""
    high = config.epsilon if config.epsilon_high is None else config.epsilon_high
    plain, limited = -ratio * advantages, -jnp.clip(ratio, 1 - config.epsilon, 1 + high) * advantages
    return jnp.where(limited > plain, limited, plain), {"clip_share": limited > plain}


@register_policy_loss_fn("clipped")
@proportional
def clipped(log_probs: Tokens, advantages: Tokens, old_log_probs: Tokens, config: AlgorithmConfig, **_: Any) -> Result:
    """The clipped surrogate with each token's own ratio, r = new / old."""
    return clipped_surrogate(bounded_exp(log_probs - old_log_probs), advantages, config)
