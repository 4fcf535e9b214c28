"""Flash attention on a flat list of tokens that form trees, for CPUs.

The list is in depth-first order, so a token is seen by the tokens from itself up to its `end`. It
is cut into tiles, and a loop visits only the pairs of tiles in which some query sees some key. So a
shared prefix attends once, and no shape depends on the sequences' lengths.

Shapes: n query heads, k key-value heads, h head size. In a tile there are s keys and
t = s * n / k queries for each key-value head.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from tunix_like.kernels import remat
from tunix_like.kernels.attention_options import MASKED, AttentionOptions
from tunix_like.kernels.matmul import einsum_float32

Carry = TypeVar("Carry")

TILE = 64


class Forest(NamedTuple):
    """The trees that a depth-first list of tokens forms.

    Attributes:
        positions: Each token's position in its sequence, which is its depth in its tree.
        ends: For each token, one past the index of its last descendant.
    """

    positions: Int[Array, " tokens"]
    ends: Int[Array, " tokens"]


class _OnlineSoftmax(NamedTuple):
    """Each query's running totals over the keys so far. A weight is exp(score - max_score)."""

    weighted_values: Float[Array, "tiles k t h"]
    max_score: Float[Array, "tiles k t 1"]
    weight_sum: Float[Array, "tiles k t 1"]


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    q: Float[Array, "tiles k t h"]
    k: Float[Array, "tiles k s h"]
    v: Float[Array, "tiles k s h"]
    forest: Forest
    out: Float[Array, "tiles k t h"]
    lse: Float[Array, "tiles k t 1"]


class _Gradients(NamedTuple):
    """The gradients that the backward pass accumulates, in float32."""

    dq_transposed: Float[Array, "tiles k h t"]
    dk: Float[Array, "tiles k s h"]
    dv: Float[Array, "tiles k s h"]


def tree_attention(
    q: Float[Array, "tokens n h"],
    k: Float[Array, "tokens k h"],
    v: Float[Array, "tokens k h"],
    forest: Forest,
    options: AttentionOptions,
) -> Float[Array, "tokens n h"]:
    """Computes attention in which each token sees itself and its ancestors."""
    token_count, kv_heads, head_dim = k.shape
    tile_size = math.gcd(token_count, TILE)
    tile_count = token_count // tile_size

    def to_tiles(x: Array) -> Array:
        by_kv_head = x.reshape(tile_count, tile_size, kv_heads, -1, head_dim).swapaxes(1, 2)
        return by_kv_head.reshape(tile_count, kv_heads, -1, head_dim)

    q_tiles, k_tiles, v_tiles = map(to_tiles, (q, k, v))
    forest = Forest(forest.positions.reshape(-1, tile_size), forest.ends.reshape(-1, tile_size))
    out = _attend(q_tiles, k_tiles, v_tiles, forest, options)
    out = out.reshape(tile_count, kv_heads, tile_size, -1, head_dim).swapaxes(1, 2)
    return out.reshape(q.shape)


def _fold_over_tile_pairs(
    forest: Forest,
    options: AttentionOptions,
    group_size: int,
    visit: Callable[[Array, Array, Bool[Array, "s t"], Carry], Carry],
    initial: Carry,
) -> Carry:
    """Folds `visit(i, j, visible, carry)` over each query tile i and each key tile j that it sees.

    The forest's arrays have shape [tiles, s]. `group_size` is n / k.
    """
    positions, ends = forest
    tile_count, tile_size = ends.shape

    # [i, j]: tile j is not after tile i, and one of its keys has descendants that reach tile i.
    is_causal = jnp.tri(tile_count, dtype=bool)
    needed = is_causal & (ends.max(1) > tile_size * jnp.arange(tile_count)[:, None])
    if options.window:
        needed &= positions.min(1)[:, None] - positions.max(1) < options.window
    pairs = jnp.flatnonzero(needed, size=tile_count * (tile_count + 1) // 2)
    query_offsets = jnp.arange(tile_size * group_size) // group_size

    def visit_pair(pair: Array, carry: Carry) -> Carry:
        i, j = jnp.divmod(pairs[pair], tile_count)
        query_index = i * tile_size + query_offsets
        key_index = j * tile_size + jnp.arange(tile_size)[:, None]
        visible = (key_index <= query_index) & (query_index < ends[j][:, None])
        if options.window:
            distance = positions[i].repeat(group_size) - positions[j][:, None]
            visible &= distance < options.window
        return visit(i, j, visible, carry)

    return jax.lax.fori_loop(0, needed.sum(), visit_pair, initial)


def _set_tile(tiles: Array, index: Array, tile: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(tiles, tile, index, 0, allow_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(
    q: Float[Array, "tiles k t h"],
    k: Float[Array, "tiles k s h"],
    v: Float[Array, "tiles k s h"],
    forest: Forest,
    options: AttentionOptions,
) -> Float[Array, "tiles k t h"]:
    out, _ = _forward(q, k, v, forest, options)
    return out


def _forward(
    q: Array, k: Array, v: Array, forest: Forest, options: AttentionOptions
) -> tuple[Array, _Residuals]:
    def add_keys(i: Array, j: Array, visible: Array, totals: _OnlineSoftmax) -> _OnlineSoftmax:
        weighted_values, max_score, weight_sum = totals
        mask = visible.T
        scores = options.scores(einsum_float32("kth,ksh->kts", q[i], k[j]))
        scores = jnp.where(mask, scores, MASKED)
        new_max = jnp.maximum(max_score[i], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(max_score[i] - new_max)  # for the totals so far
        new_values = einsum_float32("kts,ksh->kth", weights.astype(v.dtype), v[j])
        return _OnlineSoftmax(
            _set_tile(weighted_values, i, rescale * weighted_values[i] + new_values),
            _set_tile(max_score, i, new_max),
            _set_tile(weight_sum, i, rescale * weight_sum[i] + weights.sum(-1, keepdims=True)),
        )

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    initial = _OnlineSoftmax(jnp.zeros(q.shape, jnp.float32), zeros + MASKED, zeros)
    group_size = q.shape[2] // k.shape[2]
    totals = _fold_over_tile_pairs(forest, options, group_size, add_keys, initial)

    out = (totals.weighted_values / totals.weight_sum).astype(q.dtype)
    lse = totals.max_score + jnp.log(totals.weight_sum)
    out = checkpoint_name(out, remat.KEPT)
    lse = checkpoint_name(lse, remat.KEPT)
    return out, _Residuals(q, k, v, forest, out, lse)


def _backward(
    options: AttentionOptions, residuals: _Residuals, d_out: Array
) -> tuple[Array, Array, Array, None]:
    """Recomputes each tile's probabilities p = exp(scores - lse), as FlashAttention does.

        d_probs  = v . d_out
        d_scores = p * (d_probs - out . d_out)

    Scores are [keys, queries] here, and dq is transposed, so that no product needs its left operand
    transposed.
    """
    q, k, v, forest, out, lse = residuals
    mean_d_probs = (d_out.astype(jnp.float32) * out).sum(-1)[:, :, None]  # [tiles, k, 1, t]
    lse = lse.mT
    k_transposed = k.mT

    def add_gradients(i: Array, j: Array, visible: Array, gradients: _Gradients) -> _Gradients:
        dq, dk, dv = gradients
        products = einsum_float32("ksh,kth->kst", k[j], q[i])
        scores, scores_pullback = jax.vjp(options.scores, products)
        probs = jnp.where(visible, jnp.exp(scores - lse[i]), 0)
        d_probs = einsum_float32("ksh,kth->kst", v[j], d_out[i])
        (d_products,) = scores_pullback(probs * (d_probs - mean_d_probs[i]))
        d_products = d_products.astype(q.dtype)

        dq_tile = dq[i] + einsum_float32("khs,kst->kht", k_transposed[j], d_products)
        dq = _set_tile(dq, i, dq_tile)
        dk_tile = dk[j] + einsum_float32("kst,kth->ksh", d_products, q[i])
        dk = _set_tile(dk, j, dk_tile)
        dv_tile = dv[j] + einsum_float32("kst,kth->ksh", probs.astype(v.dtype), d_out[i])
        dv = _set_tile(dv, j, dv_tile)
        return _Gradients(dq, dk, dv)

    zeros = _Gradients(*(jnp.zeros(x.shape, jnp.float32) for x in (q.mT, k, v)))
    group_size = q.shape[2] // k.shape[2]
    gradients = _fold_over_tile_pairs(forest, options, group_size, add_gradients, zeros)
    dq_transposed, dk, dv = (gradient.astype(q.dtype) for gradient in gradients)
    return dq_transposed.mT, dk, dv, None


_attend.defvjp(_forward, _backward)
