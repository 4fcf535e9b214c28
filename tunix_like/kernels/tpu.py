"""Attention on TPUs: JAX's splash kernel for whole sequences, and a Pallas kernel for a partly filled cache."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from tunix_like.kernels import remat
from tunix_like.kernels.rule import MASKED, Rule
from tunix_like.shapes import round_up

LANES, SUBLANES = 128, 16  # the tile of a bfloat16 array
LARGEST_BLOCK = 512


def _pad(x: Array, axis: int, multiple: int) -> Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, round_up(x.shape[axis], multiple) - x.shape[axis]
    return jnp.pad(x, padding)


def causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    rule: Rule,
    interpret: bool = False,
) -> Float[Array, "b t n h"]:
    _, t, heads, h = q.shape
    q, k, v = (_pad(_pad(x.swapaxes(1, 2), 2, LANES), 3, LANES) for x in (q * rule.scale, k, v))
    size = q.shape[2]
    block = math.gcd(size, LARGEST_BLOCK)
    mask = splash.LocalMask((size, size), (rule.window - 1, 0), 0) if rule.window else splash.CausalMask((size, size))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        attn_logits_soft_cap=rule.soft_cap,
        residual_checkpoint_name=remat.KEPT,
        interpret=interpret,
    )
    out: Any = jax.vmap(kernel)(q, k, v)
    return out[:, :, :t, :h].swapaxes(1, 2)


def cached(
    q: Float[Array, "b k t h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    rule: Rule,
    interpret: bool = False,
) -> tuple[Float[Array, "b k t h"], Float[Array, "b k t"]]:
    """Each row reads its own filled blocks. Past them the block index stands still, so nothing more is fetched."""
    t, q = q.shape[2], _pad(q, 2, SUBLANES)
    b, heads, queries, h = q.shape
    block = math.gcd(k.shape[2], LARGEST_BLOCK // 2) if k.shape[2] % LANES == 0 else k.shape[2]

    def whole(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, queries, width), lambda row, i, filled: (row, 0, 0, 0))

    def filled_block(row: Any, i: Any, filled: Any) -> tuple:
        return row, 0, jnp.minimum(i, jax.lax.div(jnp.maximum(filled[row] - 1, 0), block)), 0

    cache = pl.BlockSpec((None, heads, block, h), filled_block)
    statistic = jax.ShapeDtypeStruct((b, heads, queries, LANES), jnp.float32)  # one value, in every lane
    out, top, total = pl.pallas_call(
        functools.partial(_cached_kernel, rule=rule),
        out_shape=[jax.ShapeDtypeStruct(q.shape, jnp.float32), statistic, statistic],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(b, k.shape[2] // block),
            in_specs=[whole(h), cache, cache],
            out_specs=[whole(h), whole(LANES), whole(LANES)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="cached_attention",
    )(filled, q, k, v)
    total = jnp.maximum(total[:, :, :t, :1], 1)  # 0 only in an empty row
    return out[:, :, :t] / total, top[:, :, :t, 0] + jnp.log(total[..., 0])


def _cached_kernel(filled: Any, q: Any, k: Any, v: Any, out: Any, top: Any, total: Any, *, rule: Rule) -> None:
    length, start = filled[pl.program_id(0)], pl.program_id(1) * k.shape[1]
    precision = jax.lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    dot = functools.partial(jax.lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(start == 0)
    def _() -> None:
        out[...], total[...] = jnp.zeros(out.shape, out.dtype), jnp.zeros(total.shape, total.dtype)
        top[...] = jnp.full(top.shape, MASKED, top.dtype)

    @pl.when(start < length)
    def _() -> None:
        for head in range(q.shape[0]):
            scores = rule.scores(dot(q[head], k[head], (((1,), (1,)), ((), ()))))
            scores = jnp.where(start + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) < length, scores, MASKED)
            new_top = jnp.maximum(top[head], scores.max(1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_top[:, :1]), jnp.exp(top[head] - new_top)
            out[head] = shrink[:, :1] * out[head] + dot(weights.astype(v.dtype), v[head], (((1,), (0,)), ((), ())))
            top[head], total[head] = new_top, shrink * total[head] + weights.sum(1, keepdims=True)
