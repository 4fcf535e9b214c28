"""Short digests of data and of users' code, which are the same in every process."""

import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import json
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

# A longer list or dict gets one digest, and not one for each item.
MOST_ITEMS_APART = 64
MOST_DEPTH = 32
LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
# Instructions that assign to a variable which outlives the call.
ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF")


def of_data(value: Any) -> int:
    """A 64-bit digest of a row or other plain data. The order of the outermost keys does not count."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    text = json.dumps(value, skipkeys=True, default=_as_data)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _as_data(value: Any) -> Any:
    """What stands for a value that JSON has no form for."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(of_data, value))
    if isinstance(value, Mapping):
        return dict(value)
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def of_code(roots: Mapping[str, Any], opaque: tuple[type, ...] = ()) -> dict[str, int]:
    """A digest for each function and value that decides what the roots do, by a path such as "reward > THRESHOLD".

    The user's own functions and classes count by their bytecode, so comments and layout don't, and lead on to what
    they name. A library's functions count by their names and the values that they were made with.

    Args:
        roots: Functions, classes and objects, by what they are for.
        opaque: Types whose instances count by their names alone.
    """
    walk = _Walk(opaque)
    for path, root in roots.items():
        walk.visit(path, root, frozenset())
    return walk.digests


class _Walk:
    def __init__(self, opaque: tuple[type, ...]) -> None:
        self.digests: dict[str, int] = {}
        self._opaque = opaque
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}  # it holds each object, so that no id is used twice

    def visit(self, path: str, value: Any, names: frozenset[str]) -> None:
        """`names` are those that the code which reads `value` mentions. No other attribute of it can matter."""
        if value is None or isinstance(value, str | bytes | numbers.Number | np.generic):
            self.digests[path] = of_data(None if _is_place_or_key(value) else value)
            return
        key = id(value), frozenset() if inspect.isroutine(value) or inspect.isclass(value) else names
        if key in self._seen or path.count(">") > MOST_DEPTH:
            return
        self._seen[key] = value
        content, parts, names = self._open(value, names)
        self.digests[path] = of_data(content)
        for name, part in parts.items():
            self.visit(f"{path} > {name}", part, names)

    def _open(self, value: Any, names: frozenset[str]) -> tuple[Any, Mapping[Any, Any], frozenset[str]]:
        """What the value is in itself, the values that it leads to, and the names that are read from those."""
        if isinstance(value, self._opaque):
            return type(value).__name__, {}, names
        if isinstance(value, dict | list | tuple):
            if len(value) > MOST_ITEMS_APART:
                return value.copy() if isinstance(value, dict) else list(value), {}, names
            return len(value), dict(value if isinstance(value, dict) else enumerate(value)), names
        if isinstance(value, set | frozenset | np.ndarray):
            return value.copy(), {}, names
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags], {}, names
        if isinstance(value, functools.partial):
            return "partial", {"function": value.func, "arguments": value.args, **value.keywords}, names
        if inspect.ismethod(value):
            return value.__name__, {"self": value.__self__, "function": value.__func__}, _names_in(value.__func__)
        if inspect.isfunction(value):
            return _function_content(value), _read_by(value), _names_in(value)
        if inspect.isclass(value):
            return value.__name__, members(value), _names_in(value)
        if inspect.ismodule(value):
            return None, _attributes(value, names) if _is_users(value) else {}, names
        holds_settings = isinstance(value, argparse.Namespace | types.SimpleNamespace | optax.MultiSteps)
        if holds_settings or _is_users(type(value)):
            names |= _names_in(type(value))
            return None, {"class": type(value)} | _attributes(value, names), names
        # Decorators such as functools.cache and jax.jit keep the function that they wrap.
        return type(value).__name__, _attributes(value, frozenset(["__wrapped__"])), names


def _is_place_or_key(value: Any) -> bool:
    """Addresses, temporary folders and keys from the environment may differ each time that a job starts."""
    if not isinstance(value, str):
        return False
    return bool(re.match(r"(\w+:/)?/\S+$", value)) or (len(value) >= 16 and value in os.environ.values())


def _is_users(thing: Any) -> bool:
    """Whether a function, class or module comes from a script, a notebook or a file that is not installed."""
    if inspect.isfunction(thing):
        name, file = thing.__globals__.get("__name__", ""), thing.__globals__.get("__file__")
    else:
        name = thing.__name__ if inspect.ismodule(thing) else thing.__module__
        file = getattr(sys.modules.get(name), "__file__", None)
    if name == "__main__" or file is None:
        return name not in sys.builtin_module_names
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
    instructions = [one for one in _instructions(function) if one.opname not in ("NOP", "EXTENDED_ARG")]
    return [
        (one.opname, None if inspect.iscode(one.argval) or one.opcode in dis.hasjrel else one.argval)
        for one in instructions
    ]


def _read_by(function: types.FunctionType) -> dict[str, Any]:
    """The defaults, the enclosing variables and, for the user's own function, the globals that it only reads."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    read = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False)) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # it has been given a value
            read[name] = cell.cell_contents
    if not _is_users(function):
        return read
    instructions = _instructions(function)
    for instruction in instructions:
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
            read[instruction.argval] = function.__globals__[instruction.argval]
    assigned = {instruction.argval for instruction in instructions if instruction.opname in ASSIGNMENTS}
    return {name: value for name, value in read.items() if name not in assigned}


def members(cls: type) -> dict[str, Any]:
    """The methods and constants that the user wrote in a class and its bases."""
    found: dict[str, Any] = {}
    for base in filter(_is_users, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            is_written_method = inspect.isfunction(member) and member.__code__.co_filename != "<string>"
            if not name.startswith("_") or (is_written_method and name != "__repr__"):
                found[name] = member
    return found


def _names_in(thing: Any) -> frozenset[str]:
    """The attribute and global names that a function or the methods of a class mention."""
    functions = filter(inspect.isfunction, members(thing).values() if inspect.isclass(thing) else [thing])
    return frozenset(name for one in functions for code in _code_objects(one.__code__) for name in code.co_names)


def _attributes(value: Any, names: frozenset[str]) -> dict[str, Any]:
    """Those that the object holds itself. No property is run."""
    held = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):  # it may have slots
        held |= {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {name: held[name] for name in sorted(names) if name in held}
