"""What a training step minimises: a loss on the model's outputs, and how it is averaged.

The shape of the loss's values decides how gradients are accumulated:

- A value for each token, sequence or pair is differentiated one micro-batch at a time. Its weight
  in the average comes from counts over the whole batch, so the cut does not change the gradient.
- A scalar may couple sequences, so it needs all outputs first. With several micro-batches, that
  takes one more forward pass.

A "unit" is the sequences behind one entry along the first axis of the values: one sequence if they
are `[B]` or `[B, T]`, and two if there is a value for each pair.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tunix_like.batching.sequences import Sequences
from tunix_like.devices import arrays
from tunix_like.devices.programs import program
from tunix_like.training.readouts import Outputs, PerChunk, Readout

# The loss's values, and its metrics by name. A [B, T] metric is averaged over the targets.
LossResult = tuple[Float[Array, "..."], Mapping[str, Any]]

# The heading under which a dry run reports the memory of a batch's outputs.
HEADING = "batch"


class LossBatch(NamedTuple):
    """A batch as the training step takes it."""

    sequences: Sequences | dict[str, Sequences]  # What the model is to score.
    inputs: PyTree  # Whatever else the loss needs.

    @property
    def all_sequences(self) -> Sequences:
        return Sequences.concatenate(jax.tree.leaves(self.sequences))


class LossArguments(NamedTuple):
    """A batch as the compiled loss takes it."""

    index: PyTree  # For each `Sequences`, where its targets are in the flat outputs, or -1.
    inputs: PyTree

    def take(self, units: Int[Array, " n"], unit_count: int) -> "LossArguments":
        """Returns some units. An array that has no entry for each sequence or unit stays whole."""
        lengths = {unit_count, *map(len, jax.tree.leaves(self.index))}

        def take_from(x: Array) -> Array:
            if x.ndim == 0 or len(x) not in lengths:
                return x
            per_unit = len(x) // unit_count
            by_unit = x.reshape(unit_count, per_unit, *x.shape[1:])
            return by_unit[units].reshape(len(units) * per_unit, *x.shape[1:])

        return jax.tree.map(take_from, self)


class Selection(NamedTuple):
    """Some units of a batch, and where the stretch of the flat outputs that holds theirs starts."""

    units: Int[np.ndarray, " n"]  # Padding repeats a unit, so that its loss is finite.
    is_real: Bool[np.ndarray, " n"]
    start: np.int32


class Averaging(NamedTuple):
    """The weights of the loss's values, and the weight of one target in a mean over all."""

    weights: Float[np.ndarray, "..."]
    target_weight: np.float32


class Objective:
    """A loss, which is compiled apart from the model.

    Args:
        readout: Says which outputs the model is to give for each target.
        loss: Takes the outputs and the batch's inputs. Outputs are `[B, T]` arrays that are zero
            where there is no target. If the batch's sequences are a dict, so are their outputs.
        weights: Takes the shape of the loss's values and the whole batch's inputs, on the host.
            It returns what each value counts in the average.
        known_separable: If true, each unit's values surely depend on that unit alone. Otherwise
            that is checked before the loss is given only a part of the batch.
        exact_width: If true, `[B, T]` arrays get no further padding, since the loss may count
            it. The loss is then compiled again for each width.
        compares_outputs: If true, the loss compares the outputs with ones that had no dropout,
            such as a reference's or the sampler's. With LoRA dropout, it then gets outputs that
            have none either, from one more forward pass.
    """

    def __init__(
        self,
        readout: Readout | PerChunk,
        loss: Callable[[PyTree, PyTree], LossResult],
        weights: Callable[[tuple[int, ...], PyTree], np.ndarray],
        known_separable: bool = True,
        exact_width: bool = False,
        compares_outputs: bool = True,
    ) -> None:
        self.readout = readout
        self.weights = weights
        self.exact_width = exact_width
        self.compares_outputs = compares_outputs
        self._loss = loss
        self._known_separable = known_separable
        self._is_separable: dict[Hashable, bool] = {}
        self._jitted_call = jax.jit(self._call)
        self._couples_units = program(static=("unit_count",))(self._trace_coupling)
        self.differentiate = program(static=("length",), holds=HEADING)(self._trace_gradient)

    def value_shape(self, arguments: LossArguments) -> tuple[int, ...]:
        """Returns the shape of the loss's values. It traces the loss, and does not run it."""
        flat = dict.fromkeys(self.readout.names, np.zeros(1, np.float32))
        values, _ = self._jitted_call.eval_shape(flat, arguments)
        return values.shape

    def is_separable(self, arguments: LossArguments, unit_count: int) -> bool:
        """Returns whether each unit's values depend on that unit alone.

        A user's loss may read the rest of the batch, as `advantages - advantages.mean()` does. It
        is then treated like a scalar. This is found out once, before the first gradient.
        """
        if self._known_separable:
            return True
        lengths = {unit_count, *map(len, jax.tree.leaves(arguments.index))}
        leaves, structure = jax.tree.flatten(arguments)
        key = (structure, *(x.ndim > 0 and len(x) in lengths for x in map(np.asarray, leaves)))
        if key not in self._is_separable:
            try:
                is_coupled = arrays.fetch(self._couples_units(arguments, unit_count))
            except Exception:  # It worked on the whole batch, so it is one unit that it refuses.
                is_coupled = True
            self._is_separable[key] = not is_coupled
        return self._is_separable[key]

    def _call(self, flat: Outputs, arguments: LossArguments) -> LossResult:
        def outputs_at(index: Int[Array, "b t"]) -> Outputs:
            return {name: _gather(flat[name], index) for name in self.readout.names}

        return self._loss(jax.tree.map(outputs_at, arguments.index), arguments.inputs)

    def _trace_gradient(
        self,
        flat: Outputs,
        arguments: LossArguments,
        averaging: Averaging,
        selection: Selection | None,
        length: int,
    ) -> tuple[Outputs, dict[str, Array]]:
        """Returns the gradient of `length` flat outputs, and the metrics, for selected units."""
        weights = jnp.asarray(averaging.weights)
        is_real = np.array([True])
        if selection is not None:
            is_real = selection.is_real
            flat = {
                name: jax.lax.dynamic_slice(x, [selection.start], [length])
                for name, x in flat.items()
            }
            arguments = arguments.take(jnp.asarray(selection.units), len(weights))
            shifted = jax.tree.map(lambda index: index - selection.start, arguments.index)
            arguments = arguments._replace(index=shifted)  # A place without a target stays below 0.
            weights = _only_real(weights[selection.units], is_real)

        def total_loss(flat: Outputs) -> tuple[Array, dict[str, Array]]:
            values, metrics = self._call(flat, arguments)
            total = jnp.where(weights != 0, weights * values, 0).sum()
            indices = jax.tree.leaves(arguments.index)
            means = {name: _mean(metric, indices) for name, metric in metrics.items()}
            if "balance" in flat:
                terms = [_only_real(_gather(flat["balance"], index), is_real) for index in indices]
                means["expert_balance"] = (
                    jnp.array([x.sum() for x in terms]).sum() * averaging.target_weight
                )
                total += means["expert_balance"]
            return total, means | {"loss": total}

        return jax.grad(total_loss, has_aux=True)(flat)

    def _trace_coupling(self, arguments: LossArguments, unit_count: int) -> Bool[Array, ""]:
        """Compares the gradient on the whole batch with that on one unit at a time.

        It uses random outputs and shifts the inputs at random, so that no zero hides a coupling.
        """
        keys = iter(jax.random.split(jax.random.key(0), 64 + len(jax.tree.leaves(arguments))))

        def shifted(x: Array) -> Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return jnp.nan_to_num(x) + jax.random.uniform(next(keys), x.shape, x.dtype, 0, 0.1)

        arguments = jax.tree.map(shifted, arguments)
        size = sum(index.size for index in jax.tree.leaves(arguments.index))
        wrapped = jax.tree.map(
            lambda index: jnp.where(index < 0, -1, index % size), arguments.index
        )
        arguments = arguments._replace(index=wrapped)
        flat = {name: -jax.random.uniform(next(keys), (size,)) for name in self.readout.names}

        def whole(flat: Outputs) -> Array:
            return self._call(flat, arguments)[0]

        def apart(flat: Outputs) -> Array:
            def of_unit(unit: Array) -> Array:
                return self._call(flat, arguments.take(unit[None], unit_count))[0][0]

            return jax.vmap(of_unit)(jnp.arange(unit_count))

        values, whole_pullback = jax.vjp(whole, flat)
        cotangent = jax.random.normal(next(keys), values.shape, values.dtype)
        expected = jnp.stack(jax.tree.leaves(whole_pullback(cotangent)))
        actual = jnp.stack(jax.tree.leaves(jax.vjp(apart, flat)[1](cotangent)))
        return ~(jnp.abs(actual - expected).max() <= 1e-5 * jnp.abs(expected).max())


def _gather(flat: Float[Array, " outputs"], index: Int[Array, "b t"]) -> Float[Array, "b t"]:
    return jnp.where(index >= 0, flat[jnp.maximum(index, 0)], 0)


def _only_real(x: Array, is_real: Bool[np.ndarray, " units"]) -> Array:
    """Sets the entries of padding units to zero."""
    return jnp.where(is_real[:, None], x.reshape(len(is_real), -1), 0).reshape(x.shape)


def _mean(metric: Array, indices: list[Int[Array, "b t"]]) -> Array:
    for index in indices:
        if jnp.shape(metric) == index.shape:
            is_target = index >= 0
            return jnp.where(is_target, metric, 0).sum() / jnp.maximum(is_target.sum(), 1)
    return jnp.mean(metric)
