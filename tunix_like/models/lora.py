"""Adds low-rank adapters to a model (LoRA; Hu et al. 2021, arXiv:2106.09685).

Modules are chosen by PEFT's rules, so that the same settings give the same adapter.
"""

import copy
import dataclasses
from collections.abc import Collection, Iterable

import jax
import numpy as np
from flax import nnx

from tunix_like.config.lora import LoRAConfig, first_match
from tunix_like.devices import arrays, simulation
from tunix_like.devices.sharding import Axes
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.low_rank import LowRank, host_norms
from tunix_like.models.modules import Linear
from tunix_like.models.variables import declare, dotted, set_sharded

EMBEDDING = "embed_tokens"
HEAD = "lm_head"
TABLES = (EMBEDDING, HEAD)


def linears(model: Decoder) -> dict[str, Linear]:
    """Returns the linear layers between the embedding and the head, by path."""
    return {
        dotted(("layers", *path)): node
        for path, node in nnx.iter_graph(model.layers)
        if isinstance(node, Linear)
    }


def adapters(model: Decoder) -> dict[str, LowRank]:
    """Returns all that has a low-rank update, by the path of the module that it adapts."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, LowRank))
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("tied_head", HEAD): node
        for path, node in nodes
        if isinstance(node, LowRank) and node.is_adapted
    }


def attach(model: Decoder, config: LoRAConfig, is_stored: bool = False) -> None:
    """Gives the targeted layers new adapters, which start as no change.

    Args:
        is_stored: Whether the adapters' values are about to be read from a file.
    """
    saved = saved_modules(model, config)
    targets = _targets(model, config)
    if model.spec.tied_embeddings and not model.has_scalar_head:
        if config.ensure_weight_tying:  # Whatever is done to either is done to the embedding.
            saved = _with_embedding_for_head(saved)
            targets = _with_embedding_for_head(targets)
            require(
                not (config.use_dora and EMBEDDING in targets and EMBEDDING not in saved),
                "DoRA scales the embedding's columns and the head's rows, so they can't share an "
                "adapter. Leave out ensure_weight_tying.",
            )
        elif set(saved) & set(TABLES):
            untie(model)
        elif set(targets) & set(TABLES):
            model.tied_head = LowRank()
            model.source = model.source.untied_in_config()
    targets = [path for path in targets if not is_within(path, saved)]
    _require_patterns_match(model, config, targets)

    modules = _modules(model)
    rng = np.random.default_rng(config.seed)
    for path in targets:
        linear = modules.get(path, model.embed_tokens)  # A tied head has the embedding's weight.
        assert isinstance(linear, Linear)
        adapter = model.head.adapter if path == HEAD else linear
        rank, adapter.lora_scale = config.rank_and_scale(model.source.module_name(path))
        _add_factors(model, adapter, linear, rank, rng, is_embedding=path == EMBEDDING)
        if config.use_dora:
            _add_magnitude(model, adapter, linear, path == EMBEDDING, is_stored)

    # A scalar head is trained and saved with the adapters.
    for name, variable in model.variables().items():
        if isinstance(variable, nnx.Param) and is_within(name, [*saved, "score"]):
            owner, _, attribute = name.rpartition(".")
            trained = declare(nnx.LoRAParam, variable.get_value().shape, variable.logical_axes)
            set_sharded(trained, variable.get_value(), model.mesh)
            setattr(modules[owner], attribute, trained)
    model.source = dataclasses.replace(model.source, lora=copy.deepcopy(config))


def saved_modules(model: Decoder, config: LoRAConfig) -> list[str]:
    """Returns the paths of the modules that `modules_to_save` names."""
    if not config.modules_to_save:
        return []
    paths = [path for path in _modules(model) if path not in ("", HEAD)] + _head_path(model)
    saved = _ending_in(model, paths, config.modules_to_save, "In modules_to_save,")
    require(
        not any(".experts." in name and is_within(name, saved) for name in model.variables()),
        "modules_to_save can't hold experts. Train them without LoRA, by naming them in trainable.",
    )
    return saved


def untie(model: Decoder) -> None:
    """Gives a tied head a weight of its own, which starts as the embedding's."""
    table = model.embed_tokens.weight.get_value()
    head = Linear(model.spec.dim, model.vocab_size, model.embed_tokens.weight.logical_axes)
    set_sharded(head.weight, arrays.copy_to(table, table.sharding, arrays.WEIGHTS), model.mesh)
    model.lm_head = head
    model.spec = dataclasses.replace(model.spec, tied_embeddings=False)
    source = model.source.untied_in_config()
    stored_dtype = source.dtypes[source.stored_name("embed_tokens.weight")]
    dtypes = source.dtypes | {source.stored_name("lm_head.weight"): stored_dtype}
    model.source = dataclasses.replace(source, dtypes=dtypes, was_untied=True)


def adapter_param(model: Decoder, value: np.ndarray, logical_axes: Axes) -> nnx.LoRAParam:
    """Returns a float32 variable on the model's mesh that is trained when LoRA freezes the rest."""
    variable = declare(nnx.LoRAParam, value.shape, logical_axes)
    sharded = arrays.put(value.astype(np.float32), model.mesh, *logical_axes, holds=arrays.WEIGHTS)
    set_sharded(variable, sharded, model.mesh)
    return variable


def is_within(path: str, modules: Iterable[str]) -> bool:
    """Returns whether a module or a variable is one of these modules, or a part of one."""
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def _add_factors(
    model: Decoder,
    adapter: LowRank,
    linear: Linear,
    rank: int,
    rng: np.random.Generator,
    is_embedding: bool,
) -> None:
    """B starts at zero, and A is drawn as PEFT draws it."""
    outputs, inputs = linear.shape
    output_axis, input_axis = linear.weight.logical_axes
    if is_embedding:
        down = rng.standard_normal((rank, inputs))
    else:
        down = rng.uniform(-1, 1, (rank, inputs)) / np.sqrt(inputs)
    adapter.lora_A = adapter_param(model, down, (None, input_axis))
    adapter.lora_B = adapter_param(model, np.zeros((outputs, rank)), (output_axis, None))


def _add_magnitude(
    model: Decoder, adapter: LowRank, linear: Linear, is_embedding: bool, is_stored: bool
) -> None:
    """It starts as the weight's norms. The host takes those, so they are alike on any mesh."""
    axis = 1 if is_embedding else 0
    if is_stored or simulation.current():
        norms = np.ones(linear.shape[axis])
    else:
        norms = host_norms(arrays.fetch_weight(linear.matrix(model.compute_dtype)), is_embedding)
    adapter.lora_magnitude = adapter_param(model, norms, [linear.weight.logical_axes[axis]])


def _modules(model: Decoder) -> dict[str, nnx.Module]:
    return {
        dotted(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)
    }


def _head_path(model: Decoder) -> list[str]:
    return [] if model.has_scalar_head else [HEAD]


def _targets(model: Decoder, config: LoRAConfig) -> list[str]:
    """Returns the paths of the targeted layers. By default, those are all the blocks' linears."""
    paths = list(linears(model))
    if not config.targets:
        return paths
    if model.spec.layer_input_dim:
        paths.append("per_layer_model_projection")
    paths += [EMBEDDING, *_head_path(model)]
    return _ending_in(model, paths, config.targets, "The LoRA target")


def _ending_in(model: Decoder, paths: list[str], endings: list[str], subject: str) -> list[str]:
    """Returns the paths whose names in transformers end in one of `endings`."""
    names = {path: f".{model.source.module_name(path)}" for path in paths}
    known = sorted({path.rpartition(".")[2] for path in paths if not path[-1].isdigit()})
    chosen = set()
    for ending in endings:
        matching = {path for path in paths if names[path].endswith(f".{ending}")}
        require(matching, f"{subject} {ending!r} names no layer. There are: {', '.join(known)}.")
        chosen |= matching
    return [path for path in paths if path in chosen]


def _with_embedding_for_head(paths: list[str]) -> list[str]:
    return list(dict.fromkeys(EMBEDDING if path == HEAD else path for path in paths))


def _require_patterns_match(model: Decoder, config: LoRAConfig, targets: Collection[str]) -> None:
    names = [model.source.module_name(path) for path in targets]
    for setting in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, setting)
        used = {first_match(patterns, name) for name in names}
        for pattern in patterns:
            require(
                pattern in used,
                f"{pattern!r} in {setting} decides for no targeted layer. A pattern must match the "
                "end of a layer's name, such as q_proj or layers.0.mlp.up_proj, and the first "
                "that does is used.",
            )
