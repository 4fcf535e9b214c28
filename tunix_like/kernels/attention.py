"""Causal attention over whole sequences, as training and prefill need it."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.kernels import cudnn
from tunix_like.kernels.attention_options import MASKED, AttentionOptions, Kernel
from tunix_like.kernels.matmul import contract, contract_wide

MAX_BANDS = 4
MIN_BAND = 64
QUERY_BLOCK = 256


def causal_attention(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
) -> Float[Array, "b t n h"]:
    """Each query attends to the keys at and before its own position. Padding on the right needs no mask."""
    if Kernel.SPLASH in options.kernels:
        from tunix_like.kernels import tpu  # Pallas is slow to import

        return tpu.causal(q, k, v, options)
    return (cudnn.causal if Kernel.CUDNN_CAUSAL in options.kernels else plain_causal)(
        q, k, v, options
    )


def plain_causal(q: Array, k: Array, v: Array, options: AttentionOptions) -> Array:
    """Attention in plain XLA. Bands of queries skip the keys after them, and memory is linear in the length."""
    b, t, n, h = q.shape
    q = q.reshape(b, t, k.shape[2], -1, h).transpose(0, 2, 1, 3, 4)  # [b, k, t, g, h]
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    size = t // max(
        count for count in range(1, MAX_BANDS + 1) if count == 1 or t % (count * MIN_BAND) == 0
    )
    bands = [
        _band(
            q[:, :, start : start + size],
            k[:, :, : start + size],
            v[:, :, : start + size],
            start,
            options,
        )
        for start in range(0, t, size)
    ]
    return jnp.concatenate(bands, 2).transpose(0, 2, 1, 3, 4).reshape(b, t, n, h)


def _band(q: Array, k: Array, v: Array, start: int, options: AttentionOptions) -> Array:
    size = q.shape[2]
    if size <= QUERY_BLOCK:
        return _attend(q, k, v, start, options)
    block = math.gcd(size, QUERY_BLOCK)

    @jax.checkpoint
    def one(offset: Array) -> Array:
        return _attend(
            jax.lax.dynamic_slice_in_dim(q, offset, block, 2), k, v, start + offset, options
        )

    return jnp.moveaxis(jax.lax.map(one, jnp.arange(0, size, block)), 0, 2).reshape(q.shape)


def _attend(q: Array, k: Array, v: Array, start: int | Array, options: AttentionOptions) -> Array:
    b, kv_heads, t, group, h = q.shape
    reach = min(k.shape[2], t + (options.window or k.shape[2]))
    first = jnp.maximum(start + t - reach, 0) if reach < k.shape[2] else 0
    k, v = (jax.lax.dynamic_slice_in_dim(x, first, reach, 2) for x in (k, v))
    distance = (start + jnp.arange(t * group) // group)[:, None] - (first + jnp.arange(reach))
    visible = (
        distance >= 0 if options.window is None else (distance >= 0) & (distance < options.window)
    )
    scores = options.scores(
        contract_wide("bkth,bksh->bkts", q.reshape(b, kv_heads, t * group, h), k)
    )
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED))
    return contract("bkts,bksh->bkth", weights.astype(v.dtype), v).reshape(q.shape)
