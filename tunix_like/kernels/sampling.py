"""Draws tokens from logits. Every setting is an array, so changing one compiles nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.shapes import round_up

BLOCK = 128


class Sampling(NamedTuple):
    temperature: Float[Array, ""]  # 0 is greedy
    top_k: Int[Array, ""]  # 0 is off
    top_p: Float[Array, ""]  # 0 and 1 are off
    token_count: Int[Array, ""]  # ids from here on have no token


def sample(
    logits: Float[Array, "b v"], uniform: Float[Array, "b 2"], how: Sampling
) -> tuple[Int[Array, " b"], Float[Array, " b"]]:
    """A token for each row, and its log-prob over the whole vocabulary at the temperature (at 1, if greedy)."""
    scale = 1 / jnp.where(how.temperature > 0, how.temperature, 1)
    ids = jnp.arange(logits.shape[1])

    def allowed() -> Array:
        return jnp.where(ids < how.token_count, logits * scale, -jnp.inf)

    truncating = (how.top_k > 0) | ((how.top_p > 0) & (how.top_p < 1))
    tokens = jax.lax.switch(
        jnp.where(how.temperature > 0, 1 + truncating, 0),
        [
            lambda: allowed().argmax(-1).astype(jnp.int32),
            lambda: _draw(allowed(), uniform),
            lambda: _draw(_truncate(allowed(), how), uniform),
        ],
    )
    picked = jnp.take_along_axis(logits, tokens[:, None], 1, mode="clip")[:, 0]
    return tokens, picked * scale - jax.nn.logsumexp(logits * scale, -1)


def _draw(logits: Array, uniform: Array) -> Array:
    """Picks a block of ids by its total weight, then an id in it: two random numbers a row, not one a logit."""
    padding = round_up(logits.shape[1], BLOCK) - logits.shape[1]
    blocks = jnp.pad(logits, ((0, 0), (0, padding)), constant_values=-jnp.inf).reshape(len(logits), -1, BLOCK)
    top = logits.max(-1, keepdims=True)
    block = _invert_cdf(jnp.exp(blocks - top[..., None]).sum(-1), uniform[:, 0])
    inside = jnp.take_along_axis(blocks, block[:, None, None], 1, mode="clip")[:, 0]
    return block * BLOCK + _invert_cdf(jnp.exp(inside - top), uniform[:, 1])


def _invert_cdf(weights: Array, uniform: Array) -> Array:
    # The last entry with weight that starts at or below the draw, so that rounding can't pick one without weight.
    ends = jnp.cumsum(weights, -1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (starts <= uniform[:, None] * ends[:, -1:]) & (weights > 0)
    return jnp.where(reached, jnp.arange(weights.shape[1], dtype=jnp.int32), 0).max(-1)


def _truncate(logits: Array, how: Sampling) -> Array:
    """Top-k, then top-p on what is left. Ties at the edge are all kept."""
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    weights = jax.lax.cond(
        how.top_k > 0, lambda: _keep_largest(weights, jnp.ones_like(weights), how.top_k), lambda: weights
    )
    weights = jax.lax.cond(
        (how.top_p > 0) & (how.top_p < 1),
        lambda: _keep_largest(weights, weights, how.top_p * weights.sum(-1)),
        lambda: weights,
    )
    return jnp.where(weights > 0, logits, -jnp.inf)


def _keep_largest(weights: Array, mass: Array, enough: Array) -> Array:
    """Zeroes all but the fewest largest weights whose `mass` is `enough`.

    Non-negative floats order as their bits do, so the threshold is found a bit at a time, without a sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(i: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (29 - i))  # weights are at most 1, whose top bit is bit 29
        return jnp.where(jnp.where(bits >= raised[:, None], mass, 0).sum(-1) >= enough, raised, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= threshold[:, None], weights, 0)
