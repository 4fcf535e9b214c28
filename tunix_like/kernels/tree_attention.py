"""Attention straight on a flat list of tokens that form trees, for CPUs.

The list is in depth-first order, so a token is seen by those from itself up to its `end`. A loop visits only the tiles
in which some query sees some key. So a shared prefix attends once, and no shape depends on the sequences' lengths.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from tunix_like.kernels import remat
from tunix_like.kernels.attention_options import MASKED, AttentionOptions
from tunix_like.kernels.matmul import contract_wide

TILE = 64


class Forest(NamedTuple):
    positions: Int[Array, " t"]
    ends: Int[Array, " t"]  # one past each token's last descendant


def tree_attention(
    q: Float[Array, "t n h"],
    k: Float[Array, "t k h"],
    v: Float[Array, "t k h"],
    forest: Forest,
    options: AttentionOptions,
) -> Float[Array, "t n h"]:
    (t, _, h), size = q.shape, math.gcd(len(q), TILE)

    def tiled(x: Array) -> Array:
        """`[tiles, key heads, tokens * heads for each, h]`"""
        return (
            x.reshape(t // size, size, k.shape[1], -1, h)
            .swapaxes(1, 2)
            .reshape(t // size, k.shape[1], -1, h)
        )

    out = _attend(
        tiled(q), tiled(k), tiled(v), Forest(*(x.reshape(-1, size) for x in forest)), options
    )
    return out.reshape(t // size, k.shape[1], size, -1, h).swapaxes(1, 2).reshape(q.shape)


def _over_tiles(
    forest: Forest, options: AttentionOptions, group: int, visit: Callable[..., Any], start: Any
) -> Any:
    """Folds `visit(i, j, visible, state)` over each tile i of queries that sees something of a tile j of keys."""
    (count, size), (positions, ends) = forest.ends.shape, forest
    needed = jnp.tri(count, dtype=bool) & (ends.max(1) > size * jnp.arange(count)[:, None])
    if options.window:
        needed &= positions.min(1)[:, None] - positions.max(1) < options.window
    pairs, own = (
        jnp.flatnonzero(needed, size=count * (count + 1) // 2),
        jnp.arange(size * group) // group,
    )

    def step(n: Array, state: Any) -> Any:
        i, j = jnp.divmod(pairs[n], count)
        queries = i * size + own
        visible = (j * size + jnp.arange(size)[:, None] <= queries) & (queries < ends[j][:, None])
        if options.window:
            visible &= positions[i].repeat(group) - positions[j][:, None] < options.window
        return visit(i, j, visible, state)

    return jax.lax.fori_loop(0, needed.sum(), step, start)


def _put(whole: Array, i: Array, tile: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(whole, tile, i, 0, allow_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(q: Array, k: Array, v: Array, forest: Forest, options: AttentionOptions) -> Array:
    return _forward(q, k, v, forest, options)[0]


def _forward(
    q: Array, k: Array, v: Array, forest: Forest, options: AttentionOptions
) -> tuple[Array, tuple]:
    def visit(
        i: Array, j: Array, visible: Array, state: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        out, top, total = state
        scores = jnp.where(
            visible.T, options.scores(contract_wide("kth,ksh->kts", q[i], k[j])), MASKED
        )
        new_top = jnp.maximum(top[i], scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - new_top), jnp.exp(top[i] - new_top)
        mixed = contract_wide("kts,ksh->kth", weights.astype(v.dtype), v[j])
        return (
            _put(out, i, shrink * out[i] + mixed),
            _put(top, i, new_top),
            _put(total, i, shrink * total[i] + weights.sum(-1, keepdims=True)),
        )

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = jnp.zeros(q.shape, jnp.float32), zeros + MASKED, zeros
    out, top, total = _over_tiles(forest, options, q.shape[2] // k.shape[2], visit, start)
    out, lse = (
        checkpoint_name(x, remat.KEPT)
        for x in ((out / total).astype(q.dtype), top + jnp.log(total))
    )
    return out, (q, k, v, forest, out, lse)


def _backward(
    options: AttentionOptions, saved: tuple, grad: Array
) -> tuple[Array, Array, Array, None]:
    q, k, v, forest, out, lse = saved
    # Scores are [keys, queries] here, and dq is transposed, so that no product needs its left side transposed.
    mean, lse, k_across = (grad.astype(jnp.float32) * out).sum(-1)[:, :, None], lse.mT, k.mT

    def visit(
        i: Array, j: Array, visible: Array, state: tuple[Array, Array, Array]
    ) -> tuple[Array, Array, Array]:
        dq, dk, dv = state
        scores, pull = jax.vjp(options.scores, contract_wide("ksh,kth->kst", k[j], q[i]))
        weights = jnp.where(visible, jnp.exp(scores - lse[i]), 0)
        push = pull(weights * (contract_wide("ksh,kth->kst", v[j], grad[i]) - mean[i]))[0].astype(
            q.dtype
        )
        return (
            _put(dq, i, dq[i] + contract_wide("khs,kst->kht", k_across[j], push)),
            _put(dk, j, dk[j] + contract_wide("kst,kth->ksh", push, q[i])),
            _put(dv, j, dv[j] + contract_wide("kst,kth->ksh", weights.astype(v.dtype), grad[i])),
        )

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q.mT, k, v))
    dq, dk, dv = (
        x.astype(q.dtype)
        for x in _over_tiles(forest, options, q.shape[2] // k.shape[2], visit, start)
    )
    return dq.mT, dk, dv, None


_attend.defvjp(_forward, _backward)
