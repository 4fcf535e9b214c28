"""Dropout whose masks do not depend on where in a batch a token is computed.

A mask is a hash of a seed, the layer, the token's id and its position. So it is the same in any
micro-batch, on any mesh, and when a layer is computed again for the backward pass. A hash of a few
integer operations fuses with the product that follows it, and no mask is ever stored.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from tunix_like.devices.programs import program

TokenSeeds = UInt32[Array, " tokens"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """Zeroes a share `rate` of the features, and scales the others up to keep the mean.

    `salt` tells the layers apart. It is not compiled in, so they still share a program.
    """

    seeds: TokenSeeds
    salt: np.uint32
    rate: float = field(metadata={"static": True})

    def __call__(self, x: Float[Array, "tokens features"]) -> Float[Array, "tokens features"]:
        features = _mix(jnp.arange(x.shape[1], dtype=jnp.uint32))
        draws = _mix(_mix(self.seeds + self.salt)[:, None] + features)
        is_kept = draws >= np.uint32(self.rate * 2**32)
        return jnp.where(is_kept, x.astype(jnp.float32) / (1 - self.rate), 0).astype(x.dtype)


@program()
def token_seeds(
    seed: np.uint32, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]
) -> TokenSeeds:
    """Returns the seed of each token's masks."""
    return _mix(_mix(seed + tokens.astype(jnp.uint32)) + positions.astype(jnp.uint32))


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer, in which each bit of the input flips half of the result's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
