"""Attention on TPUs: JAX's splash kernel for whole sequences, and a Pallas kernel for a KV cache.

Shapes: b sequences, t queries, s cache size, n query heads, k key-value heads, h head size. VMEM is
the TPU's small on-chip memory, which holds the blocks that a kernel is working on.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from tunix_like.kernels import remat
from tunix_like.kernels.attention_options import MASKED, AttentionOptions
from tunix_like.shapes import round_up

Pullback = Callable[[Array], tuple[Array, ...]]

# A bfloat16 array is stored in tiles of [SUBLANES, LANES].
LANES = 128
SUBLANES = 16
FLOAT32_BYTES = 4

MAX_SPLASH_BLOCK = 512
# Splash's backward pass holds about sixteen blocks of [block, h] in VMEM, and a v5e has 16 MiB.
MAX_SPLASH_BLOCK_BYTES = 2**19

MAX_CACHE_BLOCK = 256
# What the decode kernel plans to hold in VMEM. The rest is left to the compiler.
DECODE_VMEM_BYTES = 8 * 2**20

# The dimension numbers of `dot_general` for two matrices.
A_TIMES_B = (((1,), (0,)), ((), ()))
A_TIMES_B_TRANSPOSED = (((1,), (1,)), ((), ()))


def _pad_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, round_up(x.shape[axis], multiple) - x.shape[axis])
    return jnp.pad(x, padding)


def _scale_queries(q: Array, options: AttentionOptions) -> Array:
    """Multiplies the queries by the scale, since splash takes none.

    Decoding does the same, and so gets the same scores. The product is taken in float32: in
    bfloat16 the scale itself would be rounded, which biases every score alike.
    """
    return (q.astype(jnp.float32) * options.scale).astype(q.dtype)


def causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
    interpret: bool = False,
) -> Float[Array, "b t n h"]:
    """Computes attention in which each query sees the keys at and before its own position."""
    _, length, _, head_dim = q.shape
    block_size = _splash_block_size(length, round_up(head_dim, LANES) * q.dtype.itemsize)

    def to_splash_layout(x: Array) -> Array:  # [b, heads, padded t, padded h]
        x = _pad_to_multiple(x.swapaxes(1, 2), 2, block_size)
        return _pad_to_multiple(x, 3, LANES)

    q = to_splash_layout(_scale_queries(q, options))
    k = to_splash_layout(k)
    v = to_splash_layout(v)
    attend: Callable[..., Array] = functools.partial(
        _splash, block_size=block_size, options=options, interpret=interpret
    )
    if q.dtype == jnp.float32:
        attend = _in_full_precision(attend)
    return attend(q, k, v)[:, :, :length, :head_dim].swapaxes(1, 2)


def _splash_block_size(length: int, head_bytes: int) -> int:
    """Returns the smallest block size that covers `length` in as few blocks as VMEM allows.

    The length is padded to suit the block. A block that had to divide it would be 128 at lengths
    such as 640 and 896, and each step of the kernel's grid has a fixed cost.
    """
    largest_in_vmem = max(MAX_SPLASH_BLOCK_BYTES // head_bytes // LANES, 1) * LANES
    block_count = math.ceil(length / min(MAX_SPLASH_BLOCK, largest_in_vmem))
    return round_up(math.ceil(length / block_count), LANES)


def _in_full_precision(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps a kernel so that the products of both of its passes keep all of float32's precision.

    Splash's products take the default precision, at which a TPU rounds float32 inputs to bfloat16.
    The backward pass is traced after the forward call has returned, so it needs its own setting.
    """

    def call(*inputs: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return kernel(*inputs)

    def forward(*inputs: Array) -> tuple[Array, Pullback]:
        with jax.default_matmul_precision("highest"):
            return jax.vjp(kernel, *inputs)

    def backward(pullback: Pullback, grad: Array) -> tuple[Array, ...]:
        with jax.default_matmul_precision("highest"):
            return pullback(grad)

    precise_kernel = jax.custom_vjp(call)
    precise_kernel.defvjp(forward, backward)
    return precise_kernel


def _splash(
    q: Float[Array, "b n t h"],
    k: Float[Array, "b k t h"],
    v: Float[Array, "b k t h"],
    *,
    block_size: int,
    options: AttentionOptions,
    interpret: bool,
) -> Float[Array, "b n t h"]:
    _, heads, length, _ = q.shape
    mask: splash.Mask
    if options.window:
        mask = splash.LocalMask((length, length), window_size=(options.window - 1, 0), offset=0)
    else:
        mask = splash.CausalMask((length, length))
    block_sizes = splash.BlockSizes(
        block_q=block_size,
        block_kv=block_size,
        block_q_dkv=block_size,
        block_kv_dkv=block_size,
        block_q_dq=block_size,
        block_kv_dq=block_size,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=block_sizes,
        attn_logits_soft_cap=options.soft_cap,
        residual_checkpoint_name=remat.KEPT,
        interpret=interpret,
    )
    return cast(Array, jax.vmap(kernel)(q, k, v))


def cached(
    q: Float[Array, "b k t h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    options: AttentionOptions,
    interpret: bool = False,
) -> tuple[Float[Array, "b k t h"], Float[Array, "b k t"]]:
    """Attends to the first `filled` keys of each cache. Returns the output and the log-sum-exp.

    The kernel's grid is (sequence, group of key-value heads, block of the cache).
    """
    query_count = q.shape[2]
    q = _pad_to_multiple(_scale_queries(q, options), 2, SUBLANES)
    batch, kv_heads, padded_queries, head_dim = q.shape
    cache_size = k.shape[2]
    block_size = _cache_block_size(cache_size)
    heads_at_once = _heads_at_once(q, block_size)

    def query_index(sequence: Array, heads: Array, block: Array, filled: Array) -> tuple:
        return sequence, heads, 0, 0

    def cache_index(sequence: Array, heads: Array, block: Array, filled: Array) -> tuple:
        # Past the last filled block the index stands still, so nothing more is fetched.
        last_filled_block = jax.lax.div(jnp.maximum(filled[sequence] - 1, 0), block_size)
        return sequence, heads, jnp.minimum(block, last_filled_block), 0

    query_spec = pl.BlockSpec((None, heads_at_once, padded_queries, head_dim), query_index)
    cache_spec = pl.BlockSpec((None, heads_at_once, block_size, head_dim), cache_index)
    # A statistic is one number for each query, repeated in every lane.
    statistic_spec = pl.BlockSpec((None, heads_at_once, padded_queries, LANES), query_index)
    statistic_shape = jax.ShapeDtypeStruct((batch, kv_heads, padded_queries, LANES), jnp.float32)

    kernel = functools.partial(
        _cached_kernel,
        options=dataclasses.replace(options, scale=1.0),  # the queries are scaled already
        last_block_overhangs=cache_size % block_size > 0,
    )
    weighted_values, max_score, weight_sum = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(q.shape, jnp.float32), statistic_shape, statistic_shape],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, kv_heads // heads_at_once, pl.cdiv(cache_size, block_size)),
            in_specs=[query_spec, cache_spec, cache_spec],
            out_specs=[query_spec, statistic_spec, statistic_spec],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="cached_attention",
    )(filled, q, k, v)

    weight_sum = jnp.maximum(weight_sum[:, :, :query_count, :1], 1)  # only an empty cache gives 0
    out = weighted_values[:, :, :query_count] / weight_sum
    lse = max_score[:, :, :query_count, 0] + jnp.log(weight_sum[..., 0])
    return out, lse


def _cache_block_size(cache_size: int) -> int:
    """Returns how many keys the decode kernel reads at once. The last block may overhang."""
    if cache_size % LANES == 0:
        return math.gcd(cache_size, MAX_CACHE_BLOCK)
    return min(cache_size, MAX_CACHE_BLOCK)


def _heads_at_once(q: Float[Array, "b k t h"], block_size: int) -> int:
    """Returns the largest divisor of k for which that many heads' blocks fit in VMEM together."""
    _, kv_heads, query_count, head_dim = q.shape
    padded_dim = round_up(head_dim, LANES)
    input_bytes = (query_count + 2 * block_size) * padded_dim * q.dtype.itemsize
    output_bytes = query_count * (padded_dim + 2 * LANES) * FLOAT32_BYTES
    score_and_weight_bytes = 2 * query_count * round_up(block_size, LANES) * FLOAT32_BYTES
    # Pallas keeps two copies of each block, so that one is transferred while the other is in use.
    bytes_per_head = 2 * (input_bytes + output_bytes) + score_and_weight_bytes
    heads_that_fit = min(kv_heads, max(DECODE_VMEM_BYTES // bytes_per_head, 1))
    return max(count for count in range(1, heads_that_fit + 1) if kv_heads % count == 0)


def _cached_kernel(
    filled: jax.Ref,  # [b]
    q: jax.Ref,  # [heads, t, h]
    k: jax.Ref,  # [heads, block, h]
    v: jax.Ref,  # [heads, block, h]
    weighted_values: jax.Ref,  # [heads, t, h]
    max_score: jax.Ref,  # [heads, t, LANES]
    weight_sum: jax.Ref,  # [heads, t, LANES]
    *,
    options: AttentionOptions,
    last_block_overhangs: bool,
) -> None:
    """Adds one block of a cache to the running totals of an online softmax, its three outputs."""
    length = filled[pl.program_id(0)]
    block_start = pl.program_id(2) * k.shape[1]
    precision = jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    dot = functools.partial(
        jax.lax.dot_general, precision=precision, preferred_element_type=jnp.float32
    )

    def is_filled(shape: tuple[int, ...], key_axis: int) -> Array:
        return block_start + jax.lax.broadcasted_iota(jnp.int32, shape, key_axis) < length

    @pl.when(block_start == 0)
    def initialize() -> None:
        zero_values = jnp.zeros(weighted_values.shape, weighted_values.dtype)
        zero_sum = jnp.zeros(weight_sum.shape, weight_sum.dtype)
        weighted_values[...] = zero_values
        weight_sum[...] = zero_sum
        max_score[...] = jnp.full(max_score.shape, MASKED, max_score.dtype)

    @pl.when(block_start < length)
    def add_block() -> None:
        for head in range(q.shape[0]):
            scores = options.scores(dot(q[head], k[head], A_TIMES_B_TRANSPOSED))
            scores = jnp.where(is_filled(scores.shape, key_axis=1), scores, MASKED)
            new_max = jnp.maximum(max_score[head], scores.max(1, keepdims=True))
            weights = jnp.exp(scores - new_max[:, :1])
            rescale = jnp.exp(max_score[head] - new_max)  # for the totals so far

            values = v[head]
            if last_block_overhangs:
                # What lies past the cache's end may be NaN, which a weight of 0 would not cancel.
                has_value = is_filled(values.shape, key_axis=0)
                values = jnp.where(has_value, values.astype(jnp.float32), 0).astype(v.dtype)

            earlier_values = rescale[:, :1] * weighted_values[head]
            weighted_values[head] = earlier_values + dot(weights.astype(v.dtype), values, A_TIMES_B)
            new_sum = rescale * weight_sum[head] + weights.sum(1, keepdims=True)
            max_score[head] = new_max
            weight_sum[head] = new_sum
