"""Moves arrays to, from and between devices. A dry run replaces only this and `programs`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from tunix_like.devices import sharding, simulation
from tunix_like.devices.programs import program

Tree = TypeVar("Tree")

# The headings under which a dry run reports memory.
WEIGHTS = "weights"
WEIGHT_COPIES = "copies of the weights"


def put(tree: PyTree, mesh: Mesh, *axes: str | None, holds: str = "batch") -> PyTree:
    """Places host arrays, which every process holds whole, on the mesh."""

    def place(value: ArrayLike) -> jax.Array:
        array = np.asarray(value)
        target = sharding.named(mesh, axes[: array.ndim], array.shape)
        if dry_run := simulation.current():
            return dry_run.allocate(
                array.shape, jax.dtypes.canonicalize_dtype(array.dtype), target, holds, array
            )
        return jax.make_array_from_callback(array.shape, target, array.__getitem__)

    return jax.tree.map(place, tree)


def read_weight(
    shape: tuple[int, ...],
    dtype: DTypeLike,
    target: NamedSharding,
    read: Callable[[Any], np.ndarray],
) -> jax.Array:
    """Makes an array from its slices, `read(index)`. A process reads only its own."""
    if dry_run := simulation.current():
        return dry_run.allocate(shape, dtype, target, WEIGHTS)
    return jax.make_array_from_callback(shape, target, read)


def fetch(tree: PyTree) -> PyTree:
    """Copies small arrays to the host, whole. All hosts must call it together."""
    if dry_run := simulation.current():
        return jax.tree.map(dry_run.value, tree)
    if all(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    return jax.tree.map(fetch_weight, tree)


def fetch_weight(x: jax.Array) -> np.ndarray:
    """Copies a large array to the host, whole. All hosts must call it together."""
    if not x.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    if len(x.devices()) == 1 and jax.default_backend() == "cpu":
        return np.asarray(x)  # This shares the array's memory.
    # JAX keeps an array's host copy for as long as the array lives, so a temporary one is fetched.
    return np.asarray(jnp.copy(x))


def shardings_of(tree: PyTree) -> tuple[NamedSharding, ...]:
    """Returns the sharding of each leaf, in a form that a program takes as a static argument."""
    return tuple(x.sharding for x in jax.tree.leaves(tree))


def constrain_all(tree: Tree, shardings: tuple[NamedSharding, ...]) -> Tree:
    """Within a program, shards each leaf as `shardings` say."""
    return jax.lax.with_sharding_constraint(
        tree, jax.tree.unflatten(jax.tree.structure(tree), shardings)
    )


def _copy(tree: Tree, shardings: tuple[NamedSharding, ...]) -> Tree:
    return constrain_all(jax.tree.map(jnp.copy, tree), shardings)


_COPIES = {
    cause: program(static=("shardings",), holds=cause)(_copy) for cause in (WEIGHTS, WEIGHT_COPIES)
}


def copy_to(tree: Tree, shardings: PyTree, holds: str = WEIGHT_COPIES) -> Tree:
    """Copies weights to a tree of shardings. The copy outlives the donation of the originals."""
    targets = tuple(jax.tree.leaves(shardings))
    if not targets:
        return tree
    mesh = targets[0].mesh
    source = shardings_of(tree)[0].mesh
    if list(mesh.devices.flat) == list(source.devices.flat):
        # A program exchanges the pieces over the devices' own links. `device_put` would send
        # them through the host.
        with sharding.using(mesh):
            return _COPIES[holds](tree, targets)
    if dry_run := simulation.current():
        return jax.tree.map(lambda x, target: dry_run.copy(x, target, holds), tree, shardings)
    return jax.device_put(tree, shardings, may_alias=False)
