"""Draws tokens from logits. Every setting is an array, so changing one compiles nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.shapes import round_up

BLOCK = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    temperature: Float[Array, ""]  # 0 is greedy
    top_k: Int[Array, ""]  # 0 is off
    top_p: Float[Array, ""]  # 0 and 1 are off
    token_count: int = field(metadata={"static": True})  # ids from here on have no token


def sample(
    logits: Float[Array, "b v"], uniform: Float[Array, "b 2"], how: Sampling
) -> tuple[Int[Array, " b"], Float[Array, " b"]]:
    """A token for each row, and its log-prob over the whole vocabulary at the temperature (at 1, if greedy).

    It picks a block of ids by its total weight, then an id in it: two random numbers a row, not one a logit. The
    blocks' weights also give the log-prob, so the logits are read only twice.
    """
    scale, count = (
        1 / jnp.where(how.temperature > 0, how.temperature, 1),
        min(how.token_count, logits.shape[1]),
    )
    real = jnp.pad(
        logits[:, :count], ((0, 0), (0, round_up(count, BLOCK) - count)), constant_values=-jnp.inf
    )
    top = real.max(-1, keepdims=True)

    def weigh(x: Array) -> Array:
        return jnp.exp((x - top) * scale)

    def in_blocks(x: Array) -> Array:
        return x.reshape(len(x), -1, BLOCK)

    def draw(totals: Array, inside: Callable[[Array], Array], values: Array) -> Array:
        block = _invert_cdf(totals, uniform[:, 0])
        chosen = jnp.take_along_axis(in_blocks(values), block[:, None, None], 1, mode="clip")[:, 0]
        return block * BLOCK + _invert_cdf(inside(chosen), uniform[:, 1])

    def truncated() -> Array:
        kept = _truncate(weigh(real), how)
        return draw(in_blocks(kept).sum(-1), lambda weights: weights, kept)

    # Without the barrier, XLA would find the sum of these by reading the logits a third time.
    totals = jax.lax.optimization_barrier(
        jnp.exp((in_blocks(real) - top[..., None]) * scale).sum(-1)
    )
    truncating = (how.top_k > 0) | ((how.top_p > 0) & (how.top_p < 1))
    tokens = jax.lax.switch(
        jnp.where(how.temperature > 0, 1 + truncating, 0),
        [lambda: real.argmax(-1).astype(jnp.int32), lambda: draw(totals, weigh, real), truncated],
    )
    log_total = jnp.log(totals.sum(-1))
    if count < logits.shape[1]:
        log_total = jnp.logaddexp(
            log_total, jax.nn.logsumexp((logits[:, count:] - top) * scale, -1)
        )
    return tokens, (jnp.take_along_axis(real, tokens[:, None], 1, mode="clip") - top)[
        :, 0
    ] * scale - log_total


def _invert_cdf(weights: Array, uniform: Array) -> Array:
    # The last entry with weight that starts at or below the draw, so that rounding can't pick one without weight.
    ends = jnp.cumsum(weights, -1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (starts <= uniform[:, None] * ends[:, -1:]) & (weights > 0)
    return jnp.where(reached, jnp.arange(weights.shape[1], dtype=jnp.int32), 0).max(-1)


def _truncate(weights: Array, how: Sampling) -> Array:
    """Top-k, then top-p on what is left. Ties at the edge are all kept."""
    weights = jax.lax.cond(
        how.top_k > 0,
        lambda: _keep_largest(weights, jnp.ones_like(weights), how.top_k),
        lambda: weights,
    )
    return jax.lax.cond(
        (how.top_p > 0) & (how.top_p < 1),
        lambda: _keep_largest(weights, weights, how.top_p * weights.sum(-1)),
        lambda: weights,
    )


def _keep_largest(weights: Array, mass: Array, enough: Array) -> Array:
    """Zeroes all but the fewest largest weights whose `mass` is `enough`.

    Non-negative floats order as their bits do, so the threshold is found a bit at a time, without a sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(i: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (29 - i))  # weights are at most 1, whose top bit is bit 29
        return jnp.where(
            jnp.where(bits >= raised[:, None], mass, 0).sum(-1) >= enough, raised, threshold
        )

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= threshold[:, None], weights, 0)
