"""Matches a checkpoint's tensors to a model's variables, and reads them onto the mesh."""

import dataclasses
import functools
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays, memory, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.errors import require
from tunix_like.models import placement
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import folder as files
from tunix_like.models.hf import tensors
from tunix_like.models.lora import is_within, linears, saved_modules
from tunix_like.models.modules import Linear
from tunix_like.models.quantize import BLOCK_SIZE, quantize
from tunix_like.models.source import Source
from tunix_like.models.trainable import SCALAR_HEAD
from tunix_like.models.variables import Quantized, declare, set_sharded

# The starts of the names under which checkpoints hold their text model.
TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


def fill(model: Decoder, name: str | os.PathLike[str], lora: LoRAConfig | None) -> None:
    """Gives each variable its value from the checkpoint `name`, quantised if `lora` says so."""
    bits = lora.base_bits if lora else None
    require(
        not (bits and model.spec.expert_layers), "Experts can't be quantised. Leave out base_bits."
    )
    stored = _assumed_tensors(model) if simulation.current() else _stored_tensors(model, name)
    _require_room(model, stored, lora)
    saved = saved_modules(model, lora) if lora and bits else []
    layers = {path: layer for path, layer in linears(model).items() if not is_within(path, saved)}
    for path, variable in model.variables().items():
        shape = variable.get_value().shape
        names = model.source.stored_names(path, shape)
        # A matrix is held in the compute type if LoRA freezes it, or if that rounds nothing. A
        # learner widens those that it trains to float32.
        is_frozen = lora is not None and path != SCALAR_HEAD
        is_narrow = len(shape) > 1 and (is_frozen or stored.dtypes[names[0]] == model.compute_dtype)
        dtype = model.compute_dtype if is_narrow else jnp.float32
        value = stored.read(names, shape, placement.sharding_on(model.mesh, variable), dtype)
        set_sharded(variable, value, model.mesh)
        model.source.dtypes.update({name: stored.dtypes[name] for name in names})
        if bits and (linear := layers.get(path.removesuffix(".weight"))):
            _quantize(linear, bits, model.mesh)
            variable.set_value(None)  # This loop would keep the whole matrix alive.


def _stored_tensors(model: Decoder, name: str | os.PathLike[str]) -> tensors.StoredTensors:
    folder = files.locate(name, ["model*.safetensors"])
    paths = tensors.weight_files(folder)
    require(
        paths,
        f"{folder} has no {tensors.SINGLE} or {tensors.INDEX}. "
        "Only safetensors weights can be loaded.",
    )
    stored = tensors.StoredTensors(paths)
    model.source = _matched_source(model, stored)
    return stored


def _assumed_tensors(model: Decoder) -> tensors.AssumedTensors:
    """A dry run opens no weights. It takes them to have the type that the config names."""
    config = model.source.config
    dtype = jnp.dtype(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    return tensors.AssumedTensors(dict.fromkeys(_needed_names(model, model.source), dtype))


def _needed_names(model: Decoder, source: Source) -> set[str]:
    names = set()
    for path, variable in model.variables().items():
        names.update(source.stored_names(path, variable.get_value().shape))
    return names


def _matched_source(model: Decoder, stored: tensors.StoredTensors) -> Source:
    """Finds the text model in the checkpoint, and sets aside the rest, such as a vision tower."""
    prefixes = [
        prefix for prefix in TEXT_PREFIXES if f"{prefix}embed_tokens.weight" in stored.dtypes
    ]
    source = dataclasses.replace(model.source, prefix=prefixes[0] if prefixes else "model.")
    needed = _needed_names(model, source)
    missing = sorted(needed - set(stored.dtypes))
    require(
        not missing,
        f"{source.folder} lacks {len(missing)} weights that its config needs, "
        f"such as {missing[:1]}.",
    )

    extra = {
        name for name in set(stored.dtypes) - needed if not name.endswith("rotary_emb.inv_freq")
    }
    head = source.stored_name("lm_head.weight")
    if head in extra:  # Some checkpoints store a tied head a second time.
        require(
            np.array_equal(stored.host(head), stored.host(f"{source.prefix}embed_tokens.weight")),
            f"{source.folder} holds an lm_head of its own, but config.json ties it. "
            "Set tie_word_embeddings to false.",
        )
        extra.remove(head)

    def belongs_elsewhere(name: str) -> bool:
        if "text_config" in source.config and not name.startswith(source.prefix):
            return True
        return bool(model.spec.unused_weights and re.search(model.spec.unused_weights, name))

    unexplained = sorted(name for name in extra if not belongs_elsewhere(name))
    require(
        not unexplained,
        f"{source.folder} has {len(unexplained)} weights that its config has no place for, "
        f"such as {unexplained[:1]}.",
    )
    readers = {name: functools.partial(stored.host, name) for name in sorted(extra)}
    return dataclasses.replace(source, other_tensors=readers)


def _require_room(model: Decoder, stored: tensors.Tensors, lora: LoRAConfig | None) -> None:
    is_narrow = lora or model.compute_dtype in stored.dtypes.values()
    needed = 0.0
    for path, variable in model.variables().items():
        bytes_per_weight: float = model.compute_dtype.itemsize if is_narrow else 4
        if lora and lora.base_bits and path.startswith("layers."):
            bytes_per_weight = lora.base_bits / 8 + 4 / BLOCK_SIZE  # A block has a float32 scale.
        shard = placement.sharding_on(model.mesh, variable).shard_shape(variable.get_value().shape)
        needed += bytes_per_weight * math.prod(shard)
    advice = "Use more devices, or LoRA on a quantised base (--lora.base_bits 4)."
    memory.require_room(model.mesh, {"the weights": needed}, advice)


def _quantize(linear: Linear, bits: int, mesh: Mesh) -> None:
    axes = linear.weight.logical_axes
    with sharding.using(mesh):
        codes, scales = _quantized(linear.weight.get_value(), bits, axes)
    linear.weight = declare(Quantized, codes.shape, axes)
    linear.scales = declare(Quantized, scales.shape, axes)
    set_sharded(linear.weight, codes, mesh)
    set_sharded(linear.scales, scales, mesh)


@program(static=("bits", "axes"), holds=arrays.WEIGHTS)
def _quantized(weight: jax.Array, bits: int, axes: sharding.Axes) -> list[jax.Array]:
    return [sharding.constrain(x, *axes) for x in quantize(weight, bits)]
