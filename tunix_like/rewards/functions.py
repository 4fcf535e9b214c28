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
from tunix_like.registry import is_built_in
from tunix_like.rewards import results, user_code

RewardFn = Callable[..., Any]
# A reward function's arguments by name. Each is a list with a value for each completion.
Columns = Mapping[str, Any]


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Runs a Python file once, as a module that can import its neighbours."""
    require(path.is_file(), f"There is no file {path}.")
    name = f"_user_{path.stem}"
    while name in sys.modules:  # a file of the same name in another folder has taken it
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))
    with user_code.naming_failures(f"Importing {path}"):
        spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a worker process has no such module to import
    return module


def scorer(reward: RewardFn | str, /, **options: object) -> RewardFn:
    """Returns the reward function that `reward` stands for.

    Args:
        reward: A function, a class, a registered name, or `file.py:function`.
        **options: Keyword arguments, which are bound to a function or given to a class.
    """
    fn = reward if callable(reward) else _find_by_name(reward)
    try:
        inspect.signature(fn).bind_partial(**options)
    except TypeError as error:
        raise UserError(f"The options of the reward {name_of(fn)} are wrong: {error}") from error
    if isinstance(fn, type):
        with user_code.naming_failures(f"Making the reward {name_of(fn)}"):
            return fn(**options)
    return functools.partial(fn, **options) if options else fn


def _find_by_name(reward: str) -> RewardFn:
    require(isinstance(reward, str), f"A reward must be a function or a name, not {reward!r:.80}.")
    file, _, name = reward.rpartition(":")
    if not file:
        return registry.scorers[reward]
    module = import_file(Path(file).expanduser().resolve())
    fn = getattr(module, name, None)
    if not callable(fn):
        raise UserError(f"{file} has no function {name!r}.")
    return fn


def name_of(fn: RewardFn) -> str:
    """Returns the name of a function, or of the class of a callable object."""
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def options_of(fn: RewardFn) -> Mapping[str, Any]:
    """Returns the keyword arguments that are bound to a function, or an object's `options`."""
    if isinstance(fn, functools.partial):
        return fn.keywords
    return getattr(fn, "options", {})


def signature(fn: RewardFn) -> inspect.Signature:
    """Returns the function's signature without its bound options, which no column may override."""
    full_signature = inspect.signature(fn)
    if not isinstance(fn, functools.partial):
        return full_signature
    parameters = full_signature.parameters.values()
    unbound = [parameter for parameter in parameters if parameter.name not in fn.keywords]
    return full_signature.replace(parameters=unbound)


def check_columns(fn: RewardFn, columns: Collection[str]) -> None:
    """Refuses a function that needs an argument which neither the learner nor the data supplies."""
    available = {"prompts", "completions", *columns}
    for name, parameter in signature(fn).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and name not in available:
            raise UserError(
                f"The reward function {name_of(fn)} needs a column {name!r}. "
                f"Besides prompts and completions there are: {', '.join(sorted(columns))}."
            )


def row_check_of(fn: RewardFn) -> Callable[[LocatedRow], None] | None:
    """Returns the function's `check_row`, or None if it has none.

    A reward function may carry `check_row(row)`, which raises `UserError` for a row that it could
    not score.
    """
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
            if is_built_in(check_row):
                check_row(row)
            else:
                user_code.call(f"The check_row of {name_of(fn)}", check_row, row)


def copied_columns(columns: Columns) -> dict[str, Any]:
    """Returns a copy in which no two completions share a value, as the samples of a row do."""
    return {name: _copied_column(name, column) for name, column in columns.items()}


def _copied_column(name: str, column: object) -> object:
    if not isinstance(column, list):
        return user_code.copied(column)
    if name == "completion_ids":
        # These are millions of integers, for which a shallow copy is enough and much quicker.
        return [copy.copy(ids) for ids in column]
    return [user_code.copied(value) for value in column]


def _arguments_for(fn: RewardFn, columns: Columns) -> dict[str, Any]:
    """Returns the columns that a function takes. A user's function gets copies, to edit at will."""
    check_columns(fn, columns.keys() - {"prompts", "completions"})
    parameters = signature(fn).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    bound_options = getattr(fn, "keywords", {})
    arguments = {}
    for name, column in columns.items():
        if (takes_all or name in parameters) and name not in bound_options:
            arguments[name] = column
    return arguments if is_built_in(fn) else copied_columns(arguments)


def call_all(fns: Sequence[RewardFn], columns: Columns) -> list[results.Scores]:
    """Calls each reward function, and returns their checked scores in the same order.

    The plain functions run in turn on this thread, while the async ones run side by side.
    """
    count = len(columns["completions"])
    completion_ids = columns.get("completion_ids")
    scores: dict[int, results.Scores] = {}
    pending: dict[int, user_code.AsyncCall] = {}
    try:
        for index, fn in enumerate(fns):
            culprit = f"The reward function {name_of(fn)}"
            arguments = _arguments_for(fn, columns)
            with user_code.naming_failures(culprit):
                result = fn(**arguments)
            if inspect.isawaitable(result):
                pending[index] = user_code.AsyncCall(culprit, result)
            else:
                scores[index] = results.as_scores(result, count, completion_ids, culprit)
        for index, call in pending.items():
            scores[index] = results.as_scores(call.result(), count, completion_ids, call.culprit)
    finally:
        for call in pending.values():
            call.cancel()
    return [scores[index] for index in range(len(fns))]
