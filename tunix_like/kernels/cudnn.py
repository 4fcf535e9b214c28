"""cuDNN's fused attention, for NVIDIA GPUs."""

import jax
import jax.numpy as jnp

# `jax.nn.dot_product_attention` rounds the log-sum-exp to bf16, which is too coarse to merge two caches with.
from jax._src.cudnn import fused_attention_stablehlo as fused
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels.rule import MASKED, Rule


def compute_capability() -> float:
    """0 for a GPU that is not NVIDIA's."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0


def supports(q: jax.Array, rule: Rule) -> bool:
    if not rule.fused or rule.soft_cap or sharding.platform() != "gpu" or q.dtype != jnp.bfloat16:
        return False
    capability, head_dim = compute_capability(), q.shape[-1]
    return capability >= 8 and head_dim % 8 == 0 and head_dim <= (256 if capability == 9 else 128)


def causal(
    q: Float[Array, "b t n h"], k: Float[Array, "b t k h"], v: Float[Array, "b t k h"], rule: Rule
) -> Float[Array, "b t n h"]:
    window = (rule.window - 1, 0) if rule.window and rule.window < q.shape[1] else None
    return jax.nn.dot_product_attention(
        q, k, v, scale=rule.scale, is_causal=True, local_window_size=window, implementation="cudnn"
    )


def cached(
    q: Float[Array, "b t n h"],
    k: Float[Array, "b k s h"],
    v: Float[Array, "b k s h"],
    filled: Int[Array, " b"],
    rule: Rule,
) -> tuple[Float[Array, "b t n h"], Float[Array, "b t n"]]:
    out, lse = fused.dot_product_attention(
        q.swapaxes(1, 2),
        k,
        v,
        q_seqlen=jnp.full_like(filled, q.shape[1]),
        kv_seqlen=jnp.maximum(filled, 1),  # the statistics of an empty row are undefined
        scale=rule.scale,
        mask_type=fused.MaskType.PADDING,
        qkv_layout="BNTH",
        return_residual=True,
    )
    return out.swapaxes(1, 2), jnp.where(filled[:, None, None] > 0, lse.swapaxes(1, 2), MASKED)
