"""Finds reward functions, calls them with the columns that they take, and checks what they return."""

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tunix_like import background, registry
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
    cloudpickle.register_pickle_by_value(module)  # a worker process has no such module to import
    return module


def scorer(reward: RewardFn | str, /, **options: Any) -> RewardFn:
    """A function as it is, a registered name, or `file.py:function`, with `options` as its keyword arguments."""
    found = reward if callable(reward) else _find(reward)
    try:
        inspect.signature(found).bind_partial(**options)
    except TypeError as error:
        raise UserError(f"The options of the reward {name_of(found)} are wrong: {error}") from error
    return found(**options) if isinstance(found, type) else functools.partial(found, **options) if options else found


def _find(reward: str) -> RewardFn:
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


def options_of(fn: RewardFn) -> Mapping[str, Any]:
    return fn.keywords if isinstance(fn, functools.partial) else getattr(fn, "options", {})


def signature(fn: RewardFn) -> inspect.Signature:
    """Without the options that were given, which no column may override."""
    found, bound = inspect.signature(fn), fn.keywords if isinstance(fn, functools.partial) else {}
    return found.replace(parameters=[parameter for name, parameter in found.parameters.items() if name not in bound])


def check_columns(fn: RewardFn, columns: Collection[str]) -> None:
    """Refuses a function that needs an argument which neither the learner nor the data supplies."""
    for name, parameter in signature(fn).parameters.items():
        needed = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        require(
            not needed or name in ("prompts", "completions", *columns),
            f"The reward function {name_of(fn)} needs a column {name!r}. Besides prompts and completions there are: "
            f"{', '.join(sorted(columns))}.",
        )


class Scored(NamedTuple):
    totals: np.ndarray  # one a completion; NaN for None
    tokens: dict[int, np.ndarray]  # of the completions that got a reward for each token


def start(fn: RewardFn, arguments: Mapping[str, Any]) -> Callable[[], Scored]:
    """Calls a function, and returns what waits for its scores. An async function runs on in the meantime."""
    check_columns(fn, arguments.keys() - {"prompts", "completions"})
    parameters = signature(fn).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = (arguments.keys() if takes_all else parameters.keys()) - getattr(fn, "keywords", {}).keys()
    with _blaming(fn):
        result = fn(**{name: value for name, value in arguments.items() if name in wanted})
    pending = background.start(result) if inspect.isawaitable(result) else None

    def wait() -> Scored:
        with _blaming(fn):
            returned = pending.result() if pending else result
        return _as_scores(returned, arguments, name_of(fn))

    return wait


@contextlib.contextmanager
def _blaming(fn: RewardFn) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = "an error" if isinstance(error, UserError) else type(error).__name__
        raise UserError(f"The reward function {name_of(fn)} raised {kind}: {error}") from error


def _as_scores(result: Any, arguments: Mapping[str, Any], name: str) -> Scored:
    count, listed = len(arguments["completions"]), isinstance(result, list | tuple) or np.ndim(result) > 0
    require(
        listed and len(result) == count,
        f"The reward function {name} must return {count} values, one a completion, but returned "
        f"{len(result) if listed else repr(result)[:80]}.",
    )
    scores, ids = Scored(np.full(count, np.nan), {}), arguments.get("completion_ids")
    for i, value in ((i, value) for i, value in enumerate(result) if value is not None):
        numbers = np.asarray(value, object)
        require(
            numbers.shape in ((), (len(ids[i]),) if ids else ()) and all(map(_is_number, numbers.flat)),
            f"The reward function {name} returned {value!r:.80} for completion {i + 1}. Return a finite number, "
            "one for each of its completion_ids, or None to leave it unscored.",
        )
        scores.totals[i] = numbers.astype(np.float64).sum()
        if numbers.ndim:
            scores.tokens[i] = numbers.astype(np.float64)
    return scores


def as_reward(value: Any, culprit: str) -> float | None:
    require(
        value is None or _is_number(value), f"{culprit} gave the reward {value!r:.80}. Give a finite number, or None."
    )
    return None if value is None else float(value)


def _is_number(value: Any) -> bool:
    return (
        hasattr(value, "__float__") and not isinstance(value, str) and np.ndim(value) == 0 and np.isfinite(float(value))
    )
