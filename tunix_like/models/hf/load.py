"""Loads a Hugging Face model straight onto a mesh."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tunix_like import registry
from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import chips, sharding, simulation, startup
from tunix_like.errors import UserError, require
from tunix_like.models import fused_kernels, history, score_head
from tunix_like.models import lora as adapters
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import base_checksums
from tunix_like.models.hf import adapter_config, load_weights, peft, template_choice, tensors
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.new_tokens import NewTokens
from tunix_like.models.history import History
from tunix_like.models.source import Source
from tunix_like.models.spec import ModelSpec

COMPUTE_DTYPES = ("bfloat16", "float16", "float32")

ModelName = str | os.PathLike[str]


class _Located(NamedTuple):
    """Where a model's files are. One that is no adapter is its own base."""

    folder: Path
    adapter: adapter_config.AdapterConfig | None
    base_name: ModelName
    base_folder: Path


def load_pretrained(
    name: ModelName,
    *,
    mesh: sharding.MeshLike = None,
    lora: LoRAConfig | None = None,
    base_model: ModelName | None = None,
    chat_template: template_choice.TemplateName | None = None,
    added_tokens: Sequence[str] = (),
    compute_dtype: DTypeLike | None = None,
    attention: Literal["fused", "plain"] = "fused",
) -> tuple[Decoder, files.Tokenizer]:
    """Loads a Hugging Face model or a PEFT adapter. `tunix_like.load` describes the arguments."""
    require(
        attention in ("fused", "plain"), f"attention must be fused or plain, but is {attention!r}."
    )
    if not simulation.current():
        startup.prepare()

    # The small files come first, so that a model we can't run is refused before its weights come.
    folder, adapter, base_name, base_folder = _locate(name, base_model)
    if adapter:
        require(
            lora is None,
            f"{name} is an adapter already, and training goes on with it. Leave out `lora`.",
        )
        lora = adapter.lora
    given_mesh = None if mesh is None else sharding.make_mesh(mesh)
    model = build(base_folder, given_mesh, compute_dtype, base_name, attention)
    tokenizer = files.load_tokenizer(folder, base=model.source.folder)
    model.source = _with_tokenizer(model.source, tokenizer, folder)
    model.source = _with_origin(model.source, name, folder)
    new_tokens = NewTokens(tokenizer, chat_template, added_tokens)

    load_weights.fill(model, base_name, lora)
    if adapter:
        peft.attach(model, adapter, folder)
        if base_model is None:
            peft.require_same_base(model, folder)
    elif lora:
        adapters.attach(model, lora)
    if lora and not simulation.current():
        model.source = dataclasses.replace(model.source, base_checksums=base_checksums(model))
    new_tokens.embed(model, is_tuned=adapter is not None)
    return model, tokenizer


def build_pretrained(
    name: ModelName, base_model: ModelName | None
) -> tuple[Decoder, files.Tokenizer]:
    """Returns the model, or an adapter's base, with shapes in place of weights."""
    folder, _, _, base_folder = _locate(name, base_model)
    model = build(base_folder, sharding.make_mesh())
    return model, files.load_tokenizer(folder, base=model.source.folder)


def is_adapter(name: ModelName) -> bool:
    return (files.locate(name, files.SMALL_FILES) / adapter_config.CONFIG).is_file()


def build(
    folder: Path,
    mesh: Mesh | None,
    compute_dtype: DTypeLike | None = None,
    name: ModelName = "",
    attention: str = "plain",
) -> Decoder:
    """Returns the model that a folder's config describes, with shapes in place of weights."""
    stored_config = files.read_json(folder / "config.json")
    config = files.complete_config(stored_config)
    text_config = config.get("text_config") or config
    is_tied = config.get("tie_word_embeddings", text_config.get("tie_word_embeddings"))
    family = registry.families[stored_config["model_type"]]
    spec = family(text_config | {"tie_word_embeddings": is_tied})

    mesh = mesh or _default_mesh(spec)
    for mlp in spec.expert_layers:
        require(
            mlp.experts % mesh.shape["expert"] == 0 and mlp.width % mesh.shape["tp"] == 0,
            f"Choose a mesh whose expert axis divides the {mlp.experts} experts, "
            f"and whose tp divides {mlp.width}.",
        )
    dtype = _compute_dtype(compute_dtype, spec, mesh)
    failed_kernels: tuple[str, ...] = ()
    if attention == "fused":
        spec, failed_kernels = fused_kernels.choose(spec, mesh, dtype)

    generation_file = folder / "generation_config.json"
    generation = files.read_json(generation_file) if generation_file.is_file() else {}
    source = Source(
        name=_full_name(name) if name else str(folder.resolve()),
        folder=folder.absolute(),
        config=stored_config,
        generation_config=generation,
        stop_ids=files.stop_ids(stored_config, stored_config.get("text_config") or {}, generation),
        failed_kernels=failed_kernels,
    )
    model = Decoder(spec, source, mesh, dtype)
    if score_head.is_classifier(stored_config):
        require(
            len(config["id2label"]) == 1,
            f"{folder} is a classifier with several labels. A reward model has one.",
        )
        score_head.attach(model, None)
    return model


def _locate(name: ModelName, base_model: ModelName | None) -> _Located:
    folder = files.locate(name, files.SMALL_FILES)
    if adapter := _read_adapter(name, folder):
        return _Located(folder, adapter, *_locate_base(name, base_model, adapter.base))
    require(base_model is None, f"base_model would have no effect: {name} is no adapter.")
    return _Located(folder, None, name, folder)


def _read_adapter(name: ModelName, folder: Path) -> adapter_config.AdapterConfig | None:
    if not (folder / adapter_config.CONFIG).is_file():
        return None
    # transformers would put the adapter on the model beside it, and PEFT on the base that it names.
    require(
        not (Path(name).expanduser().is_dir() and tensors.weight_files(folder)),
        f"{folder} holds both a model and an adapter. Move {adapter_config.CONFIG} and "
        f"{adapter_config.WEIGHTS} to a folder of their own, and load the one that you mean.",
    )
    return adapter_config.read(files.locate(name, [adapter_config.WEIGHTS]))


def _locate_base(
    adapter: ModelName, given: ModelName | None, named: str | None
) -> tuple[ModelName, Path]:
    """Returns the name and the folder of an adapter's base: the given one, or else its own."""
    remedy = "Name the base with --base_model (base_model=)."
    name = given or named
    if not name:
        raise UserError(f"The adapter {adapter} does not name its base model. {remedy}")
    try:
        folder = files.locate(name, files.SMALL_FILES)
        config = files.read_json(folder / "config.json")
    except UserError as error:
        message = f"The base of the adapter {adapter} can't be loaded. {error}"
        raise UserError(message if given else f"{message} {remedy}") from error
    require(
        not config.get("quantization_config"),
        f"The base of the adapter {adapter} is {name}, whose weights are quantised. "
        "Name the model that it was made from with --base_model (base_model=).",
    )
    return name, folder


def _with_tokenizer(source: Source, tokenizer: files.Tokenizer, folder: Path) -> Source:
    """Adds the tokenizer, and the files that an export passes on."""
    piece_files = [folder / "tokenizer.model", source.folder / "tokenizer.model"]
    processor_files = source.folder.glob("*processor_config.json")
    return dataclasses.replace(
        source,
        tokenizer=tokenizer,
        token_count=len(tokenizer),
        sentence_pieces=next((file.read_bytes() for file in piece_files if file.is_file()), None),
        processor_files={file.name: file.read_bytes() for file in processor_files},
    )


def _with_origin(source: Source, name: ModelName, folder: Path) -> Source:
    """Adds the name that was loaded, and the history that an export's card goes on from."""
    record = History(base_model=source.name if files.is_hub_id(source.name) else None)
    is_adapter = folder.absolute() != source.folder
    if is_adapter or not record.base_model:  # A model on the hub has a card of its own.
        stored = [path / history.FILE for path in (folder, source.folder)]
        if file := next((file for file in stored if file.is_file()), None):
            record = History.from_json(files.read_json(file))
    return dataclasses.replace(source, origin=_full_name(name), history=record)


def _full_name(name: ModelName) -> str:
    """Returns a local folder's absolute path, and any other name as it is."""
    path = Path(name).expanduser()
    return str(path.resolve() if path.is_dir() else name)


def _default_mesh(spec: ModelSpec) -> Mesh:
    """Uses FSDP over as many devices as divide the model's width, since only those shard it."""
    device_count = len(sharding.all_devices())
    fsdp = math.gcd(device_count, spec.dim)
    return sharding.make_mesh({"data": device_count // fsdp, "fsdp": fsdp})


def _compute_dtype(given: DTypeLike | None, spec: ModelSpec, mesh: Mesh) -> np.dtype:
    if given is None:
        device = mesh.devices.flat[0]
        if 0 < chips.compute_capability(device) < 8:  # A T4, for one, has no bfloat16.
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
