"""Writes a model as a Hugging Face folder."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from tunix_like import buckets, profiling
from tunix_like.buckets import AnyPath
from tunix_like.devices import arrays, hosts, sharding, simulation
from tunix_like.errors import UserError, require
from tunix_like.models import vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import base_checksums
from tunix_like.models.hf import (
    adapter_config,
    bucket_models,
    export_config,
    model_card,
    peft,
    staging,
    tensors,
    tokenizer_files,
)
from tunix_like.models.hf.export_weights import ExportedWeights
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import as_language_model


@profiling.phase("export")
def export(
    model: nnx.Module,
    tokenizer: Tokenizer,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    merge: bool = True,
) -> AnyPath:
    """Writes the weights, config, tokenizer, chat template and model card, and returns the folder.

    An earlier model in the folder is replaced, once the new one is whole. Other files stay. Of
    your own module, each `nnx.Param` is written under its path, such as "blocks.0.mlp.kernel".

    Args:
        folder: It may be a gs:// path.
        dtype: One type for every weight, such as "bfloat16". By default nothing is rounded: a
            weight that training changed is float32, and any other keeps its stored type.
        merge: If false, a LoRA model's adapter alone is written, in float32 and in PEFT's format.
    """
    require(not simulation.current(), "A model from a dry run has no weights to read or export.")
    model = as_language_model(model, tokenizer)
    sharding.require_present(model.mesh)
    vocabulary.fit(model, tokenizer)
    require(
        dtype in (None, "float32", "bfloat16", "float16", *tensors.DTYPES.values()),
        f"Unknown dtype {dtype}.",
    )
    if not merge:
        require(
            model.source.lora and not dtype,
            "merge=False needs a model with LoRA, and takes no dtype.",
        )
        require(
            is_adapter_alone(model),
            "Weights of the base were trained too, which an adapter can't hold. Use merge=True.",
        )

    # Every host takes part in fetching the weights, and the first one writes them. If one fails,
    # all do.
    target = buckets.as_path(folder)
    with _explaining_write_failures(target), contextlib.ExitStack() as stack:

        def open_scratch_folder() -> Path:
            if hosts.is_first():
                if isinstance(target, Path):
                    return stack.enter_context(staging.replacing(target))
                return stack.enter_context(bucket_models.replacing(target))
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        hosts.on_first(lambda: _check_target(model, target, merge))
        scratch = hosts.gather(open_scratch_folder)[jax.process_index()]
        hosts.gather(lambda: _write_weights(model, dtype, merge, scratch))
        hosts.gather(lambda: _write_tokenizer(model, tokenizer, scratch))
        hosts.on_first(lambda: model_card.write(model, not merge, scratch, target))
        hosts.gather(stack.close)  # No host may go on to read a half-written folder.
    return target


def is_adapter_alone(model: nnx.Module) -> bool:
    """Returns whether the model is a stored base with LoRA, which `merge=False` holds whole."""
    if not (isinstance(model, Decoder) and model.source.lora):
        return False
    return base_checksums(model).items() <= model.source.base_checksums.items()


def _check_target(model: LanguageModel, target: AnyPath, merge: bool) -> None:
    buckets.check(target)
    require(
        not any((folder / "_CHECKPOINT_METADATA").exists() for folder in (target, target.parent)),
        f"{target} is part of a checkpoint, which its run may delete. Export to another folder.",
    )
    if not target.is_dir():
        return
    if isinstance(target, Path):
        staging.finish_interrupted(target)
        is_base = model.source.folder.exists() and target.samefile(model.source.folder)
    else:
        is_base = str(target) == model.source.name.rstrip("/")
    require(
        not (model.source.lora and is_base),
        f"{target} is the adapter's base model, which the adapter needs as it is. "
        "Export to another folder.",
    )
    other_kind = target / (adapter_config.CONFIG if merge else "config.json")
    require(
        not other_kind.exists(),
        f"{other_kind} exists. A model and an adapter can't share a folder.",
    )


@contextlib.contextmanager
def _explaining_write_failures(target: AnyPath) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # safetensors and tokenizers pass on the system's errors only as text.
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            reason = os.strerror(int(code[1]))
        elif isinstance(error, OSError):
            reason = error.strerror or str(error)
        else:
            raise
        raise UserError(
            f"Can't export to {target}: {reason}. Any earlier model there is kept. "
            "Choose a folder that can be written and has room for the whole model."
        ) from error


def _write_weights(
    model: LanguageModel, dtype: DTypeLike | None, merge: bool, folder: Path
) -> None:
    source = model.source
    if not isinstance(model, Decoder):
        _write_own_model(model, dtype, folder)
    elif source.lora and not merge:
        peft.write(model, source.lora, folder)
    else:
        weights = ExportedWeights(model, dtype)
        _write_tensors(folder, weights.sizes, weights.fetch)
        config = export_config.model_config(source.config, weights.widest_dtype.name)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        for name, content in source.processor_files.items():  # A vision or audio tower needs these.
            (folder / name).write_bytes(content)


def _write_own_model(model: LanguageModel, dtype: DTypeLike | None, folder: Path) -> None:
    values = {
        name: variable.get_value()
        for name, variable in model.variables().items()
        if isinstance(variable, nnx.Param)
    }

    def fetch(name: str) -> np.ndarray:
        return arrays.fetch_weight(values[name]).astype(dtype or values[name].dtype, copy=False)

    _write_tensors(folder, {name: value.nbytes for name, value in values.items()}, fetch)
    config = {"architectures": [model.source.name], "vocab_size": model.vocab_size}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _write_tensors(
    folder: Path, sizes: Mapping[str, int], fetch: Callable[[str], np.ndarray]
) -> None:
    values = map(fetch, sizes)
    try:
        if hosts.is_first():
            tensors.write(folder, sizes, lambda name: next(values))
    finally:
        # Each fetch needs all hosts. So the others fetch without writing, and the first fetches
        # the rest even after its write has failed.
        if hosts.is_multi_host():
            for _ in values:
                pass


def _write_tokenizer(model: LanguageModel, tokenizer: Tokenizer, folder: Path) -> None:
    writes_text = not model.has_scalar_head
    pieces = model.source.sentence_pieces
    tokenizer_files.write(tokenizer, folder, pieces, writes_text, model.vocab_size)
    generation = export_config.generation_config(model.source, tokenizer)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
