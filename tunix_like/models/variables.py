"""The NNX variables of a model: their kinds, their names and their sharding."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax.sharding import Mesh

from tunix_like.devices import sharding
from tunix_like.devices.sharding import Axes

Kind = TypeVar("Kind", bound=nnx.Variable)
Value = TypeVar("Value")

# The group of the variables outside the decoder layers. Checkpoints store them under this name.
OUTSIDE_LAYERS = "ends"
_IN_A_LAYER = re.compile(r"(layers\.\d+)\.(.+)")


class Constant(nnx.Variable):
    """A stored value that is never trained."""


class Quantized(Constant):
    """The codes or the scales of a quantised weight."""


def declare(kind: type[Kind], shape: Sequence[int], logical_axes: Axes) -> Kind:
    """Returns a variable that holds only a shape, until `set_sharded` gives it a value.

    Args:
        logical_axes: A key of `sharding.LOGICAL_AXIS_RULES`, or None, for each dimension.
    """
    placeholder = jax.ShapeDtypeStruct(tuple(shape), jnp.float32)
    # Values arrive sharded, so NNX need not shard them, which it could only do under a mesh.
    return kind(placeholder, logical_axes=tuple(logical_axes), eager_sharding=False)


def param(shape: Sequence[int], logical_axes: Axes) -> nnx.Param:
    """Declares an ordinary weight."""
    return declare(nnx.Param, shape, logical_axes)


def set_sharded(variable: nnx.Variable, value: jax.Array, mesh: Mesh) -> None:
    """Sets a value that lies on `mesh`, and records its sharding for `nnx.get_partition_spec`.

    The annotations on the variables of a user's own module are left as the user wrote them.
    """
    variable.set_value(value)
    if variable.has_metadata("logical_axes"):
        spec = sharding.partition(mesh, variable.logical_axes, value.shape)
        variable.set_metadata("out_sharding", tuple(spec))


def dotted(path: PathParts) -> str:
    """Returns the name, such as "layers.0.mlp", of a path in an NNX graph."""
    return ".".join(map(str, path))


def named_variables(module: object) -> dict[str, nnx.Variable]:
    """Returns a module's own variables, not copies, by names such as "layers.0.mlp.gate.weight"."""
    leaves = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def group_by_layer(named: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """Splits {"layers.0.mlp.up_proj.weight": x} into {"layers.0": {"mlp.up_proj.weight": x}}.

    A program that works on one group is compiled once for all layers of a kind. The first group
    is `OUTSIDE_LAYERS`, even if it is empty.
    """
    groups: dict[str, dict[str, Value]] = {OUTSIDE_LAYERS: {}}
    for name, value in named.items():
        match = _IN_A_LAYER.fullmatch(name)
        group, inner_name = match.groups() if match else (OUTSIDE_LAYERS, name)
        groups.setdefault(group, {})[inner_name] = value
    return groups


def ungroup(groups: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    """Undoes `group_by_layer`."""
    named: dict[str, Value] = {}
    for group, values in groups.items():
        prefix = "" if group == OUTSIDE_LAYERS else f"{group}."
        named |= {prefix + name: value for name, value in values.items()}
    return named
