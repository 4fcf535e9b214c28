"""Writes a model as a Hugging Face folder."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like.errors import require
from tunix_like.models import folder as files
from tunix_like.models import tensors
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.families.common import Config, stored_name


def export(model: Decoder, tokenizer: files.Tokenizer, folder: str | os.PathLike[str], *, dtype: Any = None) -> Path:
    """Writes the weights, config, tokenizer and chat template, and returns the folder.

    An earlier model in the folder is replaced. Other files stay.

    Args:
        dtype: One type for every weight, such as "bfloat16". By default nothing is rounded: a weight that training
            changed is float32, and any other keeps the type that it was stored in.
    """
    require(
        dtype is None or dtype in ("float32", "bfloat16", "float16", *tensors.DTYPES.values()),
        f"Unknown dtype {dtype}.",
    )
    weights = {stored_name(path): variable.get_value() for path, variable in variables(model).items()}
    dtypes = {name: jnp.dtype(dtype or _lossless(value, model.source.dtypes[name])) for name, value in weights.items()}
    sizes = {name: value.size * dtypes[name].itemsize for name, value in weights.items()}
    widest = max(dtypes.values(), key=lambda found: found.itemsize)
    with _replacing(Path(folder).expanduser()) as staging:
        tensors.write(staging, sizes, lambda name: _to_host(weights[name]).astype(dtypes[name], copy=False))
        (staging / "config.json").write_text(json.dumps(_config(model.source.config, widest.name), indent=2))
        if model.source.generation_config:
            (staging / "generation_config.json").write_text(json.dumps(model.source.generation_config, indent=2))
        _save_tokenizer(tokenizer, staging)
    return Path(folder).expanduser()


@functools.partial(jax.jit, static_argnames="dtype")
def _survives(value: jax.Array, dtype: Any) -> jax.Array:
    # Without the barrier, XLA may drop a round trip through a narrower type.
    return (jax.lax.optimization_barrier(value.astype(dtype)).astype(value.dtype) == value).all()


def _lossless(value: jax.Array, stored: Any) -> Any:
    return stored if jnp.dtype(stored).itemsize < 4 and _survives(value, stored) else jnp.float32


def _to_host(value: jax.Array) -> np.ndarray:
    # JAX keeps the host copy of an array for as long as the array lives, so it is a temporary one that is fetched.
    return np.asarray(jnp.copy(value))


def _config(stored: Config, dtype: str) -> Config:
    """The source's config, with the type and RoPE spelled for both transformers 4 and 5."""
    config = stored | {"dtype": dtype, "torch_dtype": dtype}
    if "rope_parameters" in stored:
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
