"""Runs a model one compiled stage at a time, forward and backward.

A stage is the embedding, a layer, or a chunk of the head. All layers of a kind share one program,
so a new shape compiles in the time of a single layer. Calls are asynchronous, so the host stays
ahead of the devices. `Decoder.forward` decides which stages run, and in which order.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from tunix_like.devices.programs import program
from tunix_like.kernels import remat
from tunix_like.models.layers import DecoderLayer

Result = TypeVar("Result")


def call_compiled(stage: Callable[..., Result], /, *args: Any) -> Result:
    """The `Runner` that makes each stage a program. A layer's cache is donated."""
    if isinstance(stage, DecoderLayer):
        return _call_layer(stage, *args)
    return _call_stage(stage, args)


@program()
def _call_stage(stage: Callable[..., Result], args: tuple[PyTree, ...]) -> Result:
    return stage(*args)


@program(donate=("cache",))
def _call_layer(layer: DecoderLayer, residual: PyTree, inputs: PyTree, cache: PyTree) -> Any:
    return layer(residual, inputs, cache)


class _Record(NamedTuple):
    """One call of a stage. Arrays are known by their keys in the tape's gradients."""

    pullback: Callable[[list[jax.Array]], tuple[list[jax.Array]]]
    inputs: list[Hashable]
    outputs: list[Hashable]


class Tape:
    """The `Runner` that records its calls, so that `backward` can differentiate them.

    `jax.vjp` differentiates each stage, and the tape only chains the results. Unlike one `jax.vjp`
    over the whole model, it adds a layer's gradient to the total as soon as that is computed.
    A stage is not recorded unless a trained weight is in it or before it.

    Args:
        trained: The arrays in the model whose gradients are wanted, by name.
        totals: The float32 sums, by the same names, to which `backward` adds those gradients.
        recompute: If true, only each stage's inputs are kept, and `backward` runs it again.
    """

    def __init__(
        self, trained: Mapping[str, jax.Array], totals: dict[str, jax.Array], recompute: bool
    ) -> None:
        self._totals = totals
        self._recompute = recompute
        self._records: list[_Record] = []
        # A weight's key is its name, and an activation's key is a number.
        self._keys: dict[int, tuple[weakref.ref, Hashable]] = {}
        self._numbers = itertools.count()
        self._needs_gradient: set[Hashable] = set(trained)
        for name, weight in trained.items():
            self._watch(weight, name)

    def __call__(self, stage: Callable[..., Result], /, *args: Any) -> Result:
        leaves, structure = jax.tree.flatten((stage, args))
        keys = {i: key for i, leaf in enumerate(leaves) if (key := self._key(leaf)) is not None}
        if self._needs_gradient.isdisjoint(keys.values()):
            result = call_compiled(stage, *args)
            self._watch_outputs(result)
            return result

        result, saved = _forward(structure, tuple(keys), self._recompute, leaves)
        outputs = self._watch_outputs(result)
        self._needs_gradient.update(outputs)
        self._records.append(_Record(saved.pullback(leaves), list(keys.values()), outputs))
        return result

    def backward(self, outputs: PyTree, output_gradients: PyTree) -> None:
        """Adds the weights' gradients to the totals, given those of the last stages' outputs."""
        output_keys = map(self._key, jax.tree.leaves(outputs))
        gradients = dict(zip(output_keys, jax.tree.leaves(output_gradients), strict=True))
        while self._records:
            record = self._records.pop()
            sums = []
            shardings: list[Sharding | None] = []
            for key in record.inputs:
                if isinstance(key, str):  # It is a weight.
                    sums.append(self._totals[key])
                    # A total has no sharding to keep while a whole step is being traced.
                    shardings.append(getattr(self._totals[key], "sharding", None))
                else:
                    sums.append(gradients.pop(key, None))
                    shardings.append(None)
            cotangents = [gradients.pop(key) for key in record.outputs]
            sums = _backward(record.pullback, cotangents, sums, tuple(shardings))
            for key, total in zip(record.inputs, sums, strict=True):
                if isinstance(key, str):  # It is a weight.
                    self._totals[key] = total
                elif key in self._needs_gradient:
                    gradients[key] = total

    def _watch(self, array: jax.Array, key: Hashable) -> None:
        # The reference is weak, so that an activation is freed as soon as no pullback needs it.
        self._keys[id(array)] = (weakref.ref(array), key)

    def _watch_outputs(self, result: PyTree) -> list[Hashable]:
        keys: list[Hashable] = []
        for array in jax.tree.leaves(result):
            keys.append(next(self._numbers))
            self._watch(array, keys[-1])
        return keys

    def _key(self, leaf: object) -> Hashable | None:
        """Returns the key of a trained weight or of a stage's output, and None for all else."""
        if id(leaf) not in self._keys:
            return None
        reference, key = self._keys[id(leaf)]
        return key if reference() is leaf else None  # The id of a freed array may be used again.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    """The pullback that `jax.vjp` returns, which is a pytree of the arrays that it needs.

    Some of those are the stage's own inputs, such as its weights, and a program would return them
    as copies. So each of them is None in `arrays`, and is known by its place in `input_indices`.
    """

    arrays: list[jax.Array | None]
    input_indices: tuple[int | None, ...] = field(metadata={"static": True})
    structure: PyTreeDef = field(metadata={"static": True})

    def pullback(self, inputs: list[jax.Array]) -> Any:
        arrays = [
            array if index is None else inputs[index]
            for array, index in zip(self.arrays, self.input_indices, strict=True)
        ]
        return jax.tree.unflatten(self.structure, arrays)


@program(static=("structure", "differentiated", "recompute"))
def _forward(
    structure: PyTreeDef, differentiated: tuple[int, ...], recompute: bool, leaves: list[jax.Array]
) -> tuple[PyTree, _Saved]:
    """Calls a flattened stage, to be differentiated with respect to some of its leaves."""
    result_structures = []

    def call(values: list[jax.Array]) -> list[jax.Array]:
        replaced = dict(zip(differentiated, values, strict=True))
        all_leaves = [replaced.get(i, leaf) for i, leaf in enumerate(leaves)]
        stage, args = jax.tree.unflatten(structure, all_leaves)
        outputs, result_structure = jax.tree.flatten(stage(*args))
        result_structures.append(result_structure)
        return outputs

    function = remat.recompute_all(call) if recompute else call
    outputs, pullback = jax.vjp(function, [leaves[i] for i in differentiated])

    needed, pullback_structure = jax.tree.flatten(pullback)
    index_of_input = {id(leaf): i for i, leaf in enumerate(leaves)}
    saved = _Saved(
        arrays=[None if id(array) in index_of_input else array for array in needed],
        input_indices=tuple(index_of_input.get(id(array)) for array in needed),
        structure=pullback_structure,
    )
    return jax.tree.unflatten(result_structures[0], outputs), saved


@program(static=("shardings",), donate=("sums",))
def _backward(
    pullback: Callable[[list[jax.Array]], tuple[list[jax.Array]]],
    cotangents: list[jax.Array],
    sums: list[jax.Array | None],
    shardings: tuple[Sharding | None, ...],
) -> list[jax.Array]:
    """Returns the gradient of each input of a stage, plus the sum so far if there is one."""
    (gradients,) = pullback(cotangents)
    results = []
    for gradient, total, sharding in zip(gradients, sums, shardings, strict=True):
        if total is not None:
            gradient = total + gradient.astype(total.dtype)
        if sharding is not None:
            gradient = jax.lax.with_sharding_constraint(gradient, sharding)
        results.append(gradient)
    return results
