"""Reads and writes a model's LoRA adapters in PEFT's format."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays, simulation
from tunix_like.errors import require
from tunix_like.models import lora, score_head
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import frozen_checksum
from tunix_like.models.hf import peft_tables, tensors
from tunix_like.models.hf.adapter_config import CONFIG, MODULE_PREFIX, WEIGHTS, AdapterConfig
from tunix_like.models.lora import EMBEDDING, HEAD

BASE_CHECKSUM = "base_checksum"  # It is kept in the metadata of the weights' file.
LINEAR_NAMES = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "lora_magnitude": "lora_magnitude_vector",
}
# PEFT takes an embedding for a layer from one-hot tokens to features, so its A is our B transposed.
EMBEDDING_NAMES = {"lora_A": "lora_embedding_B", "lora_B": "lora_embedding_A"}


class _Stored(NamedTuple):
    variable: nnx.Variable
    is_transposed: bool


def write(model: Decoder, config: LoRAConfig, folder: Path) -> None:
    """Writes adapter_config.json and the adapter's weights."""
    weights = {}
    for name, (variable, is_transposed) in _stored_variables(model).items():
        value = arrays.fetch_weight(variable.get_value()).astype(np.float32, copy=False)
        weights[name] = value.T if is_transposed else value
    tables = peft_tables.to_store(model)

    targets = list(lora.adapters(model))
    saved = _saved_modules(model) + tables.modules_to_save
    is_shared = _head_shares_adapter(model)
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.has_scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": model.source.name,
        "r": config.rank,
        "lora_alpha": config.effective_alpha,
        "lora_dropout": config.dropout,
        "use_rslora": config.rank_stabilized,
        "use_dora": config.use_dora,
        "rank_pattern": config.rank_pattern,
        "alpha_pattern": config.alpha_pattern,
        "target_modules": [model.source.module_name(path) for path in targets],
        "modules_to_save": [model.source.module_name(path) for path in saved] or None,
    }
    # Older releases of PEFT don't know these two, so they are written only where they matter.
    if is_shared:
        settings["ensure_weight_tying"] = True
    if tables.token_indices:
        settings["trainable_token_indices"] = tables.token_indices
    (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    # PEFT's config has no place for how the base was quantised.
    base_bits = str(config.base_bits or "")
    metadata = {"base_bits": base_bits, BASE_CHECKSUM: _base_checksum(model)}
    tensors.write_file(folder / WEIGHTS, weights | tables.weights, **metadata)


def require_same_base(model: Decoder, folder: Path) -> None:
    """Refuses an adapter of ours whose base has since been replaced, as by a longer run."""
    recorded = tensors.StoredTensors([folder / WEIGHTS]).metadata.get(BASE_CHECKSUM)
    if recorded and (actual := _base_checksum(model)):
        require(
            recorded == actual,
            f"{model.source.name} has changed since the adapter {folder} was trained on it. Load "
            "the merged export, or name a base, even this one, with --base_model (base_model=).",
        )


def _base_checksum(model: Decoder) -> str:
    """It covers the blocks, since an adapter may bring its own tables. float16 rounds otherwise."""
    if simulation.current() or model.compute_dtype == np.float16:
        return ""
    others = [name for name in model.variables() if not name.startswith("layers.")]
    return str(frozen_checksum(model, others))


def attach(model: Decoder, adapter: AdapterConfig, folder: Path) -> None:
    """Puts the adapter in `folder` on its base model."""
    stored = tensors.StoredTensors([folder / WEIGHTS])
    if adapter.has_score_head:
        score_head.attach(model, model.source.tokenizer.pad_token_id)
    peft_tables.resize(model, stored, adapter.trained_tokens)
    lora.attach(model, adapter.lora, is_stored=True)
    table_names = peft_tables.read(model, stored, adapter.trained_tokens)

    variables = _stored_variables(model)
    missing = sorted(variables.keys() - stored.dtypes.keys())
    require(not missing, f"{folder / WEIGHTS} lacks {missing[:1]}, which {CONFIG} calls for.")
    unknown = sorted(stored.dtypes.keys() - variables.keys() - table_names)
    require(
        not unknown, f"{folder / WEIGHTS} holds {unknown[:1]}, for which {CONFIG} has no place."
    )

    for name, (variable, is_transposed) in variables.items():
        initial = variable.get_value()
        if is_transposed:
            value = stored.read_transposed(name, initial.shape, initial.sharding, np.float32)
        else:
            value = stored.read([name], initial.shape, initial.sharding, np.float32)
        variable.set_value(value)


def _stored_variables(model: Decoder) -> dict[str, _Stored]:
    """Returns the adapters and the modules that are trained whole, by PEFT's names for them."""
    is_shared = _head_shares_adapter(model)
    variables = {}
    for path, variable in model.variables().items():
        if not isinstance(variable, nnx.LoRAParam) or path.endswith("_rows.update"):
            continue
        module, _, attribute = path.replace("tied_head", HEAD).rpartition(".")
        is_transposed = module == EMBEDDING and attribute in EMBEDDING_NAMES
        linear_name = LINEAR_NAMES.get(attribute, attribute)
        name = EMBEDDING_NAMES[attribute] if is_transposed else linear_name
        prefix = MODULE_PREFIX + model.source.module_name(module)
        variables[f"{prefix}.{name}"] = _Stored(variable, is_transposed)
        if module == EMBEDDING and is_shared:  # PEFT stores it again for the head.
            variables[f"{MODULE_PREFIX}{HEAD}.{linear_name}"] = _Stored(variable, False)
    return variables


def _head_shares_adapter(model: Decoder) -> bool:
    """Returns whether a tied head follows the embedding's adapter, or its trained weight."""
    is_trained = model.embed_tokens.is_adapted or isinstance(
        model.embed_tokens.weight, nnx.LoRAParam
    )
    return is_trained and model.head.adapter is model.embed_tokens


def _saved_modules(model: Decoder) -> list[str]:
    """Returns the outermost modules that are trained whole. PEFT can't save one within another."""
    owners = {
        path.rpartition(".")[0]
        for path, variable in model.variables().items()
        if isinstance(variable, nnx.LoRAParam)
        and not path.endswith(("_rows.update", *LINEAR_NAMES))
    }
    return sorted(path for path in owners if not lora.is_within(path, owners - {path}))
