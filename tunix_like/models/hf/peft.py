"""Reads and writes a model's LoRA adapters in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from flax import nnx

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays
from tunix_like.errors import require
from tunix_like.models import lora, token_rows, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import tensors
from tunix_like.models.hf.adapter_config import CONFIG, MODULE_PREFIX, WEIGHTS


def stored_variables(model: Decoder) -> dict[str, nnx.Variable]:
    """Returns the adapters and the scalar head, by the names that PEFT stores them under."""
    variables: dict[str, nnx.Variable] = {}
    for path, variable in model.variables().items():
        if isinstance(variable, nnx.LoRAParam) and not path.endswith("_rows.update"):
            suffix = ".weight" if "lora_" in path else ""
            variables[MODULE_PREFIX + _module_name(model, path) + suffix] = variable
    return variables


def write(model: Decoder, config: LoRAConfig, folder: Path) -> None:
    """Writes adapter_config.json and the adapter's weights."""
    adapted = [path for path, linear in lora.linears(model).items() if linear.lora_A is not None]
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.has_scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": model.source.name,
        "r": config.rank,
        "lora_alpha": config.effective_alpha,
        "use_rslora": config.rank_stabilized,
        "target_modules": [_module_name(model, path) for path in adapted],
        "modules_to_save": ["score"] if model.has_scalar_head else None,
    }
    weights = {
        name: arrays.fetch_weight(variable.get_value())
        for name, variable in stored_variables(model).items()
    }
    token_indices = {}
    for table, rows in token_rows.trained_rows(model).items():
        token_indices[_table_name(model, table)] = rows.ids
        weights[_rows_name(model, table)] = token_rows.values(model, table)
    if token_indices:
        settings["trainable_token_indices"] = token_indices
    (folder / CONFIG).write_text(json.dumps(settings, indent=2))
    # PEFT's config has no place for how the base was quantised.
    tensors.write_file(folder / WEIGHTS, weights, base_bits=str(config.base_bits or ""))


def read_weights(model: Decoder, folder: Path, trained_tokens: dict[str, list[int]]) -> None:
    """Fills the model's adapters from a folder.

    Args:
        trained_tokens: For each table, the ids of the rows that the adapter holds.
    """
    trained_tokens = dict(trained_tokens)
    same_rows = trained_tokens.get("lm_head") == trained_tokens.get("embed_tokens")
    if model.spec.tied_embeddings and same_rows:
        trained_tokens.pop("lm_head", None)
    highest_id = max((i for ids in trained_tokens.values() for i in ids), default=0)
    if model.vocab_size <= highest_id < len(model.source.tokenizer):  # The adapter added tokens.
        vocabulary.resize(model, highest_id + 1)
    for table, ids in trained_tokens.items():
        require(
            table in token_rows.tables(model) and all(i in range(model.vocab_size) for i in ids),
            f"trainable_token_indices in {CONFIG} names rows of {table} "
            "that the base model does not have as its own.",
        )

    stored = tensors.StoredTensors([folder / WEIGHTS])
    variables = stored_variables(model)
    expected = {*variables, *(_rows_name(model, table) for table in trained_tokens)}
    mismatched = sorted(expected.symmetric_difference(stored.dtypes))
    require(
        not mismatched,
        f"{folder / WEIGHTS} must hold just the adapters of linear layers "
        f"and any trainable tokens, but differs in {mismatched[:1]}.",
    )

    for name, variable in variables.items():
        initial = variable.get_value()
        variable.set_value(stored.read([name], initial.shape, initial.sharding, np.float32))
    for table, ids in trained_tokens.items():
        values = stored.host(_rows_name(model, table))
        require(
            values.shape == (len(set(ids)), model.spec.dim),
            f"{folder / WEIGHTS} does not hold one row of {table} "
            f"for each of trainable_token_indices in {CONFIG}.",
        )
        token_rows.set_values(model, table, ids, values)


def _module_name(model: Decoder, path: str) -> str:
    """transformers renames Gemma 3's tensors as it loads them, and PEFT goes by the new names."""
    return model.source.stored_name(path).replace("language_model.model.", "model.language_model.")


def _table_name(model: Decoder, table: str) -> str:
    return "lm_head" if table == "lm_head" else _module_name(model, table)


def _rows_name(model: Decoder, table: str) -> str:
    """Despite the word "delta" in this name, PEFT stores the rows themselves."""
    return f"{MODULE_PREFIX}{_table_name(model, table)}.token_adapter.trainable_tokens_delta"
