"""From logits to the log-probs of given tokens, with a gradient that keeps nothing but the logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def token_log_probs(
    logits: Float[Array, "t v"],
    targets: Int[Array, " t"],
    temperature: Float[Array, ""] | float,
    with_entropy: bool,
) -> tuple[Float[Array, " t"], Any]:
    """The log-softmax of `logits / temperature` at `targets` and, if asked, the entropy of each distribution."""
    return _forward(logits, targets, temperature, with_entropy)[0]


def _forward(
    logits: Array, targets: Array, temperature: Array | float, with_entropy: bool
) -> tuple[tuple, tuple]:
    scale, top = 1 / temperature, logits.max(-1)
    weights = jnp.exp((logits - top[:, None]) * scale)
    total = weights.sum(-1)
    entropy = (
        jnp.log(total) - scale * ((weights * logits).sum(-1) / total - top)
        if with_entropy
        else None
    )
    picked = jnp.take_along_axis(logits, targets[:, None], 1, mode="promise_in_bounds")[:, 0]
    return ((picked - top) * scale - jnp.log(total), entropy), (
        logits,
        targets,
        scale,
        top,
        jnp.log(total),
        entropy,
    )


def _backward(with_entropy: bool, saved: tuple, grads: tuple) -> tuple[Array, None, None]:
    logits, targets, scale, top, log_total, entropy = saved
    log_probs = (logits - top[:, None]) * scale - log_total[:, None]
    push = pull = scale * grads[0][:, None]
    if with_entropy:
        pull = pull + scale * grads[1][:, None] * (log_probs + entropy[:, None])
    hit = jnp.arange(logits.shape[1]) == targets[:, None]
    return jnp.where(hit, push, 0) - pull * jnp.exp(log_probs), None, None


token_log_probs.defvjp(_forward, _backward)
