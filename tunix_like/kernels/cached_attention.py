"""Attention to a cache of keys and values, which reads only the part that is filled."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.kernels import cudnn
from tunix_like.kernels.attention import MASKED
from tunix_like.kernels.matmul import contract_wide

KEY_BLOCK = 128

# Attention over some of the keys: the weighted values, and the log of the summed weights.
Partial = tuple[Float[Array, "*q n h"], Float[Array, "*q n"]]


def cached_attention(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    scale: float,
) -> Partial:
    """Every query of a row attends to the row's first `filled` entries."""
    return (cudnn.cached if cudnn.supports(q) else plain_cached)(q, k, v, filled, scale)


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the union of two sets of keys."""
    share = jax.nn.sigmoid(a[1] - b[1])[..., None]
    return share * a[0] + (1 - share) * b[0], jnp.logaddexp(a[1], b[1])


def plain_cached(q: Array, k: Array, v: Array, filled: Array, scale: float) -> Partial:
    """Plain XLA, a block of keys at a time, up to the fullest row."""
    b, t, n, h = q.shape
    kv_heads, size = k.shape[1:3]
    block = size if size <= KEY_BLOCK else math.gcd(size, KEY_BLOCK)
    q = q.reshape(b, t, kv_heads, -1, h).swapaxes(1, 2).reshape(b, kv_heads, -1, h)

    def attend(start: Array | int) -> Partial:
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, block, 2) for x in (k, v))
        scores = contract_wide("bkth,bksh->bkts", q, keys) * scale
        scores = jnp.where(start + jnp.arange(block) < filled[:, None, None, None], scores, MASKED)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out = contract_wide("bkts,bksh->bkth", weights.astype(v.dtype), values)
        return out / total, (top + jnp.log(total))[..., 0]

    if block == size:
        out, lse = attend(0)
    else:
        nothing = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], MASKED, jnp.float32)
        blocks = (filled.max() + block - 1) // block
        out, lse = jax.lax.fori_loop(0, blocks, lambda i, seen: merge(seen, attend(i * block)), nothing)
    out = out.reshape(b, kv_heads, t, -1, h).swapaxes(1, 2).reshape(b, t, n, h)
    return out, lse.reshape(b, kv_heads, t, -1).swapaxes(1, 2).reshape(b, t, n)
