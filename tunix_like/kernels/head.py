"""Turns logits into the log-probs of given tokens, with a gradient that keeps only the logits.

Shapes: t tokens, v vocabulary size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    logits: Float[Array, "t v"]
    targets: Int[Array, " t"]
    inverse_temperature: Float[Array, ""] | float
    max_logit: Float[Array, " t"]
    log_weight_sum: Float[Array, " t"]
    entropy: Float[Array, " t"] | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def token_log_probs(
    logits: Float[Array, "t v"],
    targets: Int[Array, " t"],
    temperature: Float[Array, ""] | float,
    with_entropy: bool,
) -> tuple[Float[Array, " t"], Any]:
    """Returns log p[target] and the entropy -sum(p log p), where p = softmax(logits / temperature).

    The entropy has shape [t], or is None unless `with_entropy` is true.
    """
    outputs, _ = _forward(logits, targets, temperature, with_entropy)
    return outputs


def _forward(
    logits: Array, targets: Array, temperature: Array | float, with_entropy: bool
) -> tuple[tuple[Array, Array | None], _Residuals]:
    inverse_temperature = 1 / temperature
    max_logit = logits.max(-1)
    weights = jnp.exp((logits - max_logit[:, None]) * inverse_temperature)
    weight_sum = weights.sum(-1)

    entropy = None
    if with_entropy:
        log_weight_sum = jnp.log(weight_sum)
        expected_logit = (weights * logits).sum(-1) / weight_sum
        entropy = log_weight_sum - inverse_temperature * (expected_logit - max_logit)

    target_logit = jnp.take_along_axis(logits, targets[:, None], 1, mode="promise_in_bounds")[:, 0]
    log_probs = (target_logit - max_logit) * inverse_temperature - jnp.log(weight_sum)
    residuals = _Residuals(
        logits, targets, inverse_temperature, max_logit, jnp.log(weight_sum), entropy
    )
    return (log_probs, entropy), residuals


def _backward(
    with_entropy: bool, residuals: _Residuals, grads: tuple[Array, Array]
) -> tuple[Array, None, None]:
    """Recomputes the probabilities p from the logits, and applies these derivatives:

    d log p[target] / d logits = (one_hot(target) - p) / temperature
    d entropy / d logits = -p * (log p + entropy) / temperature
    """
    logits, targets, inverse_temperature, max_logit, log_weight_sum, entropy = residuals
    log_prob_grad, entropy_grad = grads
    log_probs = (logits - max_logit[:, None]) * inverse_temperature - log_weight_sum[:, None]

    one_hot_factor = inverse_temperature * log_prob_grad[:, None]
    probs_factor = one_hot_factor
    if with_entropy:
        assert entropy is not None
        entropy_factor = inverse_temperature * entropy_grad[:, None]
        probs_factor = probs_factor + entropy_factor * (log_probs + entropy[:, None])

    is_target = jnp.arange(logits.shape[1]) == targets[:, None]
    logits_grad = jnp.where(is_target, one_hot_factor, 0) - probs_factor * jnp.exp(log_probs)
    return logits_grad, None, None


token_log_probs.defvjp(_forward, _backward)
