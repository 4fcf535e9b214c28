"""Applies an objective to a batch whose outputs arrive one micro-batch at a time.

Take five sequences, a loss with a value for each, and two micro-batches:

    sequence      0  1  2  3  4
    micro-batch   1  0  1  0  0
    flat outputs  [ those of 1, 3 and 4 | those of 0 and 2 | padding ]

The second micro-batch selects the units [0, 2], padded to [0, 2, 0] so that both selections have
one shape, and only the stretch of the flat outputs that holds theirs. The loss runs on those
sequences alone, so the work for a whole batch is linear in its size.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from tunix_like.batching.packing import Plan
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.metrics import Metrics
from tunix_like.shapes import bucket
from tunix_like.training.objective import (
    HEADING,
    Averaging,
    LossArguments,
    LossBatch,
    Objective,
    Selection,
)
from tunix_like.training.readouts import Outputs

# A loss is cheap on this many units and this width, so nothing smaller gets a program of its own.
FEWEST_UNITS = 64
LEAST_WIDTH = 64


class BatchLoss:
    """Collects a batch's outputs, and hands out the loss's gradient for each micro-batch.

    Use it inside `sharding.using(mesh)`.
    """

    def __init__(self, objective: Objective, plan: Plan, batch: LossBatch, mesh: Mesh) -> None:
        self._objective = objective
        self._plan = plan
        self._batch = batch
        self._flat: Outputs = {}

        # The length of the flat outputs goes by the batch's padded shape, so it seldom changes.
        sequence_count, width = plan.index.shape
        padded_width = bucket(width, least=LEAST_WIDTH)
        self._length = bucket(max(plan.output_count, sequence_count * padded_width))
        self._sizes = [micro_batch.output_count for micro_batch in plan.micro_batches]
        self._starts = np.cumsum([0, *self._sizes], dtype=np.int32)

        arguments = LossArguments(self._by_name(plan.index), batch.inputs)
        if not objective.exact_width and len(jax.tree.leaves(batch.sequences)) == 1:
            arguments = _padded_to_width(arguments, padded_width)
        self._host_arguments = arguments
        self._shape = objective.value_shape(arguments)
        averaging = Averaging(
            weights=np.asarray(objective.weights(self._shape, arguments.inputs), np.float32),
            target_weight=np.float32(1 / max(plan.sequences.mask.sum(), 1)),
        )
        self._arguments, self._averaging = arrays.put((arguments, averaging), mesh)

    @functools.cached_property
    def needs_all_outputs(self) -> bool:
        """Whether the loss must see the whole batch at once, and not one micro-batch's units."""
        if len(self._sizes) == 1:  # Its one micro-batch is the whole batch.
            return True
        if self._unit_count is None:  # The loss is a scalar.
            return True
        places = self._micro_batches_of_units
        is_split = (places >= 0) & (places != places.max(1, keepdims=True))
        if is_split.any():  # A pair did not fit in one micro-batch.
            return True
        return not self._objective.is_separable(self._host_arguments, self._unit_count)

    def store(self, micro_batch_index: int, chunks: list[Outputs]) -> None:
        """Takes the outputs of a micro-batch's chunks."""
        if not self._flat:
            self._flat = _zeros(tuple(chunks[0]), self._length)
        start = self._starts[micro_batch_index]
        for outputs in chunks:
            self._flat = _write(self._flat, outputs, start)
            start += jax.tree.leaves(outputs)[0].shape[0]

    def output_gradients(self, micro_batch_index: int, loss_scale: float) -> list[Outputs]:
        """Returns the scaled loss's gradient with respect to the outputs of a micro-batch."""
        start = self._starts[micro_batch_index]
        if self.needs_all_outputs:
            gradients, _ = self._on_whole_batch
        else:
            selection, length = self._select(micro_batch_index)
            gradients, _ = self._differentiate(selection, length)
            start -= selection.start
        by_chunk = []
        for chunk in self._plan.micro_batches[micro_batch_index].chunks:
            by_chunk.append(_read(gradients, start, len(chunk.sources), np.float32(loss_scale)))
            start += len(chunk.sources)
        return by_chunk

    def metrics(self) -> Metrics:
        """Returns the whole batch's loss and metrics, once every micro-batch has been stored."""
        _, metrics = self._on_whole_batch
        return {name: float(value) for name, value in arrays.fetch(metrics).items()}

    def outputs(self) -> dict[str, np.ndarray]:
        """Returns the stored outputs as `[B, T]` arrays on the host."""
        return self._plan.unpack(arrays.fetch(self._flat))

    def _differentiate(
        self, selection: Selection | None, length: int
    ) -> tuple[Outputs, dict[str, Array]]:
        return self._objective.differentiate(
            self._flat, self._arguments, self._averaging, selection, length
        )

    @functools.cached_property
    def _on_whole_batch(self) -> tuple[Outputs, dict[str, Array]]:
        count = self._unit_count
        if count is None:
            return self._differentiate(None, self._length)
        # As a selection, a small batch shares its program with its micro-batches.
        everything = Selection(np.arange(count, dtype=np.int32), np.ones(count, bool), np.int32(0))
        return self._differentiate(everything, self._length)

    @property
    def _unit_count(self) -> int | None:
        """The number of units, or None if the loss's values don't line up with the sequences."""
        indices = jax.tree.leaves(self._host_arguments.index)
        if not self._shape or any(len(index) % self._shape[0] for index in indices):
            return None
        return self._shape[0]

    @functools.cached_property
    def _micro_batches_of_units(self) -> Int[np.ndarray, "units sequences"]:
        """The micro-batch of each sequence of each unit, or -1 if the sequence has no target."""
        by_name = jax.tree.leaves(self._by_name(self._plan.micro_batch_of))
        return np.concatenate([x.reshape(self._shape[0], -1) for x in by_name], axis=1)

    @functools.cached_property
    def _units_by_micro_batch(self) -> list[Int[np.ndarray, " units"]]:
        micro_batch_of_unit = self._micro_batches_of_units.max(1)
        order = np.argsort(micro_batch_of_unit, kind="stable").astype(np.int32)
        firsts = np.searchsorted(micro_batch_of_unit[order], range(len(self._sizes)))
        return np.split(order, firsts)[1:]  # The first piece has the units without a target.

    def _select(self, micro_batch_index: int) -> tuple[Selection, int]:
        """Returns a micro-batch's selection, and the length of its stretch of the flat outputs."""
        # The count and the length are the same for all micro-batches, which share one program.
        unit_count = self._shape[0]
        most_units = max(map(len, self._units_by_micro_batch))
        count = min(bucket(most_units, least=FEWEST_UNITS), unit_count)
        length = bucket(max(*self._sizes, self._length * count // unit_count))
        # A stretch that would pass the end starts earlier instead.
        start = min(self._starts[micro_batch_index], self._length - length)
        units = self._units_by_micro_batch[micro_batch_index]
        is_real = np.arange(count) < len(units)
        return Selection(np.resize(units, count), is_real, np.int32(start)), length

    def _by_name(self, x: np.ndarray) -> PyTree:
        """Cuts an array with an entry for each of the plan's sequences as the batch has them."""
        parts, structure = jax.tree.flatten(self._batch.sequences)
        pieces = []
        start = 0
        for part in parts:
            count, width = part.mask.shape
            piece = x[start : start + count]
            pieces.append(piece[:, :width] if x.ndim > 1 else piece)
            start += count
        return jax.tree.unflatten(structure, pieces)


def _padded_to_width(arguments: LossArguments, width: int) -> LossArguments:
    """Pads each `[B, T, ...]` array of a batch that has one `Sequences`."""
    (index,) = jax.tree.leaves(arguments.index)

    def padded(x: np.ndarray, value: int = 0) -> np.ndarray:
        if np.shape(x)[:2] != index.shape:
            return x
        widths = [(0, 0)] * x.ndim
        widths[1] = (0, width - x.shape[1])
        return np.pad(x, widths, constant_values=value)

    padded_index = jax.tree.map(lambda x: padded(x, -1), arguments.index)
    return LossArguments(padded_index, jax.tree.map(padded, arguments.inputs))


@program(static=("names", "length"), holds=HEADING)
def _zeros(names: tuple[str, ...], length: int) -> Outputs:
    return {name: sharding.constrain(jnp.zeros(length, jnp.float32)) for name in names}


@program(donate=("flat",), holds=HEADING)
def _write(flat: Outputs, chunk: Outputs, start: Int[Array, ""]) -> Outputs:
    return {
        name: sharding.constrain(jax.lax.dynamic_update_slice(x, chunk[name], [start]))
        for name, x in flat.items()
    }


@program(static=("size",), holds=HEADING)
def _read(flat: Outputs, start: Int[Array, ""], size: int, scale: Array) -> Outputs:
    return {
        name: scale * sharding.constrain(jax.lax.dynamic_slice(x, [start], [size]), "batch")
        for name, x in flat.items()
    }
