"""Attention on TPUs: JAX's splash kernel for whole sequences, and a Pallas kernel for a partly filled cache."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from tunix_like.kernels import remat
from tunix_like.kernels.attention_options import MASKED, AttentionOptions
from tunix_like.shapes import round_up

LANES, SUBLANES = 128, 16  # the tile of a bfloat16 array
LARGEST_BLOCK = 512
# Splash's backward pass holds about sixteen blocks of [block, head size] in VMEM, of which a v5e has 16 MiB.
LARGEST_BLOCK_BYTES = 2**19
CACHE_BLOCK = 256
# What the decode kernel plans to hold in VMEM. The rest is left to the compiler.
DECODE_VMEM_BYTES = 8 * 2**20


def _pad(x: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, round_up(x.shape[axis], multiple) - x.shape[axis]
    return jnp.pad(x, padding)


def _scale_queries(q: Array, options: AttentionOptions) -> Array:
    """Splash takes no scale, so it goes into the queries. Decoding does the same, and so gets the same scores.

    The product is taken in float32. In bfloat16 the scale itself would be rounded, which biases every score alike.
    """
    return (q.astype(jnp.float32) * options.scale).astype(q.dtype)


def _splash_block(width: int, head_bytes: int) -> int:
    """The smallest block that covers `width` in as few blocks as VMEM allows.

    The width is padded to suit the block. A block that had to divide it would be 128 at widths such as 640 and 896,
    and each step of the kernel's grid has a fixed cost.
    """
    largest = min(LARGEST_BLOCK, max(LARGEST_BLOCK_BYTES // head_bytes // LANES, 1) * LANES)
    blocks = math.ceil(width / largest)
    return round_up(math.ceil(width / blocks), LANES)


def _in_full_precision(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Splash's products take the default precision, at which a TPU rounds float32 inputs to bfloat16.

    The backward pass is traced after the forward call has returned, so it needs a setting of its own.
    """

    def call(*inputs: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return kernel(*inputs)

    def forward(*inputs: Array) -> tuple[Array, Callable[..., Any]]:
        with jax.default_matmul_precision("highest"):
            return jax.vjp(kernel, *inputs)

    def backward(pullback: Callable[..., Any], grad: Array) -> tuple[Array, ...]:
        with jax.default_matmul_precision("highest"):
            return pullback(grad)

    precise = jax.custom_vjp(call)
    precise.defvjp(forward, backward)
    return precise


def causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
    interpret: bool = False,
) -> Float[Array, "b t n h"]:
    """Each query attends to the keys at and before its own position."""
    _, t, _, h = q.shape
    block = _splash_block(t, round_up(h, LANES) * q.dtype.itemsize)
    q, k, v = (
        _pad(_pad(x.swapaxes(1, 2), 2, block), 3, LANES) for x in (_scale_queries(q, options), k, v)
    )
    attend: Callable[..., Array] = functools.partial(
        _splash, block=block, options=options, interpret=interpret
    )
    if q.dtype == jnp.float32:
        attend = _in_full_precision(attend)
    return attend(q, k, v)[:, :, :t, :h].swapaxes(1, 2)


def _splash(
    q: Float[Array, "b n t h"],
    k: Array,
    v: Array,
    *,
    block: int,
    options: AttentionOptions,
    interpret: bool,
) -> Array:
    _, heads, size, _ = q.shape
    mask = (
        splash.LocalMask((size, size), (options.window - 1, 0), 0)
        if options.window
        else splash.CausalMask((size, size))
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        attn_logits_soft_cap=options.soft_cap,
        residual_checkpoint_name=remat.KEPT,
        interpret=interpret,
    )
    out: Any = jax.vmap(kernel)(q, k, v)
    return out


def _cache_block(size: int) -> int:
    """The number of keys that the decode kernel reads at once. The last block may reach past the cache's end."""
    return math.gcd(size, CACHE_BLOCK) if size % LANES == 0 else min(size, CACHE_BLOCK)


def _heads_at_once(q: Float[Array, "b k t h"], block: int) -> int:
    """The most key-value heads whose blocks fit in VMEM together, among the numbers that divide the heads."""
    _, heads, queries, h = q.shape
    lanes = round_up(h, LANES)
    inputs = (queries + 2 * block) * lanes * q.dtype.itemsize
    outputs = queries * (lanes + 2 * LANES) * 4
    scores_and_weights = 2 * queries * round_up(block, LANES) * 4
    # Pallas keeps two copies of each block, so that one is transferred while the other is in use.
    head_bytes = 2 * (inputs + outputs) + scores_and_weights
    most = max(DECODE_VMEM_BYTES // head_bytes, 1)
    return max(count for count in range(1, min(heads, most) + 1) if heads % count == 0)


def cached(
    q: Float[Array, "b k t h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    options: AttentionOptions,
    interpret: bool = False,
) -> tuple[Float[Array, "b k t h"], Float[Array, "b k t"]]:
    """Each row reads its own filled blocks. Past them the block index stands still, so nothing more is fetched."""
    t = q.shape[2]
    q = _pad(_scale_queries(q, options), 2, SUBLANES)
    b, heads, queries, h = q.shape
    size = k.shape[2]
    block = _cache_block(size)
    heads_at_once = _heads_at_once(q, block)

    def whole(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads_at_once, queries, width), lambda row, group, i, filled: (row, group, 0, 0)
        )

    def filled_block(row: Any, group: Any, i: Any, filled: Any) -> tuple:
        return row, group, jnp.minimum(i, jax.lax.div(jnp.maximum(filled[row] - 1, 0), block)), 0

    cache = pl.BlockSpec((None, heads_at_once, block, h), filled_block)
    statistic = jax.ShapeDtypeStruct(
        (b, heads, queries, LANES), jnp.float32
    )  # one value, in every lane
    out, top, total = pl.pallas_call(
        functools.partial(
            _cached_kernel,
            options=dataclasses.replace(options, scale=1.0),
            overhangs=size % block > 0,
        ),
        out_shape=[jax.ShapeDtypeStruct(q.shape, jnp.float32), statistic, statistic],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(b, heads // heads_at_once, pl.cdiv(size, block)),
            in_specs=[whole(h), cache, cache],
            out_specs=[whole(h), whole(LANES), whole(LANES)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="cached_attention",
    )(filled, q, k, v)
    total = jnp.maximum(total[:, :, :t, :1], 1)  # 0 only in an empty row
    return out[:, :, :t] / total, top[:, :, :t, 0] + jnp.log(total[..., 0])


def _cached_kernel(
    filled: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    top: Any,
    total: Any,
    *,
    options: AttentionOptions,
    overhangs: bool,
) -> None:
    length, start = filled[pl.program_id(0)], pl.program_id(2) * k.shape[1]
    precision = jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    dot = functools.partial(
        jax.lax.dot_general, precision=precision, preferred_element_type=jnp.float32
    )

    @pl.when(start == 0)
    def _() -> None:
        out[...], total[...] = jnp.zeros(out.shape, out.dtype), jnp.zeros(total.shape, total.dtype)
        top[...] = jnp.full(top.shape, MASKED, top.dtype)

    @pl.when(start < length)
    def _() -> None:
        for head in range(q.shape[0]):
            scores = options.scores(dot(q[head], k[head], (((1,), (1,)), ((), ()))))
            scores = jnp.where(
                start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) < length,
                scores,
                MASKED,
            )
            new_top = jnp.maximum(top[head], scores.max(1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_top[:, :1]), jnp.exp(top[head] - new_top)
            values = v[head]
            if (
                overhangs
            ):  # what lies past the cache's end may be NaN, which a weight of zero would not cancel
                is_filled = start + jax.lax.broadcasted_iota(jnp.int32, values.shape, 0) < length
                values = jnp.where(is_filled, values.astype(jnp.float32), 0).astype(v.dtype)
            out[head] = shrink[:, :1] * out[head] + dot(
                weights.astype(v.dtype), values, (((1,), (0,)), ((), ()))
            )
            top[head], total[head] = new_top, shrink * total[head] + weights.sum(1, keepdims=True)
