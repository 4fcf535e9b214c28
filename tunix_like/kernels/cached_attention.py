"""Attention to a cache of keys and values, which reads only the part that is filled.

A cache is a ring: position p lies at index p modulo its size. Only a layer with a window ever goes round.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels import cudnn
from tunix_like.kernels.matmul import contract_wide, project
from tunix_like.kernels.rule import MASKED, Rule
from tunix_like.shapes import bucket

KEY_BLOCK = 128
MOST_BLOCKS = 8
# The fused decode kernels hold all of a row's queries at once.
MOST_FUSED_QUERIES = 256

# Attention over some of the keys: the weighted values, and the log of the summed weights.
Partial = tuple[Float[Array, "*q n h"], Float[Array, "*q n"]]


def cached_attention(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    bounds: Int[Array, "b t 2"] | None,
    rule: Rule,
) -> Partial:
    """Each query attends to what its row holds of positions before `filled`, and within its `bounds` if given."""
    (b, t, n, h), (kv_heads, size) = q.shape, k.shape[1:3]
    if bounds is None and cudnn.supports(q, rule):
        return cudnn.cached(q, k, v, jnp.minimum(filled, size), rule)
    q = q.reshape(b, t, kv_heads, -1, h).swapaxes(1, 2).reshape(b, kv_heads, -1, h)
    if bounds is None and rule.fused and sharding.platform() == "tpu" and q.shape[2] <= MOST_FUSED_QUERIES:
        from tunix_like.kernels import tpu  # Pallas is slow to import

        out, lse = tpu.cached(q, k, v, jnp.minimum(filled, size), rule)
    else:
        out, lse = plain_cached(q, k, v, filled, None if bounds is None else bounds.repeat(n // kv_heads, 1), rule)
    out = out.reshape(b, kv_heads, t, -1, h).swapaxes(1, 2).reshape(b, t, n, h)
    return out, lse.reshape(b, kv_heads, t, -1).swapaxes(1, 2).reshape(b, t, n)


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the union of two sets of keys."""
    share = jax.nn.sigmoid(a[1] - b[1])[..., None]
    return share * a[0] + (1 - share) * b[0], jnp.logaddexp(a[1], b[1])


def ring_positions(filled: Int[Array, " b"], index: Int[Array, " s"], size: int) -> Int[Array, "b s"]:
    """The position that lies at each index of a ring. It is negative where nothing does."""
    return filled[:, None] - 1 - (filled[:, None] - 1 - index) % size


def plain_cached(
    q: Float[Array, "b k t h"], k: Array, v: Array, filled: Array, bounds: Array | None, rule: Rule
) -> Partial:
    """Plain XLA, a block of keys at a time, up to the fullest row."""
    size = k.shape[2]
    block = (
        size
        if size <= KEY_BLOCK or size % (KEY_BLOCK // 4)
        else math.gcd(size, bucket(size // MOST_BLOCKS, least=KEY_BLOCK))
    )

    def attend(start: Array | int) -> Partial:
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, block, 2) for x in (k, v))
        index = start + jnp.arange(block)
        visible = index < filled[:, None, None]
        if bounds is not None:
            positions = ring_positions(filled, index, size)[:, None]
            visible &= (positions >= bounds[..., :1]) & (positions <= bounds[..., 1:])
        scores = jnp.where(visible[:, None], rule.scores(project(q, keys, contract_wide)), MASKED)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out = contract_wide("bkts,bksh->bkth", weights.astype(v.dtype), values)
        return out / total, (top + jnp.log(total))[..., 0]

    if block == size:
        return attend(0)
    nothing = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], MASKED, jnp.float32)
    blocks = (jnp.minimum(filled.max(), size) + block - 1) // block
    return jax.lax.fori_loop(0, blocks, lambda i, seen: merge(seen, attend(i * block)), nothing)
