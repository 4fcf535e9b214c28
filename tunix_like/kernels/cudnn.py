"""cuDNN's fused attention, for NVIDIA GPUs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import cudnn_calls
from tunix_like.kernels.attention_options import MASKED, AttentionOptions

MOST_FOLDED_QUERIES = 16


def supports(
    compute_capability: float, head_dim: int, dtype: Any, options: AttentionOptions
) -> bool:
    if compute_capability < 8 or options.soft_cap or dtype == jnp.float32:
        return False
    widest_head = 256 if compute_capability == 9 else 128
    return head_dim % 8 == 0 and head_dim <= widest_head


def _window(q: Array, options: AttentionOptions) -> int | None:
    return options.window if options.window and options.window < q.shape[1] else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
) -> Float[Array, "b t n h"]:
    return _causal_forward(q, k, v, options)[0]


def _causal_forward(
    q: Array, k: Array, v: Array, options: AttentionOptions
) -> tuple[Array, tuple[Array, ...]]:
    out, lse = cudnn_calls.causal_forward(q, k, v, options.scale, _window(q, options))
    return out, (q, k, v, out, lse)


def _causal_backward(
    options: AttentionOptions, saved: tuple[Array, ...], grad: Array
) -> tuple[Array, ...]:
    q, k, v, out, lse = saved
    return cudnn_calls.causal_backward(q, k, v, out, lse, grad, options.scale, _window(q, options))


causal.defvjp(_causal_forward, _causal_backward)


def cached(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    options: AttentionOptions,
) -> tuple[Float[Array, "b t n h"], Float[Array, "b t n"]]:
    lengths = jnp.maximum(filled, 1)  # the statistics of an empty row are undefined
    (rows, count, heads, dim), kv_heads = q.shape, k.shape[1]
    if count * heads // kv_heads <= MOST_FOLDED_QUERIES:
        # cuDNN's kernel for one query reads a key head once for all of its query heads. So a few queries are passed
        # as further heads, which takes a third less time than its general kernel does.
        folded = q.swapaxes(1, 2).reshape(rows, heads * count, 1, dim)
        out, lse = cudnn_calls.padded_forward(folded, k, v, lengths, options.scale)
        out, lse = out.reshape(rows, heads, count, dim), lse.reshape(rows, heads, count)
    else:
        out, lse = cudnn_calls.padded_forward(q.swapaxes(1, 2), k, v, lengths, options.scale)
    return out.swapaxes(1, 2), jnp.where(filled[:, None, None] > 0, lse.swapaxes(1, 2), MASKED)
