"""Adds low-rank adapters to a model, and reads and writes them in PEFT's format."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import arrays
from tunix_like.errors import require
from tunix_like.models import token_rows
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.hf import tensors
from tunix_like.models.hf.adapter_config import CONFIG, MODULE_PREFIX, WEIGHTS
from tunix_like.models.modules import Adapter, Linear


def linears(model: Decoder) -> dict[str, Linear]:
    """The linear layers between the embedding and the head, by path."""
    nodes = nnx.iter_graph(model.layers)
    return {
        ".".join(map(str, ("layers", *path))): node
        for path, node in nodes
        if isinstance(node, Linear)
    }


def attach(model: Decoder, config: LoRAConfig) -> None:
    """Freezes the model but for new adapters, which start as no change."""
    found, rng = linears(model), np.random.default_rng(config.seed)
    matches = {
        target: [path for path in found if f".{path}".endswith(f".{target}")]
        for target in config.targets
    }
    for target, paths in matches.items():
        names = sorted({path.rpartition(".")[2] for path in found})
        require(paths, f"The LoRA target {target!r} names no layer. There are: {', '.join(names)}.")
    for path, linear in found.items():
        if not matches or any(path in paths for paths in matches.values()):
            (outputs, inputs), (out_axis, in_axis) = linear.shape, linear.weight.axes
            start = rng.uniform(-1, 1, (config.rank, inputs)) / np.sqrt(
                inputs
            )  # as torch starts a linear layer
            linear.lora_A = _adapter(start, model, None, in_axis)
            linear.lora_B = _adapter(np.zeros((outputs, config.rank)), model, out_axis, None)
            linear.lora_scale = config.scale
    model.source = dataclasses.replace(model.source, lora=copy.deepcopy(config))


def _adapter(value: np.ndarray, model: Decoder, *axes: str | None) -> Any:
    return nnx.data(
        Adapter(
            arrays.put(value.astype(np.float32), model.mesh, *axes, holds=arrays.WEIGHTS), axes=axes
        )
    )


def _module_name(model: Decoder, path: str) -> str:
    """transformers renames Gemma 3's stored tensors as it loads them, and PEFT goes by the new names."""
    return model.source.stored_name(path).replace("language_model.model.", "model.language_model.")


def peft_variables(model: Decoder) -> dict[str, nnx.Variable]:
    """The adapters and the scalar head, by the names that PEFT stores them under."""
    return {
        f"{MODULE_PREFIX}{_module_name(model, path)}{'.weight' if 'lora_' in path else ''}": variable
        for path, variable in variables(model).items()
        if isinstance(variable, Adapter) and not path.endswith("_rows.update")
    }


def _table_name(model: Decoder, table: str) -> str:
    return "lm_head" if table == "lm_head" else _module_name(model, f"ends.{table}")


def _rows_name(model: Decoder, table: str) -> str:
    """Despite this name, PEFT stores the rows themselves."""
    return f"{MODULE_PREFIX}{_table_name(model, table)}.token_adapter.trainable_tokens_delta"


def write(model: Decoder, config: LoRAConfig, folder: Path) -> None:
    scoring = model.ends.score is not None
    adapted = [
        _module_name(model, path)
        for path, linear in linears(model).items()
        if linear.lora_A is not None
    ]
    peft: dict[str, Any] = {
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
        name: arrays.fetch_weight(variable.get_value())
        for name, variable in peft_variables(model).items()
    }
    if trained := token_rows.trained_rows(model):
        peft["trainable_token_indices"] = {
            _table_name(model, table): rows.ids for table, rows in trained.items()
        }
        weights |= {_rows_name(model, table): token_rows.values(model, table) for table in trained}
    (folder / CONFIG).write_text(json.dumps(peft, indent=2))
    # PEFT's config has no place for how the base was quantised.
    tensors.write_file(folder / WEIGHTS, weights, base_bits=str(config.base_bits or ""))


def read_weights(model: Decoder, folder: Path, trained_tokens: dict[str, list[int]]) -> None:
    stored = tensors.StoredTensors([folder / WEIGHTS])
    wanted = peft_variables(model)
    if model.spec.tied_embeddings and trained_tokens.get("lm_head") == trained_tokens.get(
        "embed_tokens"
    ):
        trained_tokens = {table: ids for table, ids in trained_tokens.items() if table != "lm_head"}
    for table, ids in trained_tokens.items():
        require(
            table in token_rows.tables(model)
            and all(i in range(model.spec.vocab_size) for i in ids),
            f"trainable_token_indices in {CONFIG} names rows of {table} that the base model does not have as its own.",
        )
    odd = sorted(
        stored.dtypes.keys() ^ {*wanted, *(_rows_name(model, table) for table in trained_tokens)}
    )
    require(
        not odd,
        f"{folder / WEIGHTS} must hold just the adapters of linear layers and any trainable tokens, "
        f"but differs in {odd[:1]}.",
    )
    for name, variable in wanted.items():
        old = variable.get_value()
        variable.set_value(stored.read([name], old.shape, old.sharding, np.float32))
    for table, ids in trained_tokens.items():
        values = stored.host(_rows_name(model, table))
        require(
            values.shape == (len(set(ids)), model.spec.dim),
            f"{folder / WEIGHTS} does not hold one row of {table} for each of trainable_token_indices in {CONFIG}.",
        )
        token_rows.set_values(model, table, ids, values)
