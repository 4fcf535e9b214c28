"""Adds low-rank adapters to a model (LoRA; Hu et al. 2021, arXiv:2106.09685)."""

import copy
import dataclasses

import numpy as np
from flax import nnx

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays
from tunix_like.devices.sharding import Axes
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.modules import Linear
from tunix_like.models.variables import declare, dotted, set_sharded


def linears(model: Decoder) -> dict[str, Linear]:
    """Returns the linear layers between the embedding and the head, by path."""
    return {
        dotted(("layers", *path)): node
        for path, node in nnx.iter_graph(model.layers)
        if isinstance(node, Linear)
    }


def attach(model: Decoder, config: LoRAConfig) -> None:
    """Gives the targeted layers new adapters, which start as no change."""
    rng = np.random.default_rng(config.seed)
    for linear in _targeted(linears(model), config):
        outputs, inputs = linear.shape
        output_axis, input_axis = linear.weight.logical_axes
        down = rng.uniform(-1, 1, (config.rank, inputs)) / np.sqrt(inputs)  # As in PEFT.
        linear.lora_A = adapter_param(model, down, (None, input_axis))
        linear.lora_B = adapter_param(model, np.zeros((outputs, config.rank)), (output_axis, None))
        linear.lora_scale = config.scale
    if model.score is not None:  # A scalar head is trained and saved with the adapters.
        head = declare(nnx.LoRAParam, model.score.shape, (None, None))
        set_sharded(head, model.score.weight.get_value(), model.mesh)
        model.score.weight = head
    model.source = dataclasses.replace(model.source, lora=copy.deepcopy(config))


def adapter_param(model: Decoder, value: np.ndarray, logical_axes: Axes) -> nnx.LoRAParam:
    """Returns a float32 variable on the model's mesh that is trained when LoRA freezes the rest."""
    variable = declare(nnx.LoRAParam, value.shape, logical_axes)
    sharded = arrays.put(value.astype(np.float32), model.mesh, *logical_axes, holds=arrays.WEIGHTS)
    set_sharded(variable, sharded, model.mesh)
    return variable


def _targeted(layers: dict[str, Linear], config: LoRAConfig) -> list[Linear]:
    """Returns the layers whose paths end in one of the targets, or all if there are no targets."""
    if not config.targets:
        return list(layers.values())
    chosen = set()
    for target in config.targets:
        paths = {path for path in layers if f".{path}".endswith(f".{target}")}
        known = ", ".join(sorted({path.rpartition(".")[2] for path in layers}))
        require(paths, f"The LoRA target {target!r} names no layer. There are: {known}.")
        chosen |= paths
    return [linear for path, linear in layers.items() if path in chosen]
