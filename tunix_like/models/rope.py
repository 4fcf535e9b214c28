"""Rotary position embeddings (RoPE), and the ways in which configs scale their frequencies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tunix_like.errors import require

# The config's `rope_parameters`, where transformers also puts the older spellings.
Parameters = Mapping[str, Any]
Frequencies = Float[np.ndarray, " pairs"]
CosSin = Float[Array, "tokens 2 pairs"]


@dataclass(frozen=True)
class Rope:
    """Rotates pair i of a head's features by the angle `position * frequencies[i]`.

    Features past those pairs are not rotated. Su et al. 2021, arXiv:2104.09864.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    @classmethod
    def from_config(cls, parameters: Parameters, head_dim: int) -> "Rope":
        """Starts from the frequencies theta^(-2i / dim), and scales them as the config says."""
        kind = parameters["rope_type"]
        require(
            kind in SCALINGS,
            f"The RoPE type {kind!r} is not supported. Supported: {', '.join(SCALINGS)}.",
        )
        require(
            parameters.get("factor", 1), f"The RoPE type {kind!r} needs a factor in config.json."
        )
        dim = head_dim
        if kind != "proportional":  # That kind keeps all pairs, and gives some a frequency of 0.
            dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
        exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
        unscaled = 1 / np.float32(parameters["rope_theta"]) ** exponents
        frequencies = SCALINGS[kind](unscaled, parameters)
        amplitude = _yarn_amplitude(parameters) if kind == "yarn" else 1.0
        return cls(tuple(frequencies.tolist()), amplitude)

    def cos_sin(self, positions: Int[Array, " tokens"]) -> CosSin:
        """Returns the cosine and the sine of each pair's angle."""
        angles = positions[:, None] * jnp.array(self.frequencies, jnp.float32)
        return self.amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)


def apply_rope(
    x: Float[Array, "tokens heads head_dim"], cos_sin: CosSin
) -> Float[Array, "tokens heads head_dim"]:
    """Turns the halves (a, b) of the rotated features into (a cos - b sin, b cos + a sin)."""
    pairs = cos_sin.shape[2]
    rotary, rest = jnp.split(x, [2 * pairs], -1)
    halves = rotary.astype(jnp.float32).reshape(*x.shape[:2], 2, -1)
    cos = cos_sin[:, None, :1]
    signed_sin = cos_sin[:, None, 1:] * jnp.array([[-1], [1]])
    rotated = halves * cos + halves[:, :, ::-1] * signed_sin
    return jnp.concatenate([rotated.reshape(rotary.shape).astype(x.dtype), rest], -1)


def _llama3(frequencies: Frequencies, parameters: Parameters) -> Frequencies:
    """Slows the waves that are long beside the original context, and keeps the short ones."""
    rotations = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low = parameters["low_freq_factor"]
    high = parameters["high_freq_factor"]
    kept_share = np.clip((rotations - low) / (high - low), 0, 1)
    return kept_share * frequencies + (1 - kept_share) * frequencies / parameters["factor"]


def _yarn(frequencies: Frequencies, parameters: Parameters) -> Frequencies:
    """Scales as Llama 3 does, but blends by index. Peng et al. 2023, arXiv:2309.00071."""
    rotations = np.array([parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1])
    wavelengths = parameters["original_max_position_embeddings"] / (2 * np.pi * rotations)
    first, last = len(frequencies) * np.log(wavelengths) / np.log(parameters["rope_theta"])
    if parameters.get("truncate", True):
        first = np.floor(first)
        last = np.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(frequencies) - 1)
    slowed_share = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
    return (1 - slowed_share) * frequencies + slowed_share * frequencies / parameters["factor"]


def _yarn_amplitude(parameters: Parameters) -> float:
    """Returns YaRN's factor on queries and keys, which by default is 1 + 0.1 ln(factor)."""
    if parameters.get("attention_factor"):
        return parameters["attention_factor"]
    growth = 0.1 * float(np.log(max(parameters["factor"], 1)))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth


def _proportional(frequencies: Frequencies, parameters: Parameters) -> Frequencies:
    """Rotates only the fastest pairs, as Gemma 4's global layers do."""
    rotated_pairs = int(parameters.get("partial_rotary_factor", 1) * len(frequencies))
    is_rotated = np.arange(len(frequencies)) < rotated_pairs
    return np.where(is_rotated, frequencies / parameters.get("factor", 1), 0)


SCALINGS: dict[str, Callable[[Frequencies, Parameters], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
