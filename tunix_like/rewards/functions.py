"""Finds reward functions, calls them with the columns that they take, and checks what they return."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tunix_like import registry
from tunix_like.errors import UserError, require

RewardFn = Callable[..., Any]


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Runs a Python file once, as a module that can import its neighbours."""
    require(path.is_file(), f"There is no file {path}.")
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Importing {path} raised {type(error).__name__}: {error}") from error
    return module


def resolve(reward: RewardFn | str) -> RewardFn:
    """A function as it is, a registered name, or `file.py:function`."""
    if callable(reward):
        return reward
    require(isinstance(reward, str), f"A reward must be a function or a name, not {reward!r:.80}.")
    file, _, name = reward.rpartition(":")
    if not file:
        return registry.scorers[reward]
    found = getattr(import_file(Path(file).expanduser().resolve()), name, None)
    if not callable(found):
        raise UserError(f"{file} has no function {name!r}.")
    return found


def name_of(fn: RewardFn) -> str:
    return name_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__name__", type(fn).__name__)


def check_columns(fn: RewardFn, columns: Collection[str]) -> None:
    """Refuses a function that needs an argument which neither the learner nor the data supplies."""
    for name, parameter in inspect.signature(fn).parameters.items():
        needed = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        require(
            not needed or name in ("prompts", "completions", *columns),
            f"The reward function {name_of(fn)} needs a column {name!r}. Besides prompts and completions there are: "
            f"{', '.join(sorted(columns))}.",
        )


def call(fn: RewardFn, arguments: Mapping[str, Any]) -> np.ndarray:
    """One float64 a completion, with NaN for `None`."""
    check_columns(fn, arguments.keys() - {"prompts", "completions"})
    parameters = inspect.signature(fn).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        result = fn(**{name: value for name, value in arguments.items() if takes_all or name in parameters})
    except Exception as error:
        raise UserError(f"The reward function {name_of(fn)} raised {type(error).__name__}: {error}") from error
    return _as_scores(result, len(arguments["completions"]), name_of(fn))


def _as_scores(result: Any, count: int, name: str) -> np.ndarray:
    listed = isinstance(result, list | tuple) or np.ndim(result) > 0
    require(
        listed and len(result) == count,
        f"The reward function {name} must return {count} values, one a completion, but returned "
        f"{len(result) if listed else repr(result)[:80]}.",
    )
    for i, value in enumerate(result):
        numeric = np.ndim(value) == 0 and hasattr(value, "__float__") and not isinstance(value, str)
        require(
            value is None or (numeric and np.isfinite(float(value))),
            f"The reward function {name} returned {value!r:.80} for completion {i + 1}. "
            "Return a finite number, or None to leave it unscored.",
        )
    return np.array([np.nan if value is None else float(value) for value in result])
