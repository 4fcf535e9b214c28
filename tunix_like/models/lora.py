"""Adds low-rank adapters to a model, and reads and writes them in PEFT's format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays
from tunix_like.errors import require
from tunix_like.models import tensors
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.families.common import only
from tunix_like.models.folder import read_json
from tunix_like.models.modules import Adapter, Linear

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def linears(model: Decoder) -> dict[str, Linear]:
    """The linear layers between the embedding and the head, by path."""
    nodes = nnx.iter_graph(model.layers)
    return {".".join(map(str, ("layers", *path))): node for path, node in nodes if isinstance(node, Linear)}


def attach(model: Decoder, config: LoRAConfig) -> None:
    """Freezes the model but for new adapters, which start as no change."""
    found, rng = linears(model), np.random.default_rng(config.seed)
    matches = {target: [path for path in found if f".{path}".endswith(f".{target}")] for target in config.targets}
    for target, paths in matches.items():
        names = sorted({path.rpartition(".")[2] for path in found})
        require(paths, f"The LoRA target {target!r} names no layer. There are: {', '.join(names)}.")
    for path, linear in found.items():
        if not matches or any(path in paths for paths in matches.values()):
            (outputs, inputs), (out_axis, in_axis) = linear.shape, linear.weight.axes
            start = rng.uniform(-1, 1, (config.rank, inputs)) / np.sqrt(inputs)  # as torch starts a linear layer
            linear.lora_A = _adapter(start, model, None, in_axis)
            linear.lora_B = _adapter(np.zeros((outputs, config.rank)), model, out_axis, None)
            linear.lora_scale = config.scale
    model.source = dataclasses.replace(model.source, lora=config)


def _adapter(value: np.ndarray, model: Decoder, *axes: str | None) -> Any:
    return nnx.data(Adapter(arrays.put(value.astype(np.float32), model.mesh, *axes, holds=arrays.WEIGHTS), axes=axes))


def _module_name(model: Decoder, path: str) -> str:
    """transformers renames Gemma 3's stored tensors as it loads them, and PEFT goes by the new names."""
    return model.source.stored_name(path).replace("language_model.model.", "model.language_model.")


def peft_variables(model: Decoder) -> dict[str, nnx.Variable]:
    """What a LoRA run trains, by the names that PEFT stores it under."""
    return {
        f"base_model.model.{_module_name(model, path)}{'.weight' if 'lora_' in path else ''}": variable
        for path, variable in variables(model).items()
        if isinstance(variable, Adapter)
    }


def write(model: Decoder, config: LoRAConfig, folder: Path) -> None:
    scoring = model.ends.score is not None
    adapted = [_module_name(model, path) for path, linear in linears(model).items() if linear.lora_A is not None]
    peft = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if scoring else "CAUSAL_LM",
        "base_model_name_or_path": model.source.name,
        "r": config.rank,
        "lora_alpha": config.effective_alpha,
        "use_rslora": config.rank_stabilized,
        "target_modules": adapted,
        "modules_to_save": ["score"] if scoring else None,
    }
    weights = {
        name: np.array(arrays.fetch_weight(v.get_value()), order="C") for name, v in peft_variables(model).items()
    }
    (folder / CONFIG).write_text(json.dumps(peft, indent=2))
    # PEFT's config has no place for how the base was quantised.
    safetensors.numpy.save_file(weights, folder / WEIGHTS, {"format": "pt", "base_bits": str(config.base_bits or "")})


def read_config(folder: Path) -> tuple[str, LoRAConfig, bool]:
    """The base model's name, the adapter's settings, and whether it has a scalar head."""
    peft = read_json(folder / CONFIG)
    only(peft, "peft_type", "LORA", file=CONFIG)
    only(peft, "bias", "none", file=CONFIG)
    for key in (
        "use_dora",
        "lora_bias",
        "rank_pattern",
        "alpha_pattern",
        "alora_invocation_tokens",
        "layer_replication",
    ):
        require(not peft.get(key), f"{key} in {CONFIG} is not supported.")
    # The other ways to start an adapter also change the base weights.
    only(peft, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal", file=CONFIG)
    require(peft.get("base_model_name_or_path"), f"{folder / CONFIG} does not name its base model.")
    stored = tensors.StoredTensors([folder / WEIGHTS])
    paths = [name.partition(".lora_A.")[0] for name in stored.dtypes if ".lora_A." in name]
    config = LoRAConfig(
        rank=peft["r"],
        alpha=peft["lora_alpha"],
        rank_stabilized=peft.get("use_rslora", False),
        targets=[path[max(path.find("layers."), 0) :] for path in paths],
        base_bits=int(stored.metadata.get("base_bits") or 0) or None,
    )
    return peft["base_model_name_or_path"], config, peft.get("task_type") == "SEQ_CLS"


def read_weights(model: Decoder, folder: Path) -> None:
    stored, wanted = tensors.StoredTensors([folder / WEIGHTS]), peft_variables(model)
    odd = sorted(stored.dtypes.keys() ^ wanted.keys())
    require(not odd, f"{folder / WEIGHTS} must hold just the adapters of linear layers, but differs in {odd[:1]}.")
    for name, variable in wanted.items():
        old = variable.get_value()
        variable.set_value(stored.read([name], old.shape, old.sharding, np.float32))
