"""What attention computes, whichever kernel computes it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

MASKED = -1e30


@dataclass(frozen=True)
class Rule:
    scale: float
    window: int | None = None  # a query sees this many keys, its own among them
    soft_cap: float | None = None
    fused: bool = True  # whether a platform's own kernel may be used

    def scores(self, products: jax.Array) -> jax.Array:
        scaled = products * self.scale
        return scaled if self.soft_cap is None else self.soft_cap * jnp.tanh(scaled / self.soft_cap)
