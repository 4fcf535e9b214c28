"""Draws tokens from logits. Every setting is an array, so changing one compiles nothing.

Shapes: b sequences, v vocabulary size. A weight is an unnormalized probability,
exp((logit - max logit) / temperature), so the largest weight is 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tunix_like.shapes import round_up

# The number of consecutive token ids in a block.
BLOCK = 128
# The highest bit that is set in any float32 from 0 to 1.
HIGHEST_WEIGHT_BIT = 29


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """The settings of `sample`.

    Attributes:
        temperature: The divisor of the logits. At 0, sampling is greedy.
        top_k: How many of the likeliest tokens are kept. 0 turns it off.
        top_p: How much of the probability is kept. 0 and 1 turn it off.
        token_count: The tokenizer's size. Ids from here on have no token, and are never drawn.
    """

    temperature: Float[Array, ""]
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]
    token_count: int = field(metadata={"static": True})


def sample(
    logits: Float[Array, "b v"], uniform: Float[Array, "b 2"], settings: Sampling
) -> tuple[Int[Array, " b"], Float[Array, " b"]]:
    """Draws a token for each sequence, given two random numbers in [0, 1) for each.

    The first number picks a block of ids by its total weight, and the second an id in that block.
    The blocks' weights also give the log-prob, so the logits are read only twice.

    Returns:
        The tokens, and their log-probs over the whole vocabulary, before top-k and top-p. Those are
        at the sampling temperature, or at 1 if sampling is greedy.
    """
    vocab_size = logits.shape[1]
    inverse_temperature = 1 / jnp.where(settings.temperature > 0, settings.temperature, 1)
    token_count = min(settings.token_count, vocab_size)
    padding = round_up(token_count, BLOCK) - token_count
    candidates = jnp.pad(logits[:, :token_count], ((0, 0), (0, padding)), constant_values=-jnp.inf)
    max_logit = candidates.max(-1, keepdims=True)

    def to_weights(logits: Array) -> Array:
        return jnp.exp((logits - max_logit) * inverse_temperature)

    weights_in_blocks = jnp.exp(
        (_in_blocks(candidates) - max_logit[..., None]) * inverse_temperature
    )
    # Without the barrier, XLA would find the sum of these by reading the logits a third time.
    block_weights = jax.lax.optimization_barrier(weights_in_blocks.sum(-1))

    def draw_greedily() -> Array:
        return candidates.argmax(-1).astype(jnp.int32)

    def draw_from_all() -> Array:
        return _draw(block_weights, candidates, to_weights, uniform)

    def draw_from_top() -> Array:
        kept = _truncate(to_weights(candidates), settings)
        return _draw(_in_blocks(kept).sum(-1), kept, lambda weights: weights, uniform)

    truncates = (settings.top_k > 0) | _uses_top_p(settings)
    branch = jnp.where(settings.temperature > 0, 1 + truncates, 0)  # 2 with top-k or top-p
    tokens = jax.lax.switch(branch, [draw_greedily, draw_from_all, draw_from_top])

    log_weight_sum = jnp.log(block_weights.sum(-1))
    if token_count < vocab_size:
        # The trainer's softmax includes the ids that have no token, so this one must too.
        unused_logits = (logits[:, token_count:] - max_logit) * inverse_temperature
        log_weight_sum = jnp.logaddexp(log_weight_sum, jax.nn.logsumexp(unused_logits, -1))
    token_logit = jnp.take_along_axis(candidates, tokens[:, None], 1, mode="clip")
    log_probs = (token_logit - max_logit)[:, 0] * inverse_temperature - log_weight_sum
    return tokens, log_probs


def _uses_top_p(settings: Sampling) -> Bool[Array, ""]:
    return (settings.top_p > 0) & (settings.top_p < 1)


def _in_blocks(x: Float[Array, "b v"]) -> Float[Array, "b blocks block_size"]:
    return x.reshape(len(x), -1, BLOCK)


def _draw(
    block_weights: Float[Array, "b blocks"],
    values: Float[Array, "b v"],
    to_weights: Callable[[Array], Array],
    uniform: Float[Array, "b 2"],
) -> Int[Array, " b"]:
    """Picks a block, and then an id in it. Only that block's `values` are turned into weights."""
    block = _invert_cdf(block_weights, uniform[:, 0])
    in_block = jnp.take_along_axis(_in_blocks(values), block[:, None, None], 1, mode="clip")[:, 0]
    first_id = block * BLOCK
    return first_id + _invert_cdf(to_weights(in_block), uniform[:, 1])


def _invert_cdf(weights: Float[Array, "b n"], uniform: Float[Array, " b"]) -> Int[Array, " b"]:
    """Picks an index with a probability in proportion to its weight.

    It takes the last entry with weight whose interval starts at or below the random number, so that
    rounding can't pick an entry without weight.
    """
    ends = jnp.cumsum(weights, -1)
    starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
    reached = (starts <= uniform[:, None] * ends[:, -1:]) & (weights > 0)
    return jnp.where(reached, jnp.arange(weights.shape[1], dtype=jnp.int32), 0).max(-1)


def _truncate(weights: Float[Array, "b v"], settings: Sampling) -> Float[Array, "b v"]:
    """Applies top-k, and then top-p to what is left. Ties at the edge are all kept."""
    after_top_k = jax.lax.cond(
        settings.top_k > 0,
        lambda: _keep_largest(weights, jnp.ones_like(weights), settings.top_k),
        lambda: weights,
    )
    return jax.lax.cond(
        _uses_top_p(settings),
        lambda: _keep_largest(after_top_k, after_top_k, settings.top_p * after_top_k.sum(-1)),
        lambda: after_top_k,
    )


def _keep_largest(
    weights: Float[Array, "b v"], mass: Float[Array, "b v"], needed_mass: Array
) -> Float[Array, "b v"]:
    """Keeps the fewest largest weights whose `mass` sums to `needed_mass`, and zeroes the rest.

    Non-negative floats are ordered as their bits are, so the threshold is found a bit at a time,
    from the highest, without a sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_next_bit(step: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (HIGHEST_WEIGHT_BIT - step))
        kept_mass = jnp.where(bits >= raised[:, None], mass, 0).sum(-1)
        return jnp.where(kept_mass >= needed_mass, raised, threshold)

    zeros = jnp.zeros(len(weights), jnp.int32)
    threshold = jax.lax.fori_loop(0, HIGHEST_WEIGHT_BIT + 1, try_next_bit, zeros)
    return jnp.where(bits >= threshold[:, None], weights, 0)
