"""Finds reward functions, and calls them with the columns that they take."""

import copy
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tunix_like import registry
from tunix_like.data.rows import LocatedRow, blaming
from tunix_like.errors import UserError, require
from tunix_like.rewards import results, user_code

RewardFn = Callable[..., Any]


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Runs a Python file once, as a module that can import its neighbours."""
    require(path.is_file(), f"There is no file {path}.")
    name = f"_user_{path.stem}"
    while name in sys.modules:  # a file of the same name in another folder
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    with user_code.blaming(f"Importing {path}"):
        spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a worker process has no such module to import
    return module


def scorer(reward: RewardFn | str, /, **options: Any) -> RewardFn:
    """A function as it is, a registered name, or `file.py:function`, with `options` as its keyword arguments."""
    found = reward if callable(reward) else _find(reward)
    try:
        inspect.signature(found).bind_partial(**options)
    except TypeError as error:
        raise UserError(f"The options of the reward {name_of(found)} are wrong: {error}") from error
    if isinstance(found, type):
        with user_code.blaming(f"Making the reward {name_of(found)}"):
            return found(**options)
    return functools.partial(found, **options) if options else found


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
    return (
        name_of(fn.func)
        if isinstance(fn, functools.partial)
        else getattr(fn, "__name__", type(fn).__name__)
    )


def options_of(fn: RewardFn) -> Mapping[str, Any]:
    return fn.keywords if isinstance(fn, functools.partial) else getattr(fn, "options", {})


def signature(fn: RewardFn) -> inspect.Signature:
    """Without the options that were given, which no column may override."""
    found, bound = inspect.signature(fn), fn.keywords if isinstance(fn, functools.partial) else {}
    return found.replace(
        parameters=[parameter for name, parameter in found.parameters.items() if name not in bound]
    )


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


def row_check_of(fn: RewardFn) -> Callable[[LocatedRow], None] | None:
    """A reward function may carry `check_row(row)`, which raises `UserError` for a row that it could not score."""
    if isinstance(fn, functools.partial) and not hasattr(fn, "check_row"):
        return row_check_of(fn.func)
    return getattr(fn, "check_row", None)


def check_rows(fn: RewardFn, rows: Sequence[LocatedRow]) -> None:
    """Gives each row to the function's `check_row`, if it has one. An error names the row."""
    check_row = row_check_of(fn)
    if check_row is None:
        return
    for row in rows:
        with blaming(row.where):
            if user_code.is_built_in(check_row):
                check_row(row)
            else:
                user_code.call(f"The check_row of {name_of(fn)}", check_row, row)


def copied_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Each completion gets a copy of its own, although the samples of one row start from the same objects."""

    def copied_column(name: str, column: Any) -> Any:
        if not isinstance(column, list):
            return user_code.copied(column)
        if name == "completion_ids":  # millions of numbers, none of which needs a look
            return [copy.copy(ids) for ids in column]
        return [user_code.copied(value) for value in column]

    return {name: copied_column(name, column) for name, column in columns.items()}


def _arguments_for(fn: RewardFn, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that a function takes. Only users' functions get copies, since the built-in ones edit nothing."""
    check_columns(fn, columns.keys() - {"prompts", "completions"})
    parameters = signature(fn).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = (columns.keys() if takes_all else parameters.keys()) - getattr(
        fn, "keywords", {}
    ).keys()
    arguments = {name: column for name, column in columns.items() if name in wanted}
    return arguments if user_code.is_built_in(fn) else copied_columns(arguments)


def score(fns: Sequence[RewardFn], columns: Mapping[str, Any]) -> list[results.Scores]:
    """Calls each function. The plain ones run in turn on this thread, while the async ones run side by side."""
    culprits = [f"The reward function {name_of(fn)}" for fn in fns]

    def checked(i: int, result: Any) -> results.Scores:
        return results.as_scores(
            result, len(columns["completions"]), columns.get("completion_ids"), culprits[i]
        )

    scores: dict[int, results.Scores] = {}
    pending: dict[int, user_code.AsyncCall] = {}
    try:
        for i, fn in enumerate(fns):
            arguments = _arguments_for(fn, columns)
            with user_code.blaming(culprits[i]):
                result = fn(**arguments)
            if inspect.isawaitable(result):
                pending[i] = user_code.AsyncCall(culprits[i], result)
            else:
                scores[i] = checked(i, result)
        for i, call in pending.items():
            scores[i] = checked(i, call.result())
    finally:
        for call in pending.values():
            call.cancel()
    return [scores[i] for i in range(len(fns))]
