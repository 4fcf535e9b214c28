"""The forward and backward pass over one micro-batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like import sharding
from tunix_like.kernels import remat
from tunix_like.models.decoder import Ends
from tunix_like.models.layers import Layer
from tunix_like.models.layout import Packed
from tunix_like.models.snapshot import Part, Snapshot, Weights
from tunix_like.models.spec import ModelSpec
from tunix_like.models.stream import Stream, through_layers, wiring
from tunix_like.training import tape
from tunix_like.training.packing import Chunk, MicroBatch
from tunix_like.training.readouts import Outputs, PerMicroBatch, Readout, at_sources

Run = Callable[[tape.Stage, Part, Any, Any], Any]


def _embed(ends: Ends, _: None, tokens: jax.Array) -> Stream:
    return ends.embed(tokens)


def _layer(layer: Layer, taken: Stream, layout: Packed) -> Stream:
    return remat.cheap_parts(lambda taken: layer(taken, layout)[0])(taken)


def _head(ends: Ends, taken: Stream, inputs: tuple[Readout, Chunk, jax.Array | None]) -> Outputs:
    readout, chunk, prices = inputs
    outputs = readout(ends, sharding.constrain(taken["x"], "batch"), chunk)
    return (
        outputs
        if prices is None
        else outputs | {"balance": (at_sources(taken["routing"], chunk)[:, 0] * prices).sum(1)}
    )


def stream(model: Snapshot, micro: MicroBatch, run: Run = tape.run, table: Part | None = None) -> Stream:
    """What the last layer gives. `table` replaces the part that embeds."""
    start = run(_embed, table or model.ends, None, micro.tokens)
    return through_layers(model.spec, start, lambda i, taken: run(_layer, model.layers[i], taken, micro.layout))


def forward(
    model: Snapshot,
    micro: MicroBatch,
    readout: Readout | PerMicroBatch,
    run: Run = tape.run,
    table: Part | None = None,
    expert_prices: jax.Array | None = None,
) -> list[Outputs]:
    """The readout of each chunk."""
    readout = readout.bind(micro) if isinstance(readout, PerMicroBatch) else readout
    taken = stream(model, micro, run, table)
    return [run(_head, model.ends, taken, (readout, chunk, expert_prices)) for chunk in micro.chunks]


def backward(record: tape.Tape, spec: ModelSpec, chunks: list[Outputs], total: dict[str, Weights]) -> None:
    """Adds to `total` the gradient of the weights, given that of each chunk's readout."""
    grads: Stream = {}

    def pull(part: str, dy: Any) -> Stream:
        found, total[part] = record.pull(dy, total[part])
        return found

    def add(name: str, grad: Any) -> None:
        grads[name] = jax.tree.map(jnp.add, grads[name], grad) if name in grads else grad

    for chunk in reversed(chunks):
        for name, grad in pull("ends", chunk).items():
            add(name, grad)
    for index in reversed(range(len(spec.layers))):
        takes, gives = wiring(spec, index)
        for local, grad in pull(f"layers.{index}", {local: grads.pop(name) for local, name in gives.items()}).items():
            add(takes[local], grad)
    pull("ends", grads)
