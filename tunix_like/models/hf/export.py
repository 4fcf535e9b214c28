"""Writes a model as a Hugging Face folder."""

import contextlib
import functools
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like import profiling
from tunix_like.devices import arrays, hosts, sharding, simulation
from tunix_like.errors import UserError, require
from tunix_like.models import lora, token_rows
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.families.common import Config
from tunix_like.models.hf import adapter_config, staging, tensors, tokenizer_files
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_template import turn_end_ids


@profiling.phase("export")
def export(
    model: Decoder,
    tokenizer: files.Tokenizer,
    folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    merge: bool = True,
) -> Path:
    """Writes the weights, config, tokenizer and chat template, and returns the folder.

    An earlier model in the folder is replaced, once the new one is whole. Other files stay.

    Args:
        dtype: One type for every weight, such as "bfloat16". By default nothing is rounded: a weight that training
            changed is float32, and any other keeps the type that it was stored in.
        merge: For a LoRA model. If false, the adapter alone is written, in float32 and in PEFT's format.
    """
    require(not simulation.current(), "A model from a dry run has no weights to read or export.")
    sharding.require_present(model.mesh)
    target, source = Path(folder).expanduser(), model.source
    require(
        dtype in (None, "float32", "bfloat16", "float16", *tensors.DTYPES.values()),
        f"Unknown dtype {dtype}.",
    )
    require(
        merge or (source.lora and not dtype),
        "merge=False needs a model with LoRA, and takes no dtype.",
    )

    def write_small_files(place: Path) -> None:
        tokenizer_files.write(
            tokenizer,
            place,
            source.sentence_pieces,
            model.ends.score is None,
            model.spec.vocab_size,
        )
        generation = _generation_config(model, tokenizer)
        (place / "generation_config.json").write_text(json.dumps(generation, indent=2))

    # Every host takes part in fetching the weights, and the first one writes them. If one fails, all do.
    with _explaining_write_failures(target), contextlib.ExitStack() as stack:
        hosts.on_first(lambda: _check_target(model, target, merge))
        own: Any = staging.replacing(target) if hosts.is_first() else tempfile.TemporaryDirectory()
        place = Path(hosts.gather(lambda: stack.enter_context(own))[jax.process_index()])
        if source.lora and not merge:
            hosts.gather(functools.partial(lora.write, model, source.lora, place))
        else:
            hosts.gather(lambda: _write_model(model, dtype, place))
        hosts.gather(lambda: write_small_files(place))
        hosts.gather(stack.close)  # so that no host goes on to read a half-written folder
    return target


def _check_target(model: Decoder, target: Path, merge: bool) -> None:
    if not target.is_dir():
        return
    staging.finish_interrupted(target)
    base = model.source.folder
    require(
        not (model.source.lora and base.exists() and target.samefile(base)),
        f"{target} is the adapter's base model, which the adapter needs as it is. Export to another folder.",
    )
    other_kind = target / (adapter_config.CONFIG if merge else "config.json")
    require(
        not other_kind.exists(),
        f"{other_kind} exists. A model and an adapter can't share a folder.",
    )


@contextlib.contextmanager
def _explaining_write_failures(target: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # safetensors and tokenizers pass on the system's errors only as text.
        code = re.search(r"\(os error (\d+)\)", str(error))
        if not (code or isinstance(error, OSError)):
            raise
        reason = os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or error
        raise UserError(
            f"Can't export to {target}: {reason}. Any earlier model there is kept. "
            "Choose a folder that can be written and has room for the whole model."
        ) from error


def _generation_config(model: Decoder, tokenizer: files.Tokenizer) -> Config:
    """The source's settings, with every token at which our own sampler stops."""
    source = model.source
    special = {key: source.config.get(key) for key in ("bos_token_id", "pad_token_id")}
    generation = dict(source.generation_config) or {
        key: value for key, value in special.items() if value is not None
    }
    generation.pop(
        "_from_model_config", None
    )  # with it, transformers 4 may go by config.json instead
    stop_ids = source.stop_ids.union(turn_end_ids(tokenizer))
    first = sorted(
        files.stop_ids(generation)
    )  # transformers pads with the first, if there is no padding token
    return generation | {"eos_token_id": first + sorted(stop_ids - set(first)) or None}


def _write_model(model: Decoder, dtype: Any, folder: Path) -> None:
    source, weights = model.source, _Weights(model, dtype)
    values = map(weights.fetch, weights.sizes)
    try:
        if hosts.is_first():
            tensors.write(folder, weights.sizes, lambda _: next(values))
    finally:
        if hosts.several():
            for _ in (
                values
            ):  # the other hosts wait for this one's part in each fetch, even after a failed write
                pass
    (folder / "config.json").write_text(
        json.dumps(_config(source.config, weights.widest.name), indent=2)
    )
    for name, content in source.processor_files.items():  # what a vision or audio tower needs
        (folder / name).write_bytes(content)


class _Weights:
    """The tensors to write, each made when it is asked for."""

    def __init__(self, model: Decoder, dtype: Any) -> None:
        self._model, self._dtype, self._linears = model, dtype, lora.linears(model)
        self._variables = variables(model)
        merged = (".lora_A", ".lora_B", ".scales", "_rows.update")
        paths = [path for path in self._variables if not path.endswith(merged)]
        self._places: dict[
            str, tuple[str, int | None]
        ] = {}  # a variable, and which of its stacked experts
        self.sizes = {name: read().nbytes for name, read in model.source.untouched.items()}
        for path in paths:
            linear = self._linears.get(path.removesuffix(".weight"))
            shape = linear.shape if linear else self._variables[path].get_value().shape
            names = model.source.stored_names(path, shape)
            self._places |= {
                name: (path, i if len(names) > 1 else None) for i, name in enumerate(names)
            }
            self.sizes |= dict.fromkeys(
                names, math.prod(shape) // len(names) * jnp.dtype(dtype or "float32").itemsize
            )
        self.widest = jnp.dtype(dtype or jnp.bfloat16)
        self._on_host = functools.lru_cache(1)(
            lambda path: arrays.fetch_weight(self._variables[path].get_value())
        )

    def fetch(self, name: str) -> np.ndarray:
        if name in self._model.source.untouched:
            return self._model.source.untouched[name]()
        value = self._value(name)
        if self._dtype:
            return value.astype(self._dtype, copy=False)
        stored = value.astype(self._model.source.dtypes.get(name, np.float32), copy=False)
        value = (
            stored
            if stored is value or np.array_equal(stored, value)
            else value.astype(np.float32, copy=False)
        )
        if value.dtype != jnp.bfloat16 and self.widest.itemsize < 4:
            self.widest = value.dtype
        return value

    def _value(self, name: str) -> np.ndarray:
        path, expert = self._places[name]
        linear = self._linears.get(path.removesuffix(".weight"))
        if linear and linear.scales is not None:
            value = arrays.fetch_weight(linear.matrix(jnp.float32))
        else:
            value = self._unrounded(
                name, self._on_host(path) if expert is None else self._on_host(path)[expert]
            )
        if linear and linear.lora_A is not None:
            down, up = (
                arrays.fetch_weight(factor.get_value()) for factor in (linear.lora_A, linear.lora_B)
            )
            return value + linear.lora_scale * up @ down
        table = path.removeprefix("ends.").removesuffix(".weight")
        if rows := token_rows.trained_rows(self._model).get(table):
            value = value.astype(np.float32)
            value[list(rows.ids)] = token_rows.values(self._model, table)
        return value

    @functools.cached_property
    def _originals(self) -> tensors.StoredTensors:
        return tensors.StoredTensors(tensors.weight_files(self._model.source.folder))

    def _unrounded(self, name: str, value: np.ndarray) -> np.ndarray:
        """A frozen weight is held in the compute type. Its file, if it is still there, has the digits that went."""
        source = self._model.source
        if value.dtype != np.float32 and source.dtypes.get(name) != value.dtype:
            stored = self._originals
            if name in stored.dtypes and np.array_equal(
                (original := stored.host(name)).astype(value.dtype), value
            ):
                return original
        return value


def _config(stored: Config, dtype: str) -> Config:
    """The source's config, with the type and RoPE spelled for both transformers 4 and 5."""
    types = {"dtype": dtype, "torch_dtype": dtype}
    complete = files.complete_config(stored)
    # An export holds no code, and may hold its weights in other files.
    config = {
        key: value
        for key, value in stored.items()
        if key not in ("auto_map", "transformers_weights")
    } | types
    if text := stored.get("text_config"):
        return config | {"text_config": text | types | _older_rope(text, complete["text_config"])}
    return config | _older_rope(stored, complete)


def _older_rope(stored: Config, complete: Config) -> Config:
    """transformers 4 ignores `rope_parameters`, and would silently use its defaults."""
    if not stored.get("rope_parameters"):
        return {}
    rope = complete["rope_parameters"]
    older = {}
    if "rope_theta" not in rope:  # there are settings for each kind of layer
        if complete["model_type"] != "gemma3_text":  # the only such family that version 4 has
            return {}
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_scaled = rope.get("rope_type", "default") != "default"
    return older | {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": scaling if is_scaled else None,
    }
