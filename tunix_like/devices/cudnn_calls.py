"""cuDNN's attention, through the primitives that JAX keeps private.

JAX's public wrapper rounds the log-sum-exp to bfloat16, which is too coarse to merge two caches
with. It also asks the local GPU what it supports, and a dry run has no GPU.

Shapes: b sequences, t queries, s cache size, n query heads, k key-value heads, h head size.
"""

import inspect
from typing import Literal

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax._src.lib import cuda_versions
from jaxtyping import Array, Float, Int

Layout = Literal["BTNH", "BNTH"]
MaskType = Literal["CAUSAL", "PADDING"]


def version() -> int | None:
    """Returns the version of the cuDNN that JAX loaded. Call it only where there is a GPU."""
    return cuda_versions.cudnn_get_version() if cuda_versions else None


def causal_forward(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    scale: float,
    window: int | None,
) -> tuple[Float[Array, "b t n h"], Float[Array, "b n t"]]:
    """Returns the output and the log-sum-exp of causal attention."""
    parameters = _primitive_parameters(scale, "CAUSAL", "BTNH", window)
    operands = (q, k, v, *_optional_operands(q))
    out, lse = fused._dot_product_attention_fwd_p.bind(*operands, is_training=True, **parameters)
    return out, lse


def causal_backward(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Float[Array, "b t k h"],
    out: Float[Array, "b t n h"],
    lse: Float[Array, "b n t"],
    grad: Float[Array, "b t n h"],
    scale: float,
    window: int | None,
) -> tuple[Array, ...]:
    """Returns the gradients of q, k and v, given the results of `causal_forward`."""
    parameters = _primitive_parameters(scale, "CAUSAL", "BTNH", window)
    operands = (q, k, v, *_optional_operands(q), lse, out, grad)
    return tuple(fused._dot_product_attention_bwd_p.bind(*operands, **parameters))


def padded_forward(
    q: Float[Array, "b n t h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    key_lengths: Int[Array, " b"],
    scale: float,
) -> tuple[Float[Array, "b n t h"], Float[Array, "b n t"]]:
    """Returns the output and the log-sum-exp of attention to the first `key_lengths` keys."""
    parameters = _primitive_parameters(scale, "PADDING", "BNTH", window=None)
    query_lengths = jnp.full_like(key_lengths, q.shape[2])
    operands = (q, k, v, *_optional_operands(q, (query_lengths, key_lengths)))
    # Without `is_training`, the primitive would not return the log-sum-exp.
    out, lse = fused._dot_product_attention_fwd_p.bind(*operands, is_training=True, **parameters)
    return out, lse


def _primitive_parameters(
    scale: float, mask_type: MaskType, layout: Layout, window: int | None
) -> dict[str, object]:
    """Returns the keyword arguments that the forward and backward primitives share."""
    accepted = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
    new_in_jax_0_12 = [name for name in ("score_mod_name", "score_mod_jaxpr") if name in accepted]
    return {
        **dict.fromkeys(new_in_jax_0_12),
        "scale": float(scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # there is no bias, and so no gradient for one
        "mask_type": fused.MaskType[mask_type],
        "layout": fused.AttentionLayout[layout].value,
        "sliding_window_length": window,
    }


def _optional_operands(q: Array, lengths: tuple[Array, Array] | None = None) -> tuple[Array, ...]:
    """Returns the operands that follow q, k and v. An empty array stands for an unused one."""
    unused = jnp.zeros(0, q.dtype)
    bias = unused
    query_and_key_lengths = lengths or (unused, unused)
    offsets = (unused, unused)
    page_tables = (unused, unused)
    return bias, *query_and_key_lengths, *offsets, *page_tables
