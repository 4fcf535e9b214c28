"""What attention computes, whichever kernel computes it."""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp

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
    scale: float
    window: int | None = None  # a query sees this many keys, its own among them
    soft_cap: float | None = None
    kernels: frozenset[Kernel] = frozenset()  # those that may be used, which `load` decides

    def scores(self, products: jax.Array) -> jax.Array:
        scaled = products * self.scale
        return scaled if self.soft_cap is None else self.soft_cap * jnp.tanh(scaled / self.soft_cap)
