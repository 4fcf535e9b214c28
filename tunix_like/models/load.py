"""Loads a Hugging Face model straight onto a mesh."""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tunix_like import registry, runtime, sharding
from tunix_like.errors import require
from tunix_like.models import folder as files
from tunix_like.models import tensors
from tunix_like.models.decoder import Decoder, Source, variables
from tunix_like.models.families.common import stored_name


def load(
    name: str | os.PathLike[str], *, mesh: sharding.MeshLike = None, compute_dtype: Any = None
) -> tuple[Decoder, files.Tokenizer]:
    """Returns the model and its tokenizer.

    Args:
        name: A hub id or a folder.
        mesh: A `Mesh`, or axis sizes such as `{"fsdp": 4, "tp": 2}`. The default is FSDP over all devices.
        compute_dtype: "bfloat16" or "float32". The default is bfloat16 on accelerators and float32 on a CPU.
    """
    runtime.prepare()
    # The small files come first, so that a model that we can't run is refused before its weights download.
    folder = files.locate(name, files.SMALL_FILES)
    model = build(folder, sharding.make_mesh(mesh), compute_dtype)
    tokenizer = files.load_tokenizer(folder)
    _fill(model, files.locate(name, ["model*.safetensors"]))
    return model, tokenizer


def build(folder: Path, mesh: Mesh, compute_dtype: Any = None) -> Decoder:
    """The model that a folder's config describes, with shapes in place of weights."""
    if compute_dtype is None:
        compute_dtype = jnp.float32 if sharding.platform(mesh) == "cpu" else jnp.bfloat16
    require(
        compute_dtype in ("float32", "bfloat16", jnp.float32, jnp.bfloat16),
        f"compute_dtype must be float32 or bfloat16, but is {compute_dtype}.",
    )
    stored = files.read_json(folder / "config.json")
    config = files.complete_config(stored)
    generation_path = folder / "generation_config.json"
    generation = files.read_json(generation_path) if generation_path.is_file() else {}
    source = Source(folder, stored, generation, files.stop_ids(stored, generation), {})
    return Decoder(registry.families[stored["model_type"]](config), source, mesh, compute_dtype)


def _fill(model: Decoder, folder: Path) -> None:
    paths = tensors.weight_files(folder)
    require(paths, f"{folder} has no {tensors.SINGLE} or {tensors.INDEX}. Only safetensors weights can be loaded.")
    stored = tensors.StoredTensors(paths)
    wanted = {stored_name(path): variable for path, variable in variables(model).items()}
    _check_names(folder, set(wanted), stored)
    for name, variable in wanted.items():
        shape = variable.get_value().shape
        # Nothing is rounded on loading. A bfloat16 matrix stays small until a learner trains it.
        small = len(shape) > 1 and stored.dtypes[name] == model.compute_dtype
        dtype = model.compute_dtype if small else jnp.float32
        variable.set_value(stored.read(name, shape, sharding.named(model.mesh, variable.axes, shape), dtype))
        model.source.dtypes[name] = stored.dtypes[name]


def _check_names(folder: Path, wanted: set[str], stored: tensors.StoredTensors) -> None:
    missing = sorted(wanted - set(stored.dtypes))
    require(not missing, f"{folder} lacks {len(missing)} weights that its config needs, such as {missing[:1]}.")
    extra = {name for name in stored.dtypes if name not in wanted and not name.endswith("rotary_emb.inv_freq")}
    if "lm_head.weight" in extra:
        require(
            np.array_equal(stored.host("lm_head.weight"), stored.host(stored_name("ends.embed_tokens.weight"))),
            f"{folder} holds an lm_head of its own, but config.json ties it. Set tie_word_embeddings to false.",
        )
    extra.discard("lm_head.weight")
    require(
        not extra, f"{folder} has {len(extra)} weights that its config has no place for, such as {sorted(extra)[:1]}."
    )
