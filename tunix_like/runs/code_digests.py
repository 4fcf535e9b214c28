"""Digests of the user's code and of the values that it reads, which tell a rerun whether that code is the same."""

import argparse
import ast
import dataclasses
import dis
import functools
import importlib.util
import inspect
import logging
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
import optax

from tunix_like import digests
from tunix_like.config.training import TrainingConfig
from tunix_like.training import source_names

# A longer list or dict gets one digest, and not one for each item.
MOST_ITEMS_APART = 64
MOST_DEPTH = 32
LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
# Instructions that assign to a variable which outlives the call.
ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF")
# A script may keep these in one dict with its reward's settings. A rerun compares them on their own.
RUN_SETTINGS = {field.name for field in dataclasses.fields(TrainingConfig)} | {
    "steps",
    "epochs",
    "num_train_epochs",
}


def of_code(roots: Mapping[str, Any], opaque: tuple[type, ...] = ()) -> dict[str, int]:
    """A digest for each function and value that decides what the roots do, by a path such as "reward > THRESHOLD".

    The user's own functions and classes count by their bytecode, so comments and layout don't, and lead on to what
    they name. A library's functions and objects count by their names and the plain values that they were made with.

    Args:
        roots: Functions, classes and objects, by what they are for.
        opaque: Types whose instances count by their names alone.
    """
    known = _Known()
    while True:  # an attribute that one function names may lead to more functions
        before = known.size()
        walk = _Walk(known, opaque)
        for path, root in roots.items():
            walk.visit(path, root)
        if known.size() == before:
            return walk.digests


@dataclasses.dataclass
class _Known:
    """What the code that has been reached says."""

    names: set[str] = dataclasses.field(default_factory=set)  # no attribute but these can matter
    # Variables whose values differ in each process count by the expressions that make them, and so do those values.
    as_written: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unrepeatable_ids: set[int] = dataclasses.field(default_factory=set)

    def size(self) -> int:
        return len(self.names) + len(self.as_written) + len(self.unrepeatable_ids)

    def read(self, function: types.FunctionType) -> None:
        for code in _code_objects(function.__code__):
            self.names.update(
                code.co_names, (text for text in code.co_consts if isinstance(text, str))
            )
        if _is_users(function):
            written, unrepeatable = source_names.assignments_in(function.__code__.co_filename)
            self.as_written |= {name: written[name] for name in unrepeatable}
            values = (function.__globals__.get(name) for name in unrepeatable)
            self.unrepeatable_ids.update(
                id(value) for value in values if isinstance(value, str | float | PurePath)
            )


class _Walk:
    def __init__(self, known: _Known, opaque: tuple[type, ...]) -> None:
        self.digests: dict[str, int] = {}
        self._known = known
        self._opaque = opaque
        self._seen: dict[int, Any] = {}  # it holds each object, so that no id is used twice

    def visit(self, path: str, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | numbers.Number | np.generic | PurePath):
            is_unrepeatable = id(value) in self._known.unrepeatable_ids
            self.digests[path] = digests.of_data(None if is_unrepeatable else _without_place(value))
            return
        if id(value) in self._seen or path.count(">") > MOST_DEPTH:
            return
        self._seen[id(value)] = value
        content, parts = self._open(value)
        self.digests[path] = digests.of_data(content)
        for name, part in parts.items():
            self.visit(f"{path} > {name}", part)

    def _open(self, value: Any) -> tuple[Any, Mapping[Any, Any]]:
        """What the value is in itself, and the values that it leads to."""
        if isinstance(value, (*self._opaque, logging.Logger)):
            return type(value).__name__, {}
        if isinstance(value, dict | list | tuple):
            return self._open_collection(value)
        if isinstance(value, set | frozenset):
            return value.copy(), {}
        if isinstance(value, np.ndarray | jax.Array):
            return value, {}
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags], {}
        if isinstance(value, functools.partial):
            return "partial", {"function": value.func, "arguments": value.args, **value.keywords}
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return value.__name__, {
                "self": value.__self__,
                "function": getattr(value, "__func__", None),
            }
        if inspect.isfunction(value):
            self._known.read(value)
            return _function_content(value), self._repeatable(
                _read_by(value) | self._named_attributes(value)
            )
        if inspect.isclass(value):
            return value.__name__, self._repeatable(members(value))
        if inspect.ismodule(value):
            return None, self._repeatable(self._named_attributes(value)) if _is_users(value) else {}
        return self._open_instance(value)

    def _open_collection(self, value: dict | list | tuple) -> tuple[Any, Mapping[Any, Any]]:
        if len(value) > MOST_ITEMS_APART:
            return value.copy() if isinstance(value, dict) else list(value), {}
        if not isinstance(value, dict):
            return len(value), dict(enumerate(value))
        unread = RUN_SETTINGS - self._known.names if self._known.names & value.keys() else set()
        return len(value), {key: item for key, item in value.copy().items() if key not in unread}

    def _open_instance(self, value: Any) -> tuple[Any, Mapping[Any, Any]]:
        holds_settings = isinstance(
            value, argparse.Namespace | types.SimpleNamespace | optax.MultiSteps
        )
        if holds_settings or dataclasses.is_dataclass(value) or _is_users(type(value)):
            return None, {"class": type(value)} | self._repeatable(self._named_attributes(value))
        plain = digests.plain_attributes(value)
        parts = {
            name: part for name, part in plain.items() if not source_names.PLACE_OR_KEY.search(name)
        }
        # Wrappers such as functools.cache, jax.jit and np.vectorize keep the user's function.
        held = dict(getattr(value, "__dict__", {}))
        parts |= {
            name: part
            for name, part in held.items()
            if inspect.isfunction(part) and _is_users(part)
        }
        return type(value).__name__, parts

    def _named_attributes(self, value: Any) -> dict[str, Any]:
        """Those that the object holds itself. No property is run."""
        held = dict(getattr(value, "__dict__", {}))
        for name in self._known.names:
            is_slot = isinstance(getattr(type(value), name, None), types.MemberDescriptorType)
            if is_slot and not name.startswith("__") and hasattr(value, name):
                held[name] = getattr(value, name)
        return {name: held[name] for name in sorted(self._known.names & held.keys())}

    def _repeatable(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A function, a class or an object of the user's is followed even if it was made with a start time or a key."""

        def is_followed(value: Any) -> bool:
            return callable(value) or _is_users(type(value))

        written = self._known.as_written
        return {
            name: "\n".join(written[name]) if name in written and not is_followed(value) else value
            for name, value in variables.items()
        }


def _without_place(value: Any) -> Any:
    """An address does not count, and of a path only the file's name does: a job may move."""
    if isinstance(value, str) and re.fullmatch(r"\w+://\S+", value):
        return None
    if isinstance(value, PurePath) or (
        isinstance(value, str) and re.fullmatch(r"(/[^/\s]+){2,}", value)
    ):
        return PurePath(value).name
    return value


def _is_users(thing: Any) -> bool:
    """Whether a function, class or module comes from a script, a notebook or a file that is not installed."""
    if inspect.isfunction(thing):
        name, file = thing.__globals__.get("__name__", ""), thing.__globals__.get("__file__")
    else:
        name = thing.__name__ if inspect.ismodule(thing) else thing.__module__
        file = getattr(sys.modules.get(name), "__file__", None)
    if name == "__main__" or file is None:
        return name not in sys.builtin_module_names
    return _is_users_file(file)


def _is_users_file(file: str) -> bool:
    return not file.startswith(LIBRARY_FOLDERS) and "-packages" not in file


def _code_objects(code: types.CodeType) -> list[types.CodeType]:
    """`code`, and that of the functions and comprehensions within it."""
    inner = [constant for constant in code.co_consts if inspect.iscode(constant)]
    return [code, *(nested for one in inner for nested in _code_objects(one))]


def _instructions(function: types.FunctionType) -> list[dis.Instruction]:
    return [one for code in _code_objects(function.__code__) for one in dis.get_instructions(code)]


def _function_content(function: types.FunctionType) -> Any:
    if not _is_users(function):
        return function.__qualname__
    # A docstring or a change of layout can add such instructions, and so move the targets of jumps.
    instructions = [
        one for one in _instructions(function) if one.opname not in ("NOP", "EXTENDED_ARG")
    ]
    return [
        (
            one.opname,
            None if inspect.iscode(one.argval) or one.opcode in dis.hasjrel else one.argval,
        )
        for one in instructions
    ]


def _read_by(function: types.FunctionType) -> dict[str, Any]:
    """The defaults and enclosing variables. For the user's own function, also its globals, imports and environment."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    read = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False)) | (
        function.__kwdefaults__ or {}
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # it has been given a value
            read[name] = cell.cell_contents
    if not _is_users(function):
        return read

    instructions = _instructions(function)
    reads_environment = any(one.argval in ("environ", "getenv") for one in instructions)
    for opname, name in (
        (one.opname, one.argval) for one in instructions if isinstance(one.argval, str)
    ):
        if opname == "LOAD_GLOBAL" and name in function.__globals__:
            read[name] = function.__globals__[name]
        elif opname == "IMPORT_NAME":
            read[f"import {name}"] = _source_of_module(name)
        elif (
            opname == "LOAD_CONST"
            and reads_environment
            and not source_names.PLACE_OR_KEY.search(name)
        ):
            read |= {f"${name}": os.environ.get(name)} if name.isidentifier() else {}
    written = source_names.assignments_in(code.co_filename).written
    for name in {one.argval for one in instructions if one.opname in ASSIGNMENTS} & read.keys():
        read[name] = "\n".join(
            written.get(name, [])
        )  # a counter or the like, which an earlier run may have moved
    return read


def _source_of_module(name: str) -> str | None:
    """The code of a module of the user's that a function imports when it is called. Nothing is imported here."""
    package, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a relative import, or a module without a file
        return None
    if spec is None:
        return None
    folders = spec.submodule_search_locations or []
    files = (
        [Path(folder, *inner).with_suffix(".py") for folder in folders]
        if inner
        else [Path(spec.origin or "")]
    )
    own = [
        file
        for file in files
        if file.suffix == ".py" and file.is_file() and _is_users_file(str(file))
    ]
    return ast.unparse(ast.parse(own[0].read_bytes())) if own else None


def members(cls: type) -> dict[str, Any]:
    """The methods and constants that the user wrote in a class and its bases."""
    found: dict[str, Any] = {}
    for base in filter(_is_users, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, property | functools.cached_property):
                member = member.fget if isinstance(member, property) else member.func
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            is_written_method = (
                inspect.isfunction(member) and member.__code__.co_filename != "<string>"
            )
            if not name.startswith(("__", "_abc_")) or (is_written_method and name != "__repr__"):
                found[name] = member
    return found
