"""Copies of a model: in the compute type, frozen, or on another mesh.

A copy is a module like any other. It shares every array that it need not change.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.models import donation, placement
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import group_by_layer, set_sharded

Model = TypeVar("Model", bound=LanguageModel)


class CopyCache:
    """Keeps the copy of an array for as long as the array itself lives.

    Training replaces only the trained weights, so a frozen one is converted once.
    """

    def __init__(self) -> None:
        self._copies: dict[int, jax.Array] = {}  # They are known by the id of the original.

    def copy_variables(
        self,
        variables: dict[str, nnx.Variable],
        mesh: Mesh,
        convert: Callable[[list[nnx.Variable]], list[jax.Array]],
    ) -> None:
        """Replaces the values by their copies, which `convert` makes a layer at a time."""
        for group in group_by_layer(variables).values():
            new = [v for v in group.values() if id(v.get_value()) not in self._copies]
            for variable, copy in zip(new, convert(new) if new else [], strict=True):
                original = variable.get_value()
                self._copies[id(original)] = copy
                weakref.finalize(original, _forget, weakref.ref(self), id(original))
            for variable in group.values():
                set_sharded(variable, self._copies[id(variable.get_value())], mesh)

    def forget(self, originals: Iterable[jax.Array]) -> None:
        """Frees the copies of these arrays now."""
        for original in originals:
            self._copies.pop(id(original), None)


def _forget(reference: weakref.ref[CopyCache], original_id: int) -> None:
    if cache := reference():
        cache._copies.pop(original_id, None)


def in_compute_dtype(model: Model, cache: CopyCache | None = None) -> Model:
    """Returns the model with its float32 matrices rounded to the compute type."""
    copy = model.shallow_copy()
    wider = {
        name: variable
        for name, variable in copy.variables().items()
        if variable.get_value().dtype != model.dtype_for_compute(variable)
    }
    with sharding.using(model.mesh):
        (cache or CopyCache()).copy_variables(wider, model.mesh, functools.partial(_cast, model))
    return copy


def frozen_copy(model: Model, trained: Collection[str], cache: CopyCache | None = None) -> Model:
    """Returns the model in the compute type, with weights that later updates don't touch.

    An update donates the arrays of the `trained` variables, so the copy has its own of those.
    """
    copy = model.shallow_copy()
    changing = {name: variable for name, variable in copy.variables().items() if name in trained}
    with sharding.using(model.mesh):
        CopyCache().copy_variables(changing, model.mesh, functools.partial(_cast, model))
    return frozen(copy, cache)


def frozen(model: Model, cache: CopyCache | None = None) -> Model:
    """Returns the model in the compute type. No update will donate the arrays that it holds."""
    copy = in_compute_dtype(model, cache)
    donation.forbid(copy)
    return copy


def trainable_copy(model: Model, trained: Collection[str]) -> Model:
    """Returns a model that can be trained apart from this one. It shares the frozen weights."""

    def duplicate(variables: list[nnx.Variable]) -> list[jax.Array]:
        values = [variable.get_value() for variable in variables]
        return arrays.copy_to(values, [value.sharding for value in values], arrays.WEIGHTS)

    copy = model.shallow_copy()
    changing = {name: variable for name, variable in copy.variables().items() if name in trained}
    CopyCache().copy_variables(changing, model.mesh, duplicate)
    donation.forbid(copy)
    return copy


def on_mesh(model: Model, mesh: Mesh, cache: CopyCache | None = None) -> Model:
    """Returns the model on a mesh. A cache may serve only one mesh."""
    if mesh == model.mesh:
        return model

    def move(variables: list[nnx.Variable]) -> list[jax.Array]:
        values = [variable.get_value() for variable in variables]
        return arrays.copy_to(values, [placement.sharding_on(mesh, v) for v in variables])

    copy = model.shallow_copy()
    copy.mesh = mesh
    with sharding.reserved(model.mesh, mesh):
        (cache or CopyCache()).copy_variables(copy.variables(), mesh, move)
    return copy


def _cast(model: LanguageModel, variables: list[nnx.Variable]) -> list[jax.Array]:
    values = [variable.get_value() for variable in variables]
    return _copy_as(values, tuple(map(model.dtype_for_compute, variables)))


@program(static=("dtypes",), holds=arrays.WEIGHT_COPIES)
def _copy_as(values: list[jax.Array], dtypes: tuple[np.dtype, ...]) -> list[jax.Array]:
    return [jnp.array(value, dtype) for value, dtype in zip(values, dtypes, strict=True)]
