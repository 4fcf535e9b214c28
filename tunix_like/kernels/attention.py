"""Causal attention over whole sequences, as training and prefill need it.

Shapes: b sequences, t query positions, s key positions, n query heads, k key-value heads,
g = n / k query heads for each key-value head, h head size.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.kernels import cudnn
from tunix_like.kernels.attention_options import MASKED, AttentionOptions, Kernel
from tunix_like.kernels.matmul import einsum, einsum_float32

# `plain_causal` cuts the queries into at most MAX_BANDS bands, each a multiple of MIN_BAND long.
MAX_BANDS = 4
MIN_BAND = 64
# The most queries whose scores are held in memory at once.
QUERY_BLOCK = 256


def causal_attention(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
) -> Float[Array, "b t n h"]:
    """Computes causal attention with the fastest kernel that `options` allows.

        out[i] = sum over j <= i of softmax_j(scale * q[i] . k[j]) * v[j]

    No query sees a later key, so padding on the right needs no mask.
    """
    if Kernel.SPLASH in options.kernels:
        from tunix_like.kernels import tpu  # Pallas is slow to import

        return tpu.causal(q, k, v, options)
    if Kernel.CUDNN_CAUSAL in options.kernels:
        return cudnn.causal(q, k, v, options)
    return plain_causal(q, k, v, options)


def plain_causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
) -> Float[Array, "b t n h"]:
    """Computes causal attention in plain XLA, with memory that is linear in the length.

    The queries are cut into a few consecutive bands, and each band skips the keys after its end.
    """
    batch, length, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    q = q.reshape(batch, length, kv_heads, -1, head_dim).transpose(0, 2, 1, 3, 4)  # [b, k, t, g, h]
    k = k.swapaxes(1, 2)  # [b, k, t, h]
    v = v.swapaxes(1, 2)

    band_size = length // _band_count(length)
    bands = []
    for start in range(0, length, band_size):
        end = start + band_size
        bands.append(_attend_band(q[:, :, start:end], k[:, :, :end], v[:, :, :end], start, options))
    out = jnp.concatenate(bands, 2)
    return out.transpose(0, 2, 1, 3, 4).reshape(batch, length, heads, head_dim)


def _band_count(length: int) -> int:
    """Returns the largest number of equal bands into which a sequence can be cut."""
    for count in range(MAX_BANDS, 1, -1):
        if length % (count * MIN_BAND) == 0:
            return count
    return 1


def _attend_band(
    q: Float[Array, "b k t g h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    start: int,
    options: AttentionOptions,
) -> Float[Array, "b k t g h"]:
    """Attends with a band whose first query is at position `start`, a block of queries at a time.

    The backward pass recomputes each block's scores, so only one block of them is ever in memory.
    """
    band_size = q.shape[2]
    if band_size <= QUERY_BLOCK:
        return _attend(q, k, v, start, options)
    block_size = math.gcd(band_size, QUERY_BLOCK)

    @jax.checkpoint
    def attend_block(offset: Array) -> Array:
        queries = jax.lax.dynamic_slice_in_dim(q, offset, block_size, 2)
        return _attend(queries, k, v, start + offset, options)

    blocks = jax.lax.map(attend_block, jnp.arange(0, band_size, block_size))
    return jnp.moveaxis(blocks, 0, 2).reshape(q.shape)


def _attend(
    q: Float[Array, "b k t g h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    start: int | Array,
    options: AttentionOptions,
) -> Float[Array, "b k t g h"]:
    """Attends with consecutive queries from position `start`. The keys start at position 0."""
    batch, kv_heads, query_count, group_size, head_dim = q.shape
    key_count = k.shape[2]

    # With a sliding window, only the keys that some query can see are read.
    keys_read = min(key_count, query_count + (options.window or key_count))
    first_key = jnp.maximum(start + query_count - keys_read, 0) if keys_read < key_count else 0
    k = jax.lax.dynamic_slice_in_dim(k, first_key, keys_read, 2)
    v = jax.lax.dynamic_slice_in_dim(v, first_key, keys_read, 2)

    # The g heads that share a key-value head are treated as g queries at the same position.
    query_positions = (start + jnp.arange(query_count * group_size) // group_size)[:, None]
    key_positions = first_key + jnp.arange(keys_read)
    distance = query_positions - key_positions
    visible = distance >= 0
    if options.window is not None:
        visible &= distance < options.window

    queries = q.reshape(batch, kv_heads, query_count * group_size, head_dim)
    scores = options.scores(einsum_float32("bkth,bksh->bkts", queries, k))
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return einsum("bkts,bksh->bkth", weights.astype(v.dtype), v).reshape(q.shape)
