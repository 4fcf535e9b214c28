"""cuDNN's attention, through the primitives that JAX keeps private.

JAX's public wrapper does not serve: it rounds the log-sum-exp to bfloat16, which is too coarse to merge two caches
with, and it asks the local GPU what it supports, which a dry run does not have.
"""

import inspect
from typing import Any, Literal

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax._src.lib import cuda_versions
from jaxtyping import Array, Float, Int

Layout = Literal["BTNH", "BNTH"]


def version() -> int | None:
    """The version of the cuDNN that JAX loaded. Ask only where there is a GPU."""
    return cuda_versions.cudnn_get_version() if cuda_versions else None


def _parameters(scale: float, mask: str, layout: Layout, window: int | None) -> dict[str, Any]:
    known = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
    since_jax_0_12 = {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in known}
    return since_jax_0_12 | {
        "scale": float(scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # there is no bias, and so no gradient for one
        "mask_type": fused.MaskType[mask],
        "layout": fused.AttentionLayout[layout].value,
        "sliding_window_length": window,
    }


def _optional_operands(
    like: Array, lengths: tuple[Array, Array] | None = None
) -> tuple[Array, ...]:
    """The bias, the two lengths, two offsets and two page tables. An empty array stands for one that is not used."""
    unused = jnp.zeros(0, like.dtype)
    return unused, *(lengths or (unused, unused)), *[unused] * 4


def causal_forward(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b t k h"],
    v: Array,
    scale: float,
    window: int | None,
) -> tuple[Float[Array, "b t n h"], Float[Array, "b n t"]]:
    """The output and the log-sum-exp."""
    parameters = _parameters(scale, "CAUSAL", "BTNH", window)
    out, lse = fused._dot_product_attention_fwd_p.bind(
        q, k, v, *_optional_operands(q), is_training=True, **parameters
    )
    return out, lse


def causal_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    grad: Array,
    scale: float,
    window: int | None,
) -> tuple[Array, ...]:
    """The gradients of q, k and v."""
    parameters = _parameters(scale, "CAUSAL", "BTNH", window)
    return tuple(
        fused._dot_product_attention_bwd_p.bind(
            q, k, v, *_optional_operands(q), lse, out, grad, **parameters
        )
    )


def padded_forward(
    q: Float[Array, "b n t h"],
    k: Float[Array, "b k s h"],
    v: Array,
    key_lengths: Int[Array, " b"],
    scale: float,
) -> tuple[Float[Array, "b n t h"], Float[Array, "b n t"]]:
    """The output and the log-sum-exp, where every query sees the first `key_lengths` keys of its row."""
    operands = _optional_operands(q, (jnp.full_like(key_lengths, q.shape[2]), key_lengths))
    parameters = _parameters(scale, "PADDING", "BNTH", None)
    out, lse = fused._dot_product_attention_fwd_p.bind(
        q, k, v, *operands, is_training=True, **parameters
    )
    return out, lse
