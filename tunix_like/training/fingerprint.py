"""Tells one set of weights from another."""

import jax
import jax.numpy as jnp

from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.models.snapshot import Snapshot, Weights


@program()
def _checksum(weights: Weights) -> jax.Array:
    bits = (jax.lax.bitcast_convert_type(w.astype(jnp.float32), jnp.uint32) for w in weights.values())
    return sum(((x ^ (x >> 16)).sum() for x in bits), jnp.uint32(0))


def fingerprint(model: Snapshot) -> int:
    """A sum of the weights' bits. Being a sum of integers, it is the same on any mesh."""
    with sharding.using(model.mesh):
        return sum(map(int, arrays.fetch([_checksum(part.trained | part.frozen) for part in model.parts.values()])))
