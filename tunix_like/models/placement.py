"""Decides how a variable is sharded on a mesh, and moves models between meshes."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tunix_like.devices import arrays, sharding
from tunix_like.errors import require
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import set_sharded


def sharding_on(mesh: Mesh, variable: nnx.Variable) -> NamedSharding:
    """Returns how a variable is to be sharded on a mesh.

    A loaded model's variables go by their logical axes. A user's go by their NNX annotation or by
    how they are sharded now. Failing that, a matrix is cut along its longest axis, for FSDP.
    """
    shape = variable.get_value().shape
    if variable.has_metadata("logical_axes"):
        return sharding.named(mesh, variable.logical_axes, shape)

    mesh_axes: list[tuple[str, ...]] = []
    for size, entry in zip(shape, _own_spec(variable), strict=False):
        names = (entry,) if isinstance(entry, str) else tuple(entry or ())
        require(
            set(names) <= set(sharding.MESH_AXES),
            f"A weight's sharding may name the axes {sharding.MESH_AXES}, but one names {entry!r}.",
        )
        is_divisible = size % math.prod(mesh.shape[name] for name in names) == 0
        mesh_axes.append(names if is_divisible else ())
    if not mesh_axes and len(shape) > 1:
        divisible = [axis for axis, size in enumerate(shape) if size % mesh.shape["fsdp"] == 0]
        longest = max(divisible, key=shape.__getitem__, default=None)
        mesh_axes = [("fsdp",) if axis == longest else () for axis in range(len(shape))]
    return NamedSharding(mesh, sharding.normal_spec(mesh, mesh_axes))


def _own_spec(variable: nnx.Variable) -> PartitionSpec:
    annotated = nnx.get_partition_spec(variable).get_value()
    return annotated or getattr(variable.get_value().sharding, "spec", PartitionSpec())


def mesh_of(module: nnx.Module) -> Mesh | None:
    """Returns the mesh that a user's module has its weights on, if there is one."""
    for value in jax.tree.leaves(nnx.state(module, nnx.Param)):
        if isinstance(getattr(value, "sharding", None), NamedSharding):
            return value.sharding.mesh
    return None


def shard_variables(variables: Mapping[str, nnx.Variable], mesh: Mesh) -> None:
    """Puts the variables of a user's module on a mesh, in place, from wherever they are."""
    for variable in variables.values():
        value = variable.get_value()
        target = sharding_on(mesh, variable)
        if value.sharding == target:
            continue
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if value.is_fully_addressable and not is_key:
            value = np.asarray(value)  # Only from the host can it reach other hosts' devices.
        variable.set_value(jax.device_put(value, target))


def move(model: LanguageModel, mesh: Mesh) -> None:
    """Moves a model to a mesh in place, one weight at a time."""
    if mesh == model.mesh:
        return
    for variable in model.variables().values():
        moved = arrays.copy_to(variable.get_value(), sharding_on(mesh, variable), arrays.WEIGHTS)
        set_sharded(variable, moved, mesh)
    model.mesh = mesh
