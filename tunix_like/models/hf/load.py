"""Loads a Hugging Face model straight onto a mesh."""

import dataclasses
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tunix_like import profiling, registry
from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays, chips, memory, sharding, simulation, startup
from tunix_like.devices.programs import program
from tunix_like.errors import require
from tunix_like.models import fused_kernels, score_head
from tunix_like.models import lora as adapters
from tunix_like.models.decoder import Decoder, Source, variables
from tunix_like.models.hf import adapter_config, tensors
from tunix_like.models.hf import folder as files
from tunix_like.models.modules import Linear
from tunix_like.models.quantize import quantize
from tunix_like.models.spec import ModelSpec

TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.")
COMPUTE_DTYPES = ("bfloat16", "float16", "float32")


@profiling.phase("load")
def load(
    name: str | os.PathLike[str],
    *,
    mesh: sharding.MeshLike = None,
    lora: LoRAConfig | None = None,
    compute_dtype: Any = None,
    attention: Literal["fused", "plain"] = "fused",
) -> tuple[Decoder, files.Tokenizer]:
    """Returns the model and its tokenizer.

    Args:
        name: A hub id or a folder: a language model, a classifier with one label, or a PEFT adapter for either.
        mesh: A `Mesh`, or axis sizes such as `{"fsdp": 4, "tp": 2}`. The default is FSDP over all devices.
        lora: Adds adapters, and freezes everything else.
        compute_dtype: "bfloat16", "float16" or "float32". The default is bfloat16 on accelerators, float16 on a GPU
            without it, and float32 on a CPU.
        attention: "plain" uses the reference attention in place of the accelerator's own kernels.
    """
    require(
        attention in ("fused", "plain"), f"attention must be fused or plain, but is {attention!r}."
    )
    if not simulation.current():
        startup.prepare()
    # The small files come first, so that a model that we can't run is refused before its weights download.
    folder = files.locate(name, files.SMALL_FILES)
    adapter = _read_adapter(name, folder)
    if adapter:
        require(
            lora is None,
            f"{name} is an adapter already, and training goes on with it. Leave out `lora`.",
        )
        lora = adapter.lora
    base = adapter.base if adapter else name
    model = build(
        files.locate(base, files.SMALL_FILES) if adapter else folder,
        None if mesh is None else sharding.make_mesh(mesh),
        compute_dtype,
        base,
        attention,
    )
    tokenizer = files.load_tokenizer(folder, base=model.source.folder)
    pieces = [place / "tokenizer.model" for place in (folder, model.source.folder)]
    model.source = dataclasses.replace(
        model.source,
        tokenizer=tokenizer,
        token_count=len(tokenizer),
        sentence_pieces=next((path.read_bytes() for path in pieces if path.is_file()), None),
        processor_files={
            path.name: path.read_bytes()
            for path in model.source.folder.glob("*processor_config.json")
        },
    )
    require(
        not (lora and lora.base_bits and model.spec.expert_layers),
        "Experts can't be quantised. Leave out base_bits.",
    )
    _fill(
        model,
        _assumed_tensors(model) if simulation.current() else _stored_tensors(model, base),
        lora,
    )
    if adapter and adapter.has_score_head:
        score_head.attach(model, tokenizer.pad_token_id)
    if lora:
        adapters.attach(model, lora)
    if adapter:
        adapters.read_weights(model, folder, adapter.trained_tokens)
    return model, tokenizer


def _read_adapter(
    name: str | os.PathLike[str], folder: Path
) -> adapter_config.AdapterConfig | None:
    if not (folder / adapter_config.CONFIG).is_file():
        return None
    # transformers would put the adapter on the model beside it, and PEFT on the base that the adapter names.
    require(
        not (Path(name).expanduser().is_dir() and tensors.weight_files(folder)),
        f"{folder} holds both a model and an adapter. Move {adapter_config.CONFIG} and {adapter_config.WEIGHTS} to a "
        "folder of their own, and load the one that you mean.",
    )
    return adapter_config.read(files.locate(name, [adapter_config.WEIGHTS]))


def build(
    folder: Path,
    mesh: Mesh | None,
    compute_dtype: Any = None,
    name: str | os.PathLike[str] = "",
    attention: str = "plain",
) -> Decoder:
    """The model that a folder's config describes, with shapes in place of weights."""
    stored = files.read_json(folder / "config.json")
    config = files.complete_config(stored)
    generation_path = folder / "generation_config.json"
    generation = files.read_json(generation_path) if generation_path.is_file() else {}
    known_as = str(folder.resolve() if Path(name).expanduser().is_dir() else name)
    text = config.get("text_config") or config
    stops = files.stop_ids(stored, stored.get("text_config") or {}, generation)
    spec = registry.families[stored["model_type"]](
        text
        | {
            "tie_word_embeddings": config.get(
                "tie_word_embeddings", text.get("tie_word_embeddings")
            )
        }
    )
    mesh = mesh or _default_mesh(spec)
    for mlp in spec.expert_layers:
        require(
            mlp.experts % mesh.shape["expert"] == 0 and mlp.width % mesh.shape["tp"] == 0,
            f"Choose a mesh whose expert axis divides the {mlp.experts} experts, and whose tp divides {mlp.width}.",
        )
    dtype = _compute_dtype(compute_dtype, spec, mesh)
    spec, failed_kernels = (
        fused_kernels.choose(spec, mesh, dtype) if attention == "fused" else (spec, ())
    )
    source = Source(
        known_as, folder.absolute(), stored, generation, stops, {}, failed_kernels=failed_kernels
    )
    model = Decoder(spec, source, mesh, dtype)
    if score_head.is_classifier(stored):
        require(
            len(config["id2label"]) == 1,
            f"{folder} is a classifier with several labels. A reward model has one.",
        )
        score_head.attach(model, None)
    return model


def _default_mesh(spec: ModelSpec) -> Mesh:
    """FSDP over as many devices as divide the model's width. Over any others it would shard nothing."""
    count = len(sharding.all_devices())
    fsdp = math.gcd(count, spec.dim)
    return sharding.make_mesh({"data": count // fsdp, "fsdp": fsdp})


def _compute_dtype(given: Any, spec: ModelSpec, mesh: Mesh) -> np.dtype:
    if given is None:
        device = mesh.devices.flat[0]
        if 0 < chips.compute_capability(device) < 8:  # such as a T4, which has no bfloat16
            return jnp.dtype("float32" if spec.overflows_float16 else "float16")
        return jnp.dtype("float32" if device.platform == "cpu" else "bfloat16")
    require(
        any(given in (name, getattr(jnp, name)) for name in COMPUTE_DTYPES),
        f"compute_dtype must be float32, bfloat16 or float16, but is {given}.",
    )
    require(
        jnp.dtype(given) != jnp.float16 or not spec.overflows_float16,
        "This family's activations overflow float16. Use bfloat16 or float32 as the compute_dtype.",
    )
    return jnp.dtype(given)


def _stored_tensors(model: Decoder, name: str | os.PathLike[str]) -> tensors.StoredTensors:
    folder = files.locate(name, ["model*.safetensors"])
    paths = tensors.weight_files(folder)
    require(
        paths,
        f"{folder} has no {tensors.SINGLE} or {tensors.INDEX}. Only safetensors weights can be loaded.",
    )
    stored = tensors.StoredTensors(paths)
    _match_names(model, stored)
    return stored


def _assumed_tensors(model: Decoder) -> tensors.AssumedTensors:
    """A dry run opens no weights. It takes them to have the type that the config names."""
    config = model.source.config
    dtype = jnp.dtype(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    return tensors.AssumedTensors(dict.fromkeys(_wanted_names(model, model.source), dtype))


def _wanted_names(model: Decoder, source: Source) -> set[str]:
    shapes = {path: variable.get_value().shape for path, variable in variables(model).items()}
    return {name for path, shape in shapes.items() for name in source.stored_names(path, shape)}


def _fill(model: Decoder, stored: tensors.Tensors, lora: LoRAConfig | None) -> None:
    linears = adapters.linears(model)
    _check_room(model, stored, lora)
    for path, variable in variables(model).items():
        shape = variable.get_value().shape
        names = model.source.stored_names(path, shape)
        # Nothing that may be trained is rounded. A bfloat16 matrix stays small until a learner trains it.
        frozen = lora is not None and path != "ends.score.weight"
        small = len(shape) > 1 and (frozen or stored.dtypes[names[0]] == model.compute_dtype)
        placement = sharding.named(model.mesh, variable.axes, shape)
        variable.set_value(
            stored.read(names, shape, placement, model.compute_dtype if small else jnp.float32)
        )
        model.source.dtypes.update({name: stored.dtypes[name] for name in names})
        if lora and lora.base_bits and (linear := linears.get(path.removesuffix(".weight"))):
            _quantize(linear, lora.base_bits, model.mesh)


def _check_room(model: Decoder, stored: tensors.Tensors, lora: LoRAConfig | None) -> None:
    narrow = (
        model.compute_dtype.itemsize if lora or model.compute_dtype in stored.dtypes.values() else 4
    )
    needed = 0.0
    for path, variable in variables(model).items():
        shape = variable.get_value().shape
        size = (
            (lora.base_bits + 0.5) / 8
            if lora and lora.base_bits and path.startswith("layers.")
            else narrow
        )
        needed += size * np.prod(
            sharding.named(model.mesh, variable.axes, shape).shard_shape(shape)
        )
    memory.require_room(
        model.mesh,
        {"the weights": needed},
        "Use more devices, or LoRA on a quantised base (--lora.base_bits 4).",
    )


@program(static=("bits", "axes"), holds=arrays.WEIGHTS)
def _quantized(weight: jax.Array, bits: int, axes: sharding.Axes) -> list[jax.Array]:
    return [sharding.constrain(x, *axes) for x in quantize(weight, bits)]


def _quantize(linear: Linear, bits: int, mesh: Mesh) -> None:
    axes = linear.weight.axes
    with sharding.using(mesh):
        codes, scales = _quantized(linear.weight.get_value(), bits, axes)
    linear.weight.set_value(codes)
    linear.scales = nnx.data(nnx.Param(scales, axes=axes))


def _match_names(model: Decoder, stored: tensors.StoredTensors) -> None:
    """Finds the text model in the checkpoint, and sets aside what else belongs there, such as a vision tower."""
    prefix = next(
        (one for one in TEXT_PREFIXES if f"{one}embed_tokens.weight" in stored.dtypes), "model."
    )
    source = dataclasses.replace(model.source, prefix=prefix)
    wanted = _wanted_names(model, source)
    missing, head = sorted(wanted - set(stored.dtypes)), source.stored_name("ends.lm_head.weight")
    require(
        not missing,
        f"{source.folder} lacks {len(missing)} weights that its config needs, such as {missing[:1]}.",
    )
    extra = {
        name
        for name in stored.dtypes
        if name not in wanted and not name.endswith("rotary_emb.inv_freq")
    }
    require(
        head not in extra
        or np.array_equal(stored.host(head), stored.host(f"{prefix}embed_tokens.weight")),
        f"{source.folder} holds an lm_head of its own, but config.json ties it. Set tie_word_embeddings to false.",
    )
    extra, unused = extra - {head}, model.spec.unused_weights
    others = {
        name
        for name in extra
        if ("text_config" in source.config and not name.startswith(prefix))
        or (unused and re.search(unused, name))
    }
    odd = sorted(extra - others)
    require(
        not odd,
        f"{source.folder} has {len(odd)} weights that its config has no place for, such as {odd[:1]}.",
    )
    model.source = dataclasses.replace(
        source, untouched={name: functools.partial(stored.host, name) for name in sorted(others)}
    )
