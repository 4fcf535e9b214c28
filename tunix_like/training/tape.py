"""Runs a model one stage at a time, forward and backward.

Each stage (the embedding, a layer, a chunk of the head) is a program of its own. All layers of one spec share one, so
a new shape compiles in the time of a single layer, and still nothing is sliced from or stacked into a scan's buffers.
Calls are asynchronous, so the host stays ahead of the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like.devices.programs import program
from tunix_like.devices.sharding import constrain
from tunix_like.kernels import remat
from tunix_like.models.snapshot import Part, Weights

# (module, what flows through the model, inputs without a gradient) -> outputs
Stage = Callable[[Any, Any, Any], Any]


@program(static=("stage",))
def run(stage: Stage, part: Part, x: Any, inputs: Any) -> Any:
    return stage(part.module(), x, inputs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Pullback:
    """The function that `jax.vjp` returns, less the stage's own arguments, which `jit` would return as copies."""

    values: list[jax.Array | None]
    arguments: tuple[int | None, ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})


@program(static=("stage", "recompute"))
def _forward(
    stage: Stage, recompute: bool, part: Part, x: Any, inputs: Any
) -> tuple[Any, _Pullback]:
    def apply(trained: Weights, x: Any) -> Any:
        return stage(replace(part, trained=trained).module(), x, inputs)

    y, pullback = jax.vjp(remat.everything(apply) if recompute else apply, part.trained, x)
    leaves, structure = jax.tree.flatten(pullback)
    given = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves((part, x, inputs)))}
    values = [None if id(leaf) in given else leaf for leaf in leaves]
    return y, _Pullback(values, tuple(given.get(id(leaf)) for leaf in leaves), structure)


@program(donate=("total",))
def _backward(
    pullback: _Pullback, arguments: tuple[Part, Any, Any], dy: Any, total: Weights
) -> tuple[Any, Weights]:
    given = jax.tree.leaves(arguments)
    leaves = [
        value if i is None else given[i]
        for value, i in zip(pullback.values, pullback.arguments, strict=True)
    ]
    grads, dx = jax.tree.unflatten(pullback.structure, leaves)(dy)
    summed = {name: total[name] + grads[name].astype(jnp.float32) for name in total}
    return dx, {
        name: constrain(x, *arguments[0].blueprint.axes[name]) for name, x in summed.items()
    }


class Tape:
    """Remembers the stages that it runs, and then runs them backward, last first."""

    def __init__(self, recompute: bool) -> None:
        self._recompute = recompute
        self._records: list[tuple[_Pullback, Any]] = []

    def run(self, stage: Stage, part: Part, x: Any, inputs: Any) -> Any:
        y, pullback = _forward(stage, self._recompute, part, x, inputs)
        self._records.append((pullback, (part, x, inputs)))
        return y

    def pull(self, dy: Any, total: Weights) -> tuple[Any, Weights]:
        """Undoes the latest stage: the gradient of its `x`, and `total` (donated) plus that of its weights."""
        return _backward(*self._records.pop(), dy, total)
