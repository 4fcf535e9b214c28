"""The forward and backward pass over one micro-batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like import sharding
from tunix_like.kernels import remat
from tunix_like.models.decoder import Ends
from tunix_like.models.layers import Layer, Tokens
from tunix_like.models.layout import Packed
from tunix_like.models.snapshot import Part, Snapshot, Weights
from tunix_like.training import tape
from tunix_like.training.packing import Chunk, MicroBatch
from tunix_like.training.readouts import Outputs, PerMicroBatch, Readout

Run = Callable[[tape.Stage, Part, Any, Any], Any]


def _embed(ends: Ends, _: None, tokens: jax.Array) -> Tokens:
    return ends.embed(tokens)


def _layer(layer: Layer, x: Tokens, layout: Packed) -> Tokens:
    # The constraint also lays out the gradient.
    return remat.cheap_parts(lambda x: layer(x, layout)[0])(sharding.constrain(x, "batch"))


def _head(ends: Ends, x: Tokens, inputs: tuple[Readout, Chunk]) -> Outputs:
    readout, chunk = inputs
    return readout(ends, sharding.constrain(x, "batch"), chunk)


def hidden_states(model: Snapshot, micro: MicroBatch, run: Run = tape.run, table: Part | None = None) -> Tokens:
    """The last layer's output. `table` replaces the part that embeds."""
    x = run(_embed, table or model.ends, None, micro.tokens)
    for layer in model.layers:
        x = run(_layer, layer, x, micro.layout)
    return x


def forward(
    model: Snapshot, micro: MicroBatch, readout: Readout | PerMicroBatch, run: Run = tape.run, table: Part | None = None
) -> list[Outputs]:
    """The readout of each chunk."""
    readout = readout.bind(micro) if isinstance(readout, PerMicroBatch) else readout
    x = hidden_states(model, micro, run, table)
    return [run(_head, model.ends, x, (readout, chunk)) for chunk in micro.chunks]


def backward(record: tape.Tape, grads: list[Outputs], total: dict[str, Weights]) -> None:
    """Adds to `total` the gradient of the weights, given that of each chunk's readout."""
    dx = None
    for grad in reversed(grads):
        piece, total["ends"] = record.pull(grad, total["ends"])
        dx = piece if dx is None else jnp.add(dx, piece)
    for name in [*(f"layers.{i}" for i in reversed(range(len(total) - 1))), "ends"]:
        dx, total[name] = record.pull(dx, total[name])
