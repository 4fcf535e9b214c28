"""cuDNN's fused attention, for NVIDIA GPUs.

Shapes: b sequences, t queries, s cache size, n query heads, k key-value heads, h head size.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tunix_like.devices import cudnn_calls
from tunix_like.kernels.attention_options import MASKED, AttentionOptions

# Up to this many queries for each key-value head, `cached` passes the queries as further heads.
MAX_FOLDED_QUERIES = 16


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    q: Float[Array, "b t n h"]
    k: Float[Array, "b t k h"]
    v: Float[Array, "b t k h"]
    out: Float[Array, "b t n h"]
    lse: Float[Array, "b n t"]


def supports(
    compute_capability: float, head_dim: int, dtype: DTypeLike, options: AttentionOptions
) -> bool:
    """Returns whether cuDNN has kernels for such a layer on a GPU of this compute capability."""
    if compute_capability < 8 or options.soft_cap or dtype == jnp.float32:
        return False
    max_head_dim = 256 if compute_capability == 9 else 128
    return head_dim % 8 == 0 and head_dim <= max_head_dim


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def causal(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    options: AttentionOptions,
) -> Float[Array, "b t n h"]:
    """Computes attention in which each query sees the keys at and before its own position."""
    out, _ = _causal_forward(q, k, v, options)
    return out


def _causal_forward(
    q: Array, k: Array, v: Array, options: AttentionOptions
) -> tuple[Array, _Residuals]:
    out, lse = cudnn_calls.causal_forward(q, k, v, options.scale, _effective_window(q, options))
    return out, _Residuals(q, k, v, out, lse)


def _causal_backward(
    options: AttentionOptions, residuals: _Residuals, grad: Array
) -> tuple[Array, ...]:
    q, k, v, out, lse = residuals
    window = _effective_window(q, options)
    return cudnn_calls.causal_backward(q, k, v, out, lse, grad, options.scale, window)


causal.defvjp(_causal_forward, _causal_backward)


def _effective_window(q: Float[Array, "b t n h"], options: AttentionOptions) -> int | None:
    """Returns the sliding window, or None if it covers the whole sequence."""
    if options.window and options.window < q.shape[1]:
        return options.window
    return None


def cached(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    options: AttentionOptions,
) -> tuple[Float[Array, "b t n h"], Float[Array, "b t n"]]:
    """Attends to the first `filled` keys of each cache. Returns the output and the log-sum-exp."""
    batch, query_count, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    lengths = jnp.maximum(filled, 1)  # cuDNN's log-sum-exp of an empty cache is undefined
    q = q.swapaxes(1, 2)  # [b, n, t, h]
    if query_count * heads // kv_heads <= MAX_FOLDED_QUERIES:
        # cuDNN's kernel for one query reads a key-value head once for all of its query heads. So a
        # few queries are passed as further heads, which takes a third less time than its general
        # kernel does.
        folded = q.reshape(batch, heads * query_count, 1, head_dim)
        out, lse = cudnn_calls.padded_forward(folded, k, v, lengths, options.scale)
        out = out.reshape(batch, heads, query_count, head_dim)
        lse = lse.reshape(batch, heads, query_count)
    else:
        out, lse = cudnn_calls.padded_forward(q, k, v, lengths, options.scale)
    out = out.swapaxes(1, 2)
    has_keys = filled[:, None, None] > 0
    return out, jnp.where(has_keys, lse.swapaxes(1, 2), MASKED)
