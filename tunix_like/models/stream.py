"""What flows through a model, by name: the residual "x", and whatever else a layer takes from an earlier stage.

A layer knows its inputs only by local names, so that layers of one kind stay one program.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from tunix_like.devices.programs import program
from tunix_like.models.rope import Rope
from tunix_like.models.spec import ModelSpec

Stream = dict[str, Any]
Names = dict[str, str]  # local name: name in the stream


def wiring(spec: ModelSpec, index: int) -> tuple[Names, Names]:
    """What a layer takes, and what it gives."""
    layer, takes = spec.layers[index], {"x": "x"}
    if layer.mlp.experts:
        takes["routing"] = "routing"
    gives = dict(takes)
    if spec.layer_input_dim:
        takes["input"] = f"input.{index}"
    if layer.lender is not None:
        takes["memory"] = f"memory.{layer.lender}"
    if any(other.lender == index for other in spec.layers):
        gives["memory"] = f"memory.{index}"
    return takes, gives


# A program apart. Within a layer's, XLA computes the sines again for each head, and again for the gradient.
@program(static=("rope",))
def _turns(rope: Rope, positions: jax.Array) -> jax.Array:
    return rope.turns(positions)


def through_layers(
    spec: ModelSpec,
    stream: Stream,
    positions: jax.Array,
    call: Callable[[int, Stream, Any], Stream],
) -> Stream:
    """Runs `call(index, taken, turns)` for each layer, and returns what the head takes."""
    turns = functools.cache(lambda rope: rope and _turns(rope, positions))
    for index, layer in enumerate(spec.layers):
        takes, gives = wiring(spec, index)
        taken = {local: stream[name] for local, name in takes.items()}
        given = call(index, taken, turns(getattr(layer.mixer, "rope", None)))
        stream = stream | {name: given[local] for local, name in gives.items()}
    return {name: stream[name] for name in ("x", "routing") if name in stream}
