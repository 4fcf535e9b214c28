"""The settings that define a layer's attention, whichever kernel computes it."""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp

# The score of a masked key. It is finite, so that a query that sees no key does not give NaN.
MASKED = -1e30


class Kernel(enum.StrEnum):
    """The fused attention kernels. Where none may be used, the reference in plain XLA runs."""

    CUDNN_CAUSAL = "cuDNN causal attention"
    CUDNN_DECODE = "cuDNN decode attention"
    SPLASH = "splash attention"
    PALLAS_DECODE = "Pallas decode attention"
    TREE = "tree attention"


@dataclass(frozen=True)
class AttentionOptions:
    """The static settings of one attention layer.

    Attributes:
        scale: The factor on each product of a query and a key, usually 1 / sqrt(head size).
        window: The size of the sliding window. A query sees this many keys, its own among them.
        soft_cap: If given, each score x becomes `soft_cap * tanh(x / soft_cap)`.
        kernels: The fused kernels that may be used. `load` chooses them for the device.
    """

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    kernels: frozenset[Kernel] = frozenset()

    def scores(self, products: jax.Array) -> jax.Array:
        """Turns the dot products of queries and keys into the scores that the softmax takes."""
        scaled = products * self.scale
        if self.soft_cap is None:
            return scaled
        return self.soft_cap * jnp.tanh(scaled / self.soft_cap)
