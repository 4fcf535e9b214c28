"""What flows through a model, by name: the residual "x", and whatever else a layer takes from an earlier stage.

A layer knows its inputs only by local names, so that layers of one kind stay one program.
"""

from collections.abc import Callable
from typing import Any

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


def through_layers(spec: ModelSpec, stream: Stream, call: Callable[[int, Stream], Stream]) -> Stream:
    """Runs `call(index, taken)` for each layer, and returns what the head takes."""
    for index in range(len(spec.layers)):
        takes, gives = wiring(spec, index)
        given = call(index, {local: stream[name] for local, name in takes.items()})
        stream = stream | {name: given[local] for local, name in gives.items()}
    return {name: stream[name] for name in ("x", "routing") if name in stream}
