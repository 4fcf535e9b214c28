"""Reads PEFT's adapter_config.json, and refuses whatever PEFT would compute differently from us."""

import re
from dataclasses import dataclass
from pathlib import Path

from tunix_like.config.lora import LoRAConfig
from tunix_like.errors import UserError, require
from tunix_like.models.families.common import Config, only
from tunix_like.models.hf import tensors
from tunix_like.models.hf.folder import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MODULE_PREFIX = "base_model.model."

# A setting that is in neither of these sets must be off, so that a variant of LoRA that a later
# PEFT adds is refused too.
HANDLED_SETTINGS = {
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
IGNORED_SETTINGS = {
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "lora_dropout",  # it applies in training only
    "fan_in_fan_out",  # PEFT turns it off for linear layers
    "layers_pattern",
    # Saved modules and tied copies are in the weights' file, whose names are checked.
    "modules_to_save",
    "ensure_weight_tying",
    # These belong to settings that must be off, or to a way to initialize an adapter.
    "megatron_core",
    "qalora_group_size",
    "eva_config",
}


@dataclass(frozen=True)
class AdapterConfig:
    """The settings of a saved LoRA adapter.

    Attributes:
        base: The hub id or the folder of the model that it adapts.
        lora: Its rank and scale, and the modules that it has weights for.
        has_score_head: Whether it belongs to a reward model.
        trained_tokens: The ids whose embeddings it holds, by table: "embed_tokens" or "lm_head".
    """

    base: str
    lora: LoRAConfig
    has_score_head: bool
    trained_tokens: dict[str, list[int]]


def read(folder: Path) -> AdapterConfig:
    """Returns the settings of the adapter in `folder`."""
    peft = read_json(folder / CONFIG)
    _require_supported(peft)
    require(peft.get("base_model_name_or_path"), f"{folder / CONFIG} does not name its base model.")

    stored = tensors.StoredTensors([folder / WEIGHTS])
    modules = _adapted_modules(stored)
    for module in modules:
        require(
            _is_targeted(peft, module),
            f"{folder / WEIGHTS} has an adapter for {module}, which PEFT would leave out. "
            f"Correct target_modules, exclude_modules or layers_to_transform in {CONFIG}.",
        )
    base_bits = int(stored.metadata.get("base_bits") or 0)
    lora = LoRAConfig(
        rank=peft.get("r", 8),
        alpha=peft.get("lora_alpha", 8),
        rank_stabilized=peft.get("use_rslora", False),
        targets=[_without_model_prefix(module) for module in modules],
        base_bits=base_bits or None,
    )
    return AdapterConfig(
        base=peft["base_model_name_or_path"],
        lora=lora,
        has_score_head=peft.get("task_type") == "SEQ_CLS",
        trained_tokens=_trained_tokens(peft),
    )


def _require_supported(peft: Config) -> None:
    only(peft, "peft_type", "LORA", file=CONFIG)
    only(peft, "task_type", None, "CAUSAL_LM", "SEQ_CLS", file=CONFIG)
    only(peft, "bias", "none", file=CONFIG)
    only(peft, "revision", None, "main", file=CONFIG)
    # The other ways to initialize an adapter also change the base weights.
    only(peft, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal", file=CONFIG)
    for key, value in peft.items():
        is_known = key in HANDLED_SETTINGS or key in IGNORED_SETTINGS
        require(is_known or not value, f"{key} in {CONFIG} is not supported.")


def _adapted_modules(stored: tensors.StoredTensors) -> list[str]:
    """Returns the modules that have LoRA weights, such as "model.layers.0.mlp.up_proj"."""
    modules = []
    for name in stored.dtypes:
        module, is_lora_a, _ = name.partition(".lora_A.")
        if is_lora_a:
            modules.append(module.removeprefix(MODULE_PREFIX))
    return modules


def _without_model_prefix(module: str) -> str:
    """Turns "model.layers.0.mlp.up_proj" into "layers.0.mlp.up_proj", whatever the prefix is."""
    if "layers." not in module:
        return module
    return module[module.index("layers.") :]


def _is_targeted(peft: Config, module: str) -> bool:
    """Returns whether PEFT, given these settings, would put an adapter on the module."""
    if _matches(peft.get("exclude_modules") or [], module):
        return False
    targets = peft.get("target_modules") or ["q_proj", "v_proj"]
    if targets != "all-linear" and not _matches(targets, module):
        return False
    layers = peft.get("layers_to_transform")
    is_named_in_full = module in targets
    if layers in (None, []) or is_named_in_full:
        return True
    layer_indices = layers if isinstance(layers, list) else [layers]
    return any(f".{index}." in module for index in layer_indices)


def _matches(pattern: str | list[str], module: str) -> bool:
    """Matches as PEFT does: a string is a regular expression, and a list holds names' endings."""
    if not isinstance(pattern, str):
        return any(f".{module}".endswith(f".{ending}") for ending in pattern)
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise UserError(f"{pattern!r} in {CONFIG} is not a regular expression: {error}") from error


def _trained_tokens(peft: Config) -> dict[str, list[int]]:
    """Reads `trainable_token_indices`, which gives ids by module, or a list for the embedding."""
    indices = peft.get("trainable_token_indices") or {}
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
    return {module.rpartition(".")[2]: ids for module, ids in by_module.items()}
