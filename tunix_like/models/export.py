"""Writes a model as a Hugging Face folder."""

import collections
import contextlib
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like import profiling
from tunix_like.devices import arrays, hosts, sharding, simulation
from tunix_like.errors import require
from tunix_like.models import folder as files
from tunix_like.models import lora, tensors
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.families.common import Config


@profiling.phase("export")
def export(
    model: Decoder, tokenizer: files.Tokenizer, folder: str | os.PathLike[str], *, dtype: Any = None, merge: bool = True
) -> Path:
    """Writes the weights, config, tokenizer and chat template, and returns the folder.

    An earlier model in the folder is replaced. Other files stay.

    Args:
        dtype: One type for every weight, such as "bfloat16". By default nothing is rounded: a weight that training
            changed is float32, and any other keeps the type that it was stored in.
        merge: For a LoRA model. If false, the adapter alone is written, in float32 and in PEFT's format.
    """
    require(not simulation.current(), "A model from a dry run has no weights to read or export.")
    sharding.require_present(model.mesh)
    target, source = Path(folder).expanduser(), model.source
    require(dtype in (None, "float32", "bfloat16", "float16", *tensors.DTYPES.values()), f"Unknown dtype {dtype}.")
    require(merge or (source.lora and not dtype), "merge=False needs a model with LoRA, and takes no dtype.")
    other_kind = target / (lora.CONFIG if merge else "config.json")
    require(not other_kind.exists(), f"{other_kind} exists. A model and an adapter can't share a folder.")
    # Every host takes part in fetching the weights, and the first one writes them. If one fails, all do.
    with contextlib.ExitStack() as stack:
        place: Any = _replacing(target) if hosts.is_first() else tempfile.TemporaryDirectory()
        staging = Path(hosts.gather(lambda: stack.enter_context(place))[jax.process_index()])
        if source.lora and not merge:
            hosts.gather(functools.partial(lora.write, model, source.lora, staging))
        else:
            hosts.gather(lambda: _write_model(model, dtype, staging))
        hosts.gather(lambda: _save_tokenizer(tokenizer, staging))
        hosts.gather(stack.close)  # so that no host goes on to read a half-written folder
    return target


def _write_model(model: Decoder, dtype: Any, folder: Path) -> None:
    source, weights = model.source, _Weights(model, dtype)
    values = map(weights.fetch, weights.sizes)
    try:
        if hosts.is_first():
            tensors.write(folder, weights.sizes, lambda _: next(values))
    finally:
        if hosts.several():
            collections.deque(values, 0)
    (folder / "config.json").write_text(json.dumps(_config(source.config, weights.widest.name), indent=2))
    generation = source.generation_config or {"eos_token_id": sorted(source.stop_ids) or None}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    for path in source.folder.glob("*processor_config.json"):  # what a vision or audio tower needs
        shutil.copyfile(path, folder / path.name)


class _Weights:
    """The tensors to write, each made when it is asked for."""

    def __init__(self, model: Decoder, dtype: Any) -> None:
        self._model, self._dtype, self._linears = model, dtype, lora.linears(model)
        self._variables = variables(model)
        paths = [path for path in self._variables if not path.endswith((".lora_A", ".lora_B", ".scales"))]
        self._places: dict[str, tuple[str, int | None]] = {}  # a variable, and which of its stacked experts
        self.sizes = {name: read().nbytes for name, read in model.source.untouched.items()}
        for path in paths:
            linear = self._linears.get(path.removesuffix(".weight"))
            shape = linear.shape if linear else self._variables[path].get_value().shape
            names = model.source.stored_names(path, shape)
            self._places |= {name: (path, i if len(names) > 1 else None) for i, name in enumerate(names)}
            self.sizes |= dict.fromkeys(names, math.prod(shape) // len(names) * jnp.dtype(dtype or "float32").itemsize)
        self.widest = jnp.dtype(dtype or jnp.bfloat16)
        self._on_host = functools.lru_cache(1)(lambda path: arrays.fetch_weight(self._variables[path].get_value()))

    def fetch(self, name: str) -> np.ndarray:
        if name in self._model.source.untouched:
            return self._model.source.untouched[name]()
        value = self._value(name)
        if self._dtype:
            return value.astype(self._dtype, copy=False)
        stored = value.astype(self._model.source.dtypes.get(name, np.float32), copy=False)
        value = stored if stored is value or np.array_equal(stored, value) else value.astype(np.float32, copy=False)
        if value.dtype != jnp.bfloat16 and self.widest.itemsize < 4:
            self.widest = value.dtype
        return value

    def _value(self, name: str) -> np.ndarray:
        path, expert = self._places[name]
        linear = self._linears.get(path.removesuffix(".weight"))
        if linear and linear.scales is not None:
            value = arrays.fetch_weight(linear.matrix(jnp.float32))
        else:
            value = self._unrounded(name, self._on_host(path) if expert is None else self._on_host(path)[expert])
        if linear and linear.lora_A is not None:
            down, up = (arrays.fetch_weight(factor.get_value()) for factor in (linear.lora_A, linear.lora_B))
            return value + linear.lora_scale * up @ down
        return value

    @functools.cached_property
    def _originals(self) -> tensors.StoredTensors:
        return tensors.StoredTensors(tensors.weight_files(self._model.source.folder))

    def _unrounded(self, name: str, value: np.ndarray) -> np.ndarray:
        """A frozen weight is held in the compute type. Its file, if it is still there, has the digits that went."""
        source = self._model.source
        if value.dtype != np.float32 and source.dtypes.get(name) != value.dtype:
            stored = self._originals
            if name in stored.dtypes and np.array_equal((original := stored.host(name)).astype(value.dtype), value):
                return original
        return value


def _config(stored: Config, dtype: str) -> Config:
    """The source's config, with the type and RoPE spelled for both transformers 4 and 5."""
    config = stored | {"dtype": dtype, "torch_dtype": dtype}
    if "text_config" in stored:
        config["text_config"] = stored["text_config"] | {"dtype": dtype, "torch_dtype": dtype}
    if "rope_theta" in (stored.get("rope_parameters") or {}):
        rope = dict(files.complete_config(stored)["rope_parameters"])
        config |= {
            "rope_theta": rope.pop("rope_theta"),
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
        }
    return config


def _save_tokenizer(tokenizer: files.Tokenizer, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = files.read_json(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}  # a name that both versions know
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, indent=2))


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A staging folder whose files move into `folder` once all are written, so a failed export changes nothing."""
    require(folder.is_dir() or not folder.exists(), f"Can't export to {folder}: it is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as name:
        yield Path(name)
        # Left in place, the earlier model's weights could be loaded in place of the new ones.
        stale = {*tensors.weight_files(folder), folder / tensors.INDEX}
        written = {
            _move(path, folder / path.relative_to(name)) for path in sorted(Path(name).rglob("*")) if path.is_file()
        }
        for path in stale - written:
            path.unlink(missing_ok=True)


def _move(source: Path, target: Path) -> Path:
    target.parent.mkdir(exist_ok=True)
    return source.replace(target)
