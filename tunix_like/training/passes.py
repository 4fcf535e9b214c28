"""The forward and backward pass over one micro-batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like.batching.packing import MicroBatch
from tunix_like.devices import sharding
from tunix_like.devices.programs import program
from tunix_like.kernels import remat
from tunix_like.models.decoder import Ends
from tunix_like.models.layers import Layer
from tunix_like.models.layout import Packed
from tunix_like.models.snapshot import Part, Snapshot, Weights
from tunix_like.models.spec import ModelSpec
from tunix_like.models.stream import Stream, through_layers, wiring
from tunix_like.training import tape
from tunix_like.training.readouts import Outputs, PerMicroBatch, Readout

Runner = Callable[[tape.Stage, Part, Any, Any], Any]


def _embed(ends: Ends, _: None, tokens: jax.Array) -> Stream:
    return ends.embed(tokens)


def _layer(layer: Layer, taken: Stream, inputs: tuple[Packed, Any]) -> Stream:
    return remat.cheap_parts(lambda taken: layer(taken, *inputs)[0])(taken)


def _head(
    ends: Ends, taken: Stream, inputs: tuple[Readout, jax.Array, jax.Array | None]
) -> Outputs:
    readout, targets, prices = inputs
    outputs = readout(ends, sharding.constrain(taken["x"], "batch"), targets)
    return (
        outputs
        if prices is None
        else outputs | {"balance": (taken["routing"][:, 0] * prices).sum(1)}
    )


# Programs of their own, so that the head's does not depend on the micro-batch's shape.
@program()
def _pick(stream: Stream, sources: jax.Array) -> Stream:
    def local(stream: Stream, sources: jax.Array) -> Stream:
        return {name: x.at[sources].get(mode="promise_in_bounds") for name, x in stream.items()}

    return sharding.per_shard(local, [("batch",)] * 2, ("batch",))(stream, sources)


@program(donate=("total",))
def _put_back(total: Stream | None, grads: Stream, sources: jax.Array, tokens: jax.Array) -> Stream:
    def local(total: Stream | None, grads: Stream, sources: jax.Array, tokens: jax.Array) -> Stream:
        total = total or {
            name: jnp.zeros((len(tokens), *x.shape[1:]), x.dtype) for name, x in grads.items()
        }
        return {
            name: x.at[sources].add(grads[name], mode="promise_in_bounds")
            for name, x in total.items()
        }

    return sharding.per_shard(local, [("batch",)] * 4, ("batch",))(total, grads, sources, tokens)


@program()
def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def states(
    model: Snapshot, micro: MicroBatch, run: Runner = tape.run, table: Part | None = None
) -> list[Stream]:
    """For each chunk, what the last layer gives at its sources. `table` replaces the part that embeds."""

    def call(i: int, taken: Stream, turns: Any) -> Stream:
        return run(_layer, model.layers[i], taken, (micro.layout, turns))

    start = run(_embed, table or model.ends, None, micro.tokens)
    last = through_layers(model.spec, start, micro.layout.positions, call)
    return [_pick(last, chunk.sources) for chunk in micro.chunks]


def forward(
    model: Snapshot,
    micro: MicroBatch,
    readout: Readout | PerMicroBatch,
    run: Runner = tape.run,
    table: Part | None = None,
    expert_prices: jax.Array | None = None,
) -> list[Outputs]:
    """The readout of each chunk."""
    readouts = (
        readout.bind(micro) if isinstance(readout, PerMicroBatch) else [readout] * len(micro.chunks)
    )
    pieces = zip(states(model, micro, run, table), readouts, micro.chunks, strict=True)
    return [
        run(_head, model.ends, taken, (one, chunk.targets, expert_prices))
        for taken, one, chunk in pieces
    ]


def backward(
    record: tape.Tape,
    spec: ModelSpec,
    micro: MicroBatch,
    chunks: list[Outputs],
    total: dict[str, Weights],
) -> None:
    """Adds to `total` the gradient of the weights, given that of each chunk's readout."""
    grads: Any = None

    def pull(part: str, dy: Any) -> Stream:
        found, total[part] = record.pull(dy, total[part])
        return found

    def add(name: str, grad: Any) -> None:
        grads[name] = _add(grads[name], grad) if name in grads else grad

    for chunk, dy in zip(reversed(micro.chunks), reversed(chunks), strict=True):
        grads = _put_back(grads, pull("ends", dy), chunk.sources, micro.tokens)
    for index in reversed(range(len(spec.layers))):
        takes, gives = wiring(spec, index)
        for local, grad in pull(
            f"layers.{index}", {local: grads.pop(name) for local, name in gives.items()}
        ).items():
            add(takes[local], grad)
    pull("ends", grads)
