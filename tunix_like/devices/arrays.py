"""Moves arrays to, from and between devices. With `programs`, this is all that a dry run has to replace."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from tunix_like.devices import sharding, simulation
from tunix_like.devices.programs import program

Tree = TypeVar("Tree")

WEIGHTS = "weights"
WEIGHT_COPIES = "copies of the weights"


def put(tree: Any, mesh: Mesh, *axes: str | None, holds: str = "batch") -> Any:
    """Places host arrays, which every process holds whole, on the mesh."""

    def place(value: Any) -> jax.Array:
        array = np.asarray(value)
        placement = sharding.named(mesh, axes[: array.ndim], array.shape)
        if dry_run := simulation.current():
            return dry_run.allocate(
                array.shape, jax.dtypes.canonicalize_dtype(array.dtype), placement, holds, array
            )
        return jax.make_array_from_callback(array.shape, placement, array.__getitem__)

    return jax.tree.map(place, tree)


def read_weight(
    shape: tuple[int, ...], dtype: Any, placement: NamedSharding, read: Callable[[Any], np.ndarray]
) -> jax.Array:
    """An array whose slices come from `read(index)`. Each process reads only those that its own devices hold."""
    if dry_run := simulation.current():
        return dry_run.allocate(shape, dtype, placement, WEIGHTS)
    return jax.make_array_from_callback(shape, placement, read)


def fetch(tree: Any) -> Any:
    """Small arrays, whole, on the host. All hosts must ask for them together."""
    if dry_run := simulation.current():
        return jax.tree.map(dry_run.value, tree)
    if all(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    return jax.tree.map(fetch_weight, tree)


def fetch_weight(x: jax.Array) -> np.ndarray:
    """A large array, whole, on the host. All hosts must ask for it together."""
    if not x.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    if len(x.devices()) == 1 and jax.default_backend() == "cpu":
        return np.asarray(x)  # the same memory
    # JAX keeps an array's host copy for as long as the array lives, so it is a temporary one that is fetched.
    return np.asarray(jnp.copy(x))


def placements_of(tree: Any) -> tuple[NamedSharding, ...]:
    """The sharding of each leaf, in a form that a program takes as a static argument."""
    return tuple(x.sharding for x in jax.tree.leaves(tree))


def constrain_all(tree: Tree, placements: tuple[NamedSharding, ...]) -> Tree:
    """Within a program, lays out each leaf as its placement says."""
    return jax.lax.with_sharding_constraint(
        tree, jax.tree.unflatten(jax.tree.structure(tree), placements)
    )


def _copy(tree: Tree, placements: tuple[NamedSharding, ...]) -> Tree:
    return constrain_all(jax.tree.map(jnp.copy, tree), placements)


_COPIES = {
    cause: program(static=("placements",), holds=cause)(_copy) for cause in (WEIGHTS, WEIGHT_COPIES)
}


def copy_to(tree: Tree, placements: Any, holds: str = WEIGHT_COPIES) -> Tree:
    """A copy of some weights, laid out as `placements` say. It outlives the donation of the originals."""
    targets = tuple(jax.tree.leaves(placements))
    if not targets:
        return tree
    mesh, source = targets[0].mesh, placements_of(tree)[0].mesh
    if list(mesh.devices.flat) == list(source.devices.flat):
        # A program exchanges the pieces over the devices' own links. `device_put` would send them through the host.
        with sharding.using(mesh):
            return _COPIES[holds](tree, targets)
    if dry_run := simulation.current():
        return jax.tree.map(
            lambda x, placement: dry_run.copy(x, placement, holds), tree, placements
        )
    return jax.device_put(tree, placements, may_alias=False)
