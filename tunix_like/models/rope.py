"""Rotary position embeddings, and the ways that configs scale their frequencies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tunix_like.errors import require

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]

    @classmethod
    def from_config(cls, parameters: Parameters, head_dim: int) -> "Rope":
        """`parameters` is the config's `rope_parameters`, where transformers also puts the older spellings."""
        kind = parameters["rope_type"]
        require(kind in SCALINGS, f"The RoPE type {kind!r} is not supported. Supported: {', '.join(SCALINGS)}.")
        require(parameters.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor is not supported.")
        base = 1 / np.float32(parameters["rope_theta"]) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        return cls(tuple(SCALINGS[kind](base, parameters).tolist()))

    def rotate(self, x: Float[Array, "t n h"], positions: Int[Array, " t"]) -> Float[Array, "t n h"]:
        angles = positions[:, None, None] * jnp.array(self.frequencies, jnp.float32)
        sin, cos = jnp.sin(angles), jnp.cos(angles)
        a, b = jnp.split(x.astype(jnp.float32), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _llama3(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Slows the waves that are long beside the original context, keeps the short ones, and blends between."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return kept * frequencies + (1 - kept) * frequencies / parameters["factor"]


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "llama3": _llama3,
}
