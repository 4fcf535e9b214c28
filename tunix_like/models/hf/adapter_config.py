"""Reads PEFT's adapter_config.json, and refuses whatever PEFT would compute differently from us."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunix_like.config.lora import LoRAConfig, first_match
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
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "ensure_weight_tying",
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
    "fan_in_fan_out",  # PEFT turns it off for linear layers
    "layers_pattern",
    # These belong to settings that must be off, or to a way to initialize an adapter.
    "megatron_core",
    "qalora_group_size",
    "eva_config",
}


@dataclass(frozen=True)
class AdapterConfig:
    """The settings of a saved LoRA adapter.

    Attributes:
        base: The hub id or the folder of the model that it adapts, if it names one.
        lora: Its rank and scale, and the modules that it has weights for.
        has_score_head: Whether it belongs to a reward model.
        trained_tokens: The ids whose embeddings it holds, by table: "embed_tokens" or "lm_head".
    """

    base: str | None
    lora: LoRAConfig
    has_score_head: bool
    trained_tokens: dict[str, list[int]]


def read(folder: Path) -> AdapterConfig:
    """Returns the settings of the adapter in `folder`."""
    peft = read_json(folder / CONFIG)
    _require_supported(peft)

    stored = tensors.StoredTensors([folder / WEIGHTS])
    modules = _adapted_modules(stored)
    for module in modules:
        require(
            _is_targeted(peft, module),
            f"{folder / WEIGHTS} has an adapter for {module}, which PEFT would leave out. "
            f"Correct target_modules, exclude_modules or layers_to_transform in {CONFIG}.",
        )
    require(modules, f"{folder / WEIGHTS} holds no LoRA weights.")
    is_tied = _is_tied(peft, stored, modules)
    base_bits = int(stored.metadata.get("base_bits") or 0)
    lora = LoRAConfig(
        rank=peft.get("r", 8),
        alpha=peft.get("lora_alpha", 8),
        rank_stabilized=peft.get("use_rslora", False),
        targets=[_without_model_prefix(module) for module in modules],
        dropout=peft.get("lora_dropout") or 0.0,
        use_dora=bool(peft.get("use_dora")),
        rank_pattern=_used_patterns(peft, "rank_pattern", modules),
        alpha_pattern=_used_patterns(peft, "alpha_pattern", modules),
        modules_to_save=_saved_modules(peft, stored),
        ensure_weight_tying=is_tied,
        base_bits=base_bits or None,
    )
    return AdapterConfig(
        base=peft.get("base_model_name_or_path"),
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
        for ending in (".lora_A.weight", ".lora_embedding_A"):
            if name.endswith(ending):
                modules.append(name.removesuffix(ending).removeprefix(MODULE_PREFIX))
    return modules


def _saved_modules(peft: Config, stored: tensors.StoredTensors) -> list[str]:
    """Returns those of `modules_to_save` that the base has, but for the scalar head."""
    endings = [name.replace(tensors.COMPILED, "") for name in peft.get("modules_to_save") or []]
    return [
        ending
        for ending in dict.fromkeys(endings)
        if ending != "score" and any(f".{ending}." in name for name in stored.dtypes)
    ]


def _used_patterns(peft: Config, key: str, modules: list[str]) -> dict[str, Any]:
    """Returns `rank_pattern` or `alpha_pattern`, without the entries that decide for no module."""
    patterns = peft.get(key) or {}
    require(isinstance(patterns, dict), f"{key} in {CONFIG} must map patterns to numbers.")
    patterns = {pattern.replace(tensors.COMPILED, ""): value for pattern, value in patterns.items()}
    used = {first_match(patterns, module) for module in modules}
    return {pattern: value for pattern, value in patterns.items() if pattern in used}


def _is_tied(peft: Config, stored: tensors.StoredTensors, modules: list[str]) -> bool:
    """Returns whether `ensure_weight_tying` has left the head with the embedding's update.

    PEFT stores the head's factors too. They can differ, as can the two layers' scales and gains.
    """
    if not peft.get("ensure_weight_tying"):
        return False
    embedding = next((module for module in modules if module.endswith("embed_tokens")), None)
    if embedding is None or "lm_head" not in modules:
        changed = [*modules, *_saved_modules(peft, stored)]
        return any(module.endswith(("embed_tokens", "lm_head")) for module in changed)
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = _used_patterns(peft, key, modules)
        if first_match(patterns, embedding) != first_match(patterns, "lm_head"):
            return False
    pairs = {
        f"{MODULE_PREFIX}{embedding}.lora_embedding_A": f"{MODULE_PREFIX}lm_head.lora_B.weight",
        f"{MODULE_PREFIX}{embedding}.lora_embedding_B": f"{MODULE_PREFIX}lm_head.lora_A.weight",
    }
    return not peft.get("use_dora") and all(
        {own, head} <= stored.dtypes.keys()
        and np.array_equal(stored.host(own).T, stored.host(head))
        for own, head in pairs.items()
    )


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
    if module == "lm_head" and peft.get("ensure_weight_tying"):  # It follows the embedding.
        return True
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
        return any(
            f".{module}".endswith(f".{ending.replace(tensors.COMPILED, '')}") for ending in pattern
        )
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise UserError(f"{pattern!r} in {CONFIG} is not a regular expression: {error}") from error


def _trained_tokens(peft: Config) -> dict[str, list[int]]:
    """Reads `trainable_token_indices`, which gives ids by module, or a list for the embedding."""
    indices = peft.get("trainable_token_indices") or {}
    by_module = indices if isinstance(indices, dict) else {"embed_tokens": indices}
    return {module.rpartition(".")[2]: ids for module, ids in by_module.items()}
