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
    frequencies: tuple[
        float, ...
    ]  # one a pair of dimensions; any further dimensions are not rotated
    amplitude: float = 1.0

    @classmethod
    def from_config(cls, parameters: Parameters, head_dim: int) -> "Rope":
        """`parameters` is the config's `rope_parameters`, where transformers also puts the older spellings."""
        kind = parameters["rope_type"]
        require(
            kind in SCALINGS,
            f"The RoPE type {kind!r} is not supported. Supported: {', '.join(SCALINGS)}.",
        )
        require(
            parameters.get("factor", 1), f"The RoPE type {kind!r} needs a factor in config.json."
        )
        dim = (
            head_dim
            if kind == "proportional"
            else int(head_dim * (parameters.get("partial_rotary_factor") or 1))
        )
        base = 1 / np.float32(parameters["rope_theta"]) ** (
            np.arange(0, dim, 2, dtype=np.float32) / dim
        )
        return cls(
            tuple(SCALINGS[kind](base, parameters).tolist()),
            _yarn_amplitude(parameters) if kind == "yarn" else 1.0,
        )

    def turns(self, positions: Int[Array, " t"]) -> Float[Array, "t 2 pairs"]:
        """The cosine and the sine of each pair's angle."""
        angles = positions[:, None] * jnp.array(self.frequencies, jnp.float32)
        return self.amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)


def rotate(x: Float[Array, "t n h"], turns: Float[Array, "t 2 pairs"]) -> Float[Array, "t n h"]:
    turned, rest = jnp.split(x, [2 * turns.shape[2]], -1)
    halves = turned.astype(jnp.float32).reshape(*x.shape[:2], 2, -1)
    cos, sin = turns[:, None, :1], turns[:, None, 1:] * jnp.array([[-1], [1]])
    return jnp.concatenate(
        [(halves * cos + halves[:, :, ::-1] * sin).reshape(turned.shape).astype(x.dtype), rest], -1
    )


def _yarn(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Like Llama 3's, but blended by index. Peng et al. 2023, arXiv:2309.00071."""
    turns = np.array([parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1])
    wavelengths = parameters["original_max_position_embeddings"] / (2 * np.pi * turns)
    low, high = len(frequencies) * np.log(wavelengths) / np.log(parameters["rope_theta"])
    if parameters.get("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    slowed = np.clip((np.arange(len(frequencies)) - low) / (high - low or 1e-3), 0, 1)
    return (1 - slowed) * frequencies + slowed * frequencies / parameters["factor"]


def _yarn_amplitude(parameters: Parameters) -> float:
    growth = 0.1 * float(np.log(max(parameters["factor"], 1)))
    over, under = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return parameters.get("attention_factor") or (
        (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    )


def _proportional(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    turning = np.arange(len(frequencies)) < int(
        parameters.get("partial_rotary_factor", 1) * len(frequencies)
    )
    return turning * frequencies / parameters.get("factor", 1)


def _llama3(frequencies: np.ndarray, parameters: Parameters) -> np.ndarray:
    """Slows the waves that are long beside the original context, keeps the short ones, and blends between."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return kept * frequencies + (1 - kept) * frequencies / parameters["factor"]


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
