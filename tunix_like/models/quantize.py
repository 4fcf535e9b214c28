"""Frozen weights in 8 or 4 bits, with a scale for each block of 64 inputs."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

BLOCK = 64


def _level(code: Array) -> Array:
    """16 values in [-1, 1], dense near 0 as normally distributed weights are. A curve needs no table look-up."""
    u = (code - 7.5) / 7.5
    return u * (0.62 + 0.38 * u**4)


def quantize(weight: Float[Array, "o i"], bits: int) -> tuple[Array, Float[Array, "o blocks"]]:
    """int8 codes, or two 4-bit codes in each uint8, and the scales."""
    blocks = weight.astype(jnp.float32).reshape(len(weight), -1, math.gcd(weight.shape[1], BLOCK))
    scales = jnp.abs(blocks).max(-1)
    unit = (blocks / jnp.maximum(scales, 1e-30)[..., None]).reshape(weight.shape)
    if bits == 8:
        return jnp.round(127 * unit).astype(jnp.int8), scales
    levels = _level(jnp.arange(16))
    codes = sum((unit > edge for edge in (levels[1:] + levels[:-1]) / 2), jnp.uint8(0))
    return codes[:, ::2] | codes[:, 1::2] << 4, scales


def dequantize(codes: Array, scales: Float[Array, "o blocks"], dtype: Any) -> Float[Array, "o i"]:
    unit = (
        codes / 127 if codes.dtype == jnp.int8 else _level(jnp.stack([codes & 15, codes >> 4], -1))
    )
    return (
        (unit.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(codes), -1).astype(dtype)
    )
