"""Attention to a cache of keys and values, which reads only the part that is filled.

A cache is a ring: position p lies at index p modulo its size. Only a layer with a window ever goes round.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int

from tunix_like.devices import chips, sharding
from tunix_like.kernels import cudnn
from tunix_like.kernels.attention_options import MASKED, AttentionOptions, Kernel
from tunix_like.kernels.matmul import contract_wide, project
from tunix_like.shapes import bucket

KEY_BLOCK = 128
MOST_BLOCKS = 8
MOST_SUMMED_QUERIES = 8
LOOP_SECONDS = 1e-4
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
    options: AttentionOptions,
) -> Partial:
    """Each query attends to what its row holds of positions before `filled`, and within its `bounds` if given."""
    (b, t, n, h), (kv_heads, size) = q.shape, k.shape[1:3]
    if bounds is None and Kernel.CUDNN_DECODE in options.kernels:
        return cudnn.cached(q, k, v, jnp.minimum(filled, size), options)
    q = q.reshape(b, t, kv_heads, -1, h).swapaxes(1, 2).reshape(b, kv_heads, -1, h)
    if (
        bounds is None
        and Kernel.PALLAS_DECODE in options.kernels
        and q.shape[2] <= MOST_FUSED_QUERIES
    ):
        from tunix_like.kernels import tpu  # Pallas is slow to import

        out, lse = tpu.cached(q, k, v, jnp.minimum(filled, size), options)
    else:
        out, lse = plain_cached(
            q, k, v, filled, None if bounds is None else bounds.repeat(n // kv_heads, 1), options
        )
    out = out.reshape(b, kv_heads, t, -1, h).swapaxes(1, 2).reshape(b, t, n, h)
    return out, lse.reshape(b, kv_heads, t, -1).swapaxes(1, 2).reshape(b, t, n)


def merge(a: Partial, b: Partial) -> Partial:
    """Attention over the union of two sets of keys."""
    share = jax.nn.sigmoid(a[1] - b[1])[..., None]
    return share * a[0] + (1 - share) * b[0], jnp.logaddexp(a[1], b[1])


def ring_positions(
    filled: Int[Array, " b"], index: Int[Array, " s"], size: int
) -> Int[Array, "b s"]:
    """The position that lies at each index of a ring. It is negative where nothing does."""
    return filled[:, None] - 1 - (filled[:, None] - 1 - index) % size


def _sums_products(queries: int) -> bool:
    """A GPU copies a block out of the cache for a matrix product, but reads it in place for a sum of products."""
    return sharding.platform() == "gpu" and queries <= MOST_SUMMED_QUERIES


def _block_size(queries: int, k: Float[Array, "b k s h"]) -> int:
    """The keys to read at once, for this many queries to each key head."""
    size, least = k.shape[2], KEY_BLOCK
    if _sums_products(queries):
        # A GPU waits for the host on each turn of a loop, so a block must take longer to read than that.
        chip = (
            chips.identify(jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0])
            or chips.CHIPS["a100"]
        )
        bytes_per_key = 2 * k.size // size * k.dtype.itemsize
        least = bucket(max(int(LOOP_SECONDS * chip.bandwidth / bytes_per_key), KEY_BLOCK // 4))
    elif sharding.platform() == "gpu" and queries <= MOST_FUSED_QUERIES:
        return size  # a prompt's row is mostly full, and reading all of it costs less than copying most of it
    if size <= least or size % (KEY_BLOCK // 4):
        return size
    if _sums_products(queries):
        return next(
            block for block in range(max(least, size // MOST_BLOCKS), size + 1) if size % block == 0
        )
    return math.gcd(size, bucket(size // MOST_BLOCKS, least=least))


def plain_cached(
    q: Float[Array, "b k t h"],
    k: Array,
    v: Array,
    filled: Array,
    bounds: Array | None,
    options: AttentionOptions,
) -> Partial:
    """Plain XLA, a block of keys at a time, up to the fullest row."""
    size, block = k.shape[2], _block_size(q.shape[2], k)
    by_summing = _sums_products(q.shape[2])

    def attend(start: Array | int) -> Partial:
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, block, 2) for x in (k, v))
        index = start + jnp.arange(block)
        visible = index < filled[:, None, None]
        if bounds is not None:
            positions = ring_positions(filled, index, size)[:, None]
            visible &= (positions >= bounds[..., :1]) & (positions <= bounds[..., 1:])
        if by_summing:
            products = (q[:, :, :, None].astype(jnp.float32) * keys[:, :, None]).sum(-1)
        else:
            products = project(q, keys, contract_wide)
        scores = jnp.where(visible[:, None], options.scores(products), MASKED)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        if by_summing:
            # Left to choose the terms' layout, XLA would follow the weights, and transpose the whole cache to suit.
            terms = with_layout_constraint(
                weights[..., None] * values[:, :, None], Layout(tuple(range(5)))
            )
            out = terms.sum(-2)
        else:
            out = contract_wide("bkts,bksh->bkth", weights.astype(v.dtype), values)
        return out / total, (top + jnp.log(total))[..., 0]

    if block == size:
        return attend(0)
    nothing = jnp.zeros(q.shape, jnp.float32), jnp.full(q.shape[:-1], MASKED, jnp.float32)
    blocks = (jnp.minimum(filled.max(), size) + block - 1) // block
    return jax.lax.fori_loop(0, blocks, lambda i, seen: merge(seen, attend(i * block)), nothing)
