"""Holds frozen weights in 8 or 4 bits, with a scale for each block of 64 inputs."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

BLOCK_SIZE = 64

Codes = Integer[Array, "outputs _"]
Scales = Float[Array, "outputs blocks"]


def _value_of_4_bits(code: Array) -> Array:
    """Maps 0 to 15 onto [-1, 1], densely near 0, where normally distributed weights lie.

    It is a polynomial, so that decoding needs no table look-up.
    """
    evenly_spaced = (code - 7.5) / 7.5
    return evenly_spaced * (0.62 + 0.38 * evenly_spaced**4)


def quantize(weight: Float[Array, "outputs inputs"], bits: int) -> tuple[Codes, Scales]:
    """Returns the codes and the scales. The codes are int8, or two of 4 bits in each uint8."""
    block_size = math.gcd(weight.shape[1], BLOCK_SIZE)
    blocks = weight.astype(jnp.float32).reshape(len(weight), -1, block_size)
    scales = jnp.abs(blocks).max(-1)
    normalized = (blocks / jnp.maximum(scales, 1e-30)[..., None]).reshape(weight.shape)
    if bits == 8:
        return jnp.round(127 * normalized).astype(jnp.int8), scales
    values = _value_of_4_bits(jnp.arange(16))
    midpoints = (values[1:] + values[:-1]) / 2
    # The code of the nearest value is the number of midpoints below the weight.
    codes = sum((normalized > midpoint for midpoint in midpoints), jnp.uint8(0))
    return codes[:, ::2] | (codes[:, 1::2] << 4), scales


def dequantize(codes: Codes, scales: Scales, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
    """Returns the matrix that the codes and scales stand for."""
    if codes.dtype == jnp.int8:
        normalized = codes / 127
    else:
        normalized = _value_of_4_bits(jnp.stack([codes & 15, codes >> 4], -1))
    blocks = normalized.reshape(*scales.shape, -1) * scales[..., None]
    return blocks.reshape(len(codes), -1).astype(dtype)
