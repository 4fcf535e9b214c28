"""Divergences between a teacher's and a student's distribution of each token."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.config.supervised import Divergence

Logits = Float[Array, "*tokens vocab"]
PerToken = Float[Array, "*tokens"]


def divergence(
    student: Logits, teacher: Logits, kind: Divergence, temperature: float, jsd_beta: float
) -> PerToken:
    """Returns a divergence between the teacher's distribution p and the student's q.

    forward_kl    KL(p || q)
    reverse_kl    KL(q || p)
    jsd           b KL(p || m) + (1 - b) KL(q || m), with b = jsd_beta and m = b p + (1 - b) q
    """
    log_p = jax.nn.log_softmax(teacher / temperature)
    log_q = jax.nn.log_softmax(student / temperature)
    if kind == "forward_kl":
        return _kl(log_p, log_q)
    if kind == "reverse_kl":
        return _kl(log_q, log_p)
    log_m = jnp.logaddexp(log_p + math.log(jsd_beta), log_q + math.log(1 - jsd_beta))
    return jsd_beta * _kl(log_p, log_m) + (1 - jsd_beta) * _kl(log_q, log_m)


def mix(
    divergences: PerToken, label_log_probs: PerToken, alpha: PerToken | float, temperature: float
) -> PerToken:
    """Returns alpha T^2 divergence + (1 - alpha) cross-entropy.

    The factor T^2 keeps the gradient's size as the temperature T changes.
    """
    return alpha * temperature**2 * divergences - (1 - alpha) * label_log_probs


def _kl(log_p: Logits, log_q: Logits) -> PerToken:
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
