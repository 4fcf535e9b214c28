"""Chooses the weights that are trained, from `TrainingConfig.trainable`."""

import fnmatch
from collections.abc import Collection, Mapping
from types import EllipsisType

import jax.numpy as jnp
from flax import nnx

from tunix_like.errors import require
from tunix_like.models.language_model import LanguageModel

SCALAR_HEAD = "score.weight"
EXAMPLES_SHOWN = 4


def trained_names(model: LanguageModel, trainable: nnx.filterlib.Filter = None) -> list[str]:
    """Returns the names of the weights to train. Only an `nnx.Param` can be among them.

    Args:
        trainable: An NNX filter, a pattern (see `_matching`), or a list of them. The default is
            `nnx.LoRAParam` if the model has any, and else `nnx.Param`.
    """
    params = {
        name: variable
        for name, variable in model.variables().items()
        if isinstance(variable, nnx.Param)
        and jnp.issubdtype(variable.get_value().dtype, jnp.floating)
    }
    require(params, f"{model.source.name} has no nnx.Param to train.")
    adapters = [name for name, variable in params.items() if isinstance(variable, nnx.LoRAParam)]
    default = set(adapters or params)

    if trainable is None:
        chosen = default
    elif isinstance(trainable, list | tuple | set):
        chosen = _selected(params, trainable, default) if trainable else set()
    else:
        chosen = _selected(params, [trainable], default)
    require(chosen, f"trainable={trainable!r} leaves no weight to train. {_examples(params)}")
    if model.has_scalar_head:  # A new one is zero, and would keep all gradients at zero.
        chosen.add(SCALAR_HEAD)
    return [name for name in params if name in chosen]


def trains_only_adapters(model: LanguageModel, names: Collection[str]) -> bool:
    variables = model.variables()
    return all(isinstance(variables[name], nnx.LoRAParam) for name in names)


def _selected(
    params: Mapping[str, nnx.Variable], items: Collection[nnx.filterlib.Filter], default: set[str]
) -> set[str]:
    """Returns the weights that any item picks.

    A pattern that starts with "!" takes weights out, of the default if there is no other item.
    """
    included = []
    excluded = []
    for item in items:
        if not isinstance(item, str):
            included.append(_filtered(params, item))
        elif item.startswith("!"):
            excluded.append(_matching(params, item[1:]))
        else:
            included.append(_matching(params, item))
    return (set().union(*included) if included else default).difference(*excluded)


def _filtered(params: Mapping[str, nnx.Variable], nnx_filter: nnx.filterlib.Filter) -> set[str]:
    require(
        callable(nnx_filter) or isinstance(nnx_filter, bool | EllipsisType),
        f"trainable takes patterns and NNX filters, but got {nnx_filter!r}.",
    )
    predicate = nnx.filterlib.to_predicate(nnx_filter)
    return {name for name, variable in params.items() if predicate(_path(name), variable)}


def _matching(params: Mapping[str, nnx.Variable], pattern: str) -> set[str]:
    """Returns the weights that have this NNX tag, or this glob among the parts of their name."""
    names = {
        name
        for name, variable in params.items()
        if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
        or variable.get_metadata().get("tag") == pattern
    }
    require(names, f"The pattern {pattern!r} in trainable matches no weight. {_examples(params)}")
    return names


def _path(name: str) -> tuple[str | int, ...]:
    return tuple(int(part) if part.isdigit() else part for part in name.split("."))


def _examples(params: Collection[str]) -> str:
    names = list(params)
    spread = names[:: max(len(names) // EXAMPLES_SHOWN, 1)][:EXAMPLES_SHOWN]
    return f"The weights have names such as {', '.join(spread)}."
