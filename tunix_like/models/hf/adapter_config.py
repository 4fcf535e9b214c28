"""Reads PEFT's adapter_config.json, and refuses whatever PEFT would compute differently from us."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunix_like.config.lora import LoRAConfig
from tunix_like.errors import UserError, require
from tunix_like.models.families.common import only
from tunix_like.models.hf import tensors
from tunix_like.models.hf.folder import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MODULE_PREFIX = "base_model.model."

# Any other setting must be off, so that a variant of LoRA that a later PEFT adds is refused too.
READ = {
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "use_rslora",
    "bias",
    "init_lora_weights",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "trainable_token_indices",
}
WITHOUT_EFFECT = {
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "lora_dropout",  # in training only
    "fan_in_fan_out",  # PEFT turns it off for linear layers
    "layers_pattern",
    "modules_to_save",  # these and tied copies are in the weights' file, whose names are checked
    "ensure_weight_tying",
    "megatron_core",  # the rest belong to settings that must be off, or to a way to start an adapter
    "qalora_group_size",
    "eva_config",
}


@dataclass(frozen=True)
class AdapterConfig:
    base: str
    lora: LoRAConfig
    has_score_head: bool
    trained_tokens: dict[str, list[int]]  # by table: "embed_tokens" or "lm_head"


def read(folder: Path) -> AdapterConfig:
    """The settings of the adapter in `folder`."""
    peft = read_json(folder / CONFIG)
    only(peft, "peft_type", "LORA", file=CONFIG)
    only(peft, "task_type", None, "CAUSAL_LM", "SEQ_CLS", file=CONFIG)
    only(peft, "bias", "none", file=CONFIG)
    only(peft, "revision", None, "main", file=CONFIG)
    # The other ways to start an adapter also change the base weights.
    only(peft, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal", file=CONFIG)
    for key, value in peft.items():
        require(
            key in READ or key in WITHOUT_EFFECT or not value,
            f"{key} in {CONFIG} is not supported.",
        )
    require(peft.get("base_model_name_or_path"), f"{folder / CONFIG} does not name its base model.")

    stored = tensors.StoredTensors([folder / WEIGHTS])
    modules = [
        name.partition(".lora_A.")[0].removeprefix(MODULE_PREFIX)
        for name in stored.dtypes
        if ".lora_A." in name
    ]
    for module in modules:
        require(
            _is_targeted(peft, module),
            f"{folder / WEIGHTS} has an adapter for {module}, which PEFT would leave out. "
            f"Correct target_modules, exclude_modules or layers_to_transform in {CONFIG}.",
        )
    lora = LoRAConfig(
        rank=peft.get("r", 8),
        alpha=peft.get("lora_alpha", 8),
        rank_stabilized=peft.get("use_rslora", False),
        targets=[module[max(module.find("layers."), 0) :] for module in modules],
        base_bits=int(stored.metadata.get("base_bits") or 0) or None,
    )
    has_score_head = peft.get("task_type") == "SEQ_CLS"
    return AdapterConfig(
        peft["base_model_name_or_path"], lora, has_score_head, _trained_tokens(peft)
    )


def _is_targeted(peft: dict[str, Any], module: str) -> bool:
    if _matches(peft.get("exclude_modules") or [], module):
        return False
    targets = peft.get("target_modules") or ["q_proj", "v_proj"]
    if targets != "all-linear" and not _matches(targets, module):
        return False
    layers = peft.get("layers_to_transform")
    if layers in (None, []) or module in targets:
        return True
    return any(
        f".{index}." in module for index in (layers if isinstance(layers, list) else [layers])
    )


def _matches(names: str | list[str], module: str) -> bool:
    """To PEFT, a string is a regular expression and a list holds the endings of names."""
    if not isinstance(names, str):
        return any(f".{module}".endswith(f".{name}") for name in names)
    try:
        return bool(re.fullmatch(names, module))
    except re.error as error:
        raise UserError(f"{names!r} in {CONFIG} is not a regular expression: {error}") from error


def _trained_tokens(peft: dict[str, Any]) -> dict[str, list[int]]:
    indices = peft.get("trainable_token_indices") or {}
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
    return {module.rpartition(".")[2]: ids for module, ids in by_module.items()}
