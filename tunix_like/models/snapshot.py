"""A model as plain arrays, cut into parts that `jax.jit` takes cheaply.

Layers with the same spec have the same blueprint, so a program that is compiled for one of them runs them all.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.modules import Adapter, Constant
from tunix_like.models.spec import ModelSpec

Weights = dict[str, jax.Array]


class Blueprint:
    """A module without its weights. Equal ones are one object, so hashing it costs nothing."""

    def __init__(
        self, graph: nnx.GraphDef, state: Any, names: tuple[str, ...], axes: tuple
    ) -> None:
        self.graph, self.state, self.names = graph, state, names
        self.axes = dict(zip(names, axes, strict=True))


_intern = functools.cache(Blueprint)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    blueprint: Blueprint = field(metadata={"static": True})
    trained: Weights
    frozen: Weights

    def module(self) -> Any:
        weights, blueprint = self.trained | self.frozen, self.blueprint
        return nnx.merge(
            blueprint.graph,
            jax.tree.unflatten(blueprint.state, [weights[n] for n in blueprint.names]),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Snapshot:
    """A model's weights at one moment. Training donates the trained ones: `frozen_copy` outlives it."""

    ends: Part
    layers: tuple[Part, ...]
    spec: ModelSpec = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    compute_dtype: Any = field(metadata={"static": True})

    @property
    def parts(self) -> dict[str, Part]:
        return {"ends": self.ends} | {f"layers.{i}": layer for i, layer in enumerate(self.layers)}

    @property
    def trained(self) -> dict[str, Weights]:
        return {name: part.trained for name, part in self.parts.items()}

    def for_inference(self) -> "Snapshot":
        """The same model with its trained matrices in the compute type. Whatever needs no cast is shared."""
        return self._cast(copy=False)

    def frozen_copy(self) -> "Snapshot":
        """As `for_inference`, but sharing only weights that are never trained."""
        return self._cast(copy=True)

    def _cast(self, copy: bool) -> "Snapshot":
        def cast(part: Part) -> Part:
            if not copy and all(
                w.ndim < 2 or w.dtype == self.compute_dtype for w in part.trained.values()
            ):
                return part
            return replace(part, trained=_cast_matrices(part.trained, self.compute_dtype))

        with sharding.using(self.mesh):
            return replace(self, ends=cast(self.ends), layers=tuple(map(cast, self.layers)))


@program(static=("dtype",), holds=arrays.WEIGHT_COPIES)
def _cast_matrices(weights: Weights, dtype: Any) -> Weights:
    return {name: jnp.array(w, dtype if w.ndim > 1 else w.dtype) for name, w in weights.items()}


class Binding:
    """Reads and replaces the weights of a live model, without walking its graph each time."""

    def __init__(self, model: Decoder) -> None:
        self.model, self._source = model, model.source
        modules = {"ends": model.ends} | {
            f"layers.{i}": layer for i, layer in enumerate(model.layers)
        }
        self._variables = {name: variables(module) for name, module in modules.items()}
        self._blueprints = {name: _blueprint(module) for name, module in modules.items()}
        self._cast: tuple[list[jax.Array], Snapshot] | None = None
        self._token_rows = model.ends.embedding_rows, model.ends.head_rows
        self._first_ends = set(self._variables["ends"])

    def snapshot(self) -> Snapshot:
        require(
            self.model.source is self._source,
            "The model was given another head since this object was made.",
        )
        self._follow_token_rows()
        ends, *layers = (
            Part(self._blueprints[name], *self._split(name)) for name in self._variables
        )
        return Snapshot(
            ends, tuple(layers), self.model.spec, self.model.mesh, self.model.compute_dtype
        )

    def _follow_token_rows(self) -> None:
        """A learner may give the model trainable token rows after a sampler or another learner was made for it."""
        ends = self.model.ends
        if self._token_rows != (ends.embedding_rows, ends.head_rows):
            self._token_rows = ends.embedding_rows, ends.head_rows
            self._variables["ends"] = variables(ends)
            self._blueprints["ends"] = _blueprint(ends)
            self._cast = None

    def _split(self, part: str) -> tuple[Weights, Weights]:
        trained: Weights = {}
        frozen: Weights = {}
        for name, variable in self._variables[part].items():
            trains = (
                isinstance(variable, Adapter)
                if self.model.source.lora
                else not isinstance(variable, Constant)
            )
            is_later = (
                part == "ends" and name not in self._first_ends
            )  # this binding's optimizer has no state for it
            (trained if trains and not is_later else frozen)[name] = variable.get_value()
        return trained, frozen

    def for_inference(self) -> Snapshot:
        """`Snapshot.for_inference`, cast once for each set of weights: sampling and training share the result."""
        snapshot = self.snapshot()
        weights = jax.tree.leaves(snapshot)
        if self._cast is None or any(
            a is not b for a, b in zip(weights, self._cast[0], strict=True)
        ):
            self._cast = None
            self._cast = weights, snapshot.for_inference()
        return self._cast[1]

    def assign(self, trained: dict[str, Weights]) -> None:
        self._cast = None
        for part, weights in trained.items():
            for name, value in weights.items():
                self._variables[part][name].set_value(value)


def _blueprint(module: nnx.Module) -> Blueprint:
    graph, state = nnx.split(module)
    names = tuple(".".join(map(str, path)) for path, _ in nnx.to_flat_state(state))
    return _intern(
        graph, jax.tree.structure(state), names, tuple(v.axes for _, v in nnx.to_flat_state(state))
    )
