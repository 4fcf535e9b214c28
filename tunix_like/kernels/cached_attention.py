"""Attention to a KV cache, which reads only the part of the cache that is filled.

A cache is a ring buffer: position p lies at index p modulo its size. Only a layer with a sliding
window ever wraps around.

Shapes: b sequences, t queries, s cache size, n query heads, k key-value heads, h head size.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int

from tunix_like.devices import chips, sharding
from tunix_like.kernels import cudnn
from tunix_like.kernels.attention_options import MASKED, AttentionOptions, Kernel
from tunix_like.kernels.matmul import einsum_float32, project
from tunix_like.shapes import bucket

# `plain_cached` reads KEY_BLOCK keys at a time, or more where that would take over MAX_BLOCKS.
KEY_BLOCK = 128
MIN_KEY_BLOCK = KEY_BLOCK // 4
MAX_BLOCKS = 8
# Up to this many queries for each key-value head, a GPU multiplies and sums in place of a matmul.
MAX_SUMMED_QUERIES = 8
# The time that a GPU waits for the host on each iteration of a loop.
LOOP_SECONDS = 1e-4
# The fused decode kernels hold all of a sequence's queries at once.
MOST_FUSED_QUERIES = 256

# Attention over some of the keys: the output, and the log-sum-exp (lse) of the scores.
PartialAttention = tuple[Float[Array, "*queries h"], Float[Array, "*queries"]]


def cached_attention(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    bounds: Int[Array, "b t 2"] | None,
    options: AttentionOptions,
) -> PartialAttention:
    """Attends with each sequence's queries to that sequence's cache.

    Args:
        q: The queries.
        k: The cached keys.
        v: The cached values.
        filled: The number of positions written so far. It exceeds s once a ring has wrapped around.
        bounds: If given, the first and the last position that each query may see.
        options: The layer's settings.

    Returns:
        The output [b, t, n, h] and the log-sum-exp [b, t, n], which `merge` takes.
    """
    batch, query_count, heads, head_dim = q.shape
    _, kv_heads, cache_size, _ = k.shape
    if bounds is None and Kernel.CUDNN_DECODE in options.kernels:
        return cudnn.cached(q, k, v, jnp.minimum(filled, cache_size), options)

    # The heads that share a key-value head become further queries of it: [b, k, t * n / k, h].
    q = q.reshape(batch, query_count, kv_heads, -1, head_dim).swapaxes(1, 2)
    q = q.reshape(batch, kv_heads, -1, head_dim)
    fits_pallas = bounds is None and q.shape[2] <= MOST_FUSED_QUERIES
    if fits_pallas and Kernel.PALLAS_DECODE in options.kernels:
        from tunix_like.kernels import tpu  # Pallas is slow to import

        out, lse = tpu.cached(q, k, v, jnp.minimum(filled, cache_size), options)
    else:
        if bounds is not None:
            bounds = bounds.repeat(heads // kv_heads, 1)
        out, lse = plain_cached(q, k, v, filled, bounds, options)

    out = out.reshape(batch, kv_heads, query_count, -1, head_dim).swapaxes(1, 2)
    out = out.reshape(batch, query_count, heads, head_dim)
    lse = lse.reshape(batch, kv_heads, query_count, -1).swapaxes(1, 2)
    lse = lse.reshape(batch, query_count, heads)
    return out, lse


def merge(a: PartialAttention, b: PartialAttention) -> PartialAttention:
    """Combines attention over two disjoint sets of keys into attention over their union.

    Each output is weighted by its share of the softmax's denominator. For `a`, that is
    exp(lse_a) / (exp(lse_a) + exp(lse_b)) = sigmoid(lse_a - lse_b).
    """
    out_a, lse_a = a
    out_b, lse_b = b
    share_a = jax.nn.sigmoid(lse_a - lse_b)[..., None]
    out = share_a * out_a + (1 - share_a) * out_b
    return out, jnp.logaddexp(lse_a, lse_b)


def ring_positions(
    filled: Int[Array, " b"], index: Int[Array, " s"], size: int
) -> Int[Array, "b s"]:
    """Returns the position that lies at each index of a ring, or a negative number if none does."""
    newest = filled[:, None] - 1
    age = (filled[:, None] - 1 - index) % size
    return newest - age


def plain_cached(
    q: Float[Array, "b k t h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    bounds: Int[Array, "b t 2"] | None,
    options: AttentionOptions,
) -> PartialAttention:
    """Attends in plain XLA, a block of keys at a time, as far as the fullest cache is filled."""
    query_count = q.shape[2]
    cache_size = k.shape[2]
    block_size = _block_size(query_count, k)
    avoids_matmul = _avoids_matmul(query_count)

    def attend_block(start: Array | int) -> PartialAttention:
        keys = jax.lax.dynamic_slice_in_dim(k, start, block_size, 2)
        values = jax.lax.dynamic_slice_in_dim(v, start, block_size, 2)
        index = start + jnp.arange(block_size)
        visible = index < filled[:, None, None]
        if bounds is not None:
            positions = ring_positions(filled, index, cache_size)[:, None]
            visible &= (positions >= bounds[..., :1]) & (positions <= bounds[..., 1:])

        if avoids_matmul:
            products = (q[:, :, :, None].astype(jnp.float32) * keys[:, :, None]).sum(-1)
        else:
            products = project(q, keys, einsum_float32)
        scores = jnp.where(visible[:, None], options.scores(products), MASKED)
        max_score = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - max_score)
        weight_sum = weights.sum(-1, keepdims=True)

        if avoids_matmul:
            # Left to choose the terms' layout, XLA would follow the weights, and transpose the
            # whole cache to suit.
            terms = weights[..., None] * values[:, :, None]  # [b, k, t, block, h]
            out = with_layout_constraint(terms, Layout(tuple(range(5)))).sum(-2)
        else:
            out = einsum_float32("bkts,bksh->bkth", weights.astype(v.dtype), values)
        return out / weight_sum, (max_score + jnp.log(weight_sum))[..., 0]

    if block_size == cache_size:
        return attend_block(0)

    def add_block(block: Array, earlier_blocks: PartialAttention) -> PartialAttention:
        return merge(earlier_blocks, attend_block(block * block_size))

    no_keys = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], MASKED, jnp.float32)
    filled_blocks = (jnp.minimum(filled.max(), cache_size) + block_size - 1) // block_size
    return jax.lax.fori_loop(0, filled_blocks, add_block, no_keys)


def _avoids_matmul(query_count: int) -> bool:
    """Returns whether to multiply elementwise and sum, in place of a matrix product.

    A GPU copies a block out of the cache for a matrix product, but reads it in place for a sum.
    """
    return sharding.platform() == "gpu" and query_count <= MAX_SUMMED_QUERIES


def _block_size(query_count: int, k: Float[Array, "b k s h"]) -> int:
    """Returns how many keys to read at once, for this many queries to each key-value head.

    The result divides the cache's size.
    """
    cache_size = k.shape[2]
    if cache_size % MIN_KEY_BLOCK != 0:
        return cache_size
    if _avoids_matmul(query_count):
        smallest = max(_smallest_gpu_block(k), cache_size // MAX_BLOCKS)
        divisors = (size for size in range(smallest, cache_size) if cache_size % size == 0)
        return next(divisors, cache_size)
    if sharding.platform() == "gpu" and query_count <= MOST_FUSED_QUERIES:
        # A prompt's cache is mostly full, and reading all of it costs less than copying most of it.
        return cache_size
    if cache_size <= KEY_BLOCK:
        return cache_size
    return math.gcd(cache_size, bucket(cache_size // MAX_BLOCKS, least=KEY_BLOCK))


def _smallest_gpu_block(k: Float[Array, "b k s h"]) -> int:
    """Returns the size of a block that takes as long to read as a loop's iteration to start."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    chip = chips.identify(device) or chips.CHIPS["a100"]
    bytes_per_position = 2 * k.size // k.shape[2] * k.dtype.itemsize  # of keys and values
    positions = int(LOOP_SECONDS * chip.bandwidth / bytes_per_position)
    return bucket(max(positions, MIN_KEY_BLOCK))
