"""Divergences between a teacher's and a student's distribution of each token."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.config.supervised import Divergence

Logits = Float[Array, "*t v"]
Tokens = Float[Array, "*t"]


def _kl(log_p: Logits, log_q: Logits) -> Tokens:
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def divergence(
    student: Logits, teacher: Logits, kind: Divergence, temperature: float, jsd_beta: float
) -> Tokens:
    """With p the teacher and q the student: KL(p || q), KL(q || p), or b KL(p || m) + (1 - b) KL(q || m) with
    m = b p + (1 - b) q."""
    log_q, log_p = (
        jax.nn.log_softmax(student / temperature),
        jax.nn.log_softmax(teacher / temperature),
    )
    if kind != "jsd":
        return _kl(log_p, log_q) if kind == "forward_kl" else _kl(log_q, log_p)
    log_m = jnp.logaddexp(log_p + math.log(jsd_beta), log_q + math.log(1 - jsd_beta))
    return jsd_beta * _kl(log_p, log_m) + (1 - jsd_beta) * _kl(log_q, log_m)


def mix(
    divergences: Tokens, label_log_probs: Tokens, alpha: Tokens | float, temperature: float
) -> Tokens:
    """alpha T^2 divergence + (1 - alpha) cross-entropy. T^2 keeps the gradient's size as the temperature changes."""
    return alpha * temperature**2 * divergences - (1 - alpha) * label_log_probs
