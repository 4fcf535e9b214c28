"""Inspects Python functions without running them: whose they are, what they do and what they read.

`code_digests` hashes these results, and checkpoints store the hashes. So a change to a result
would stop runs from resuming.
"""

import ast
import dis
import importlib.util
import inspect
import os
import sys
import sysconfig
import types
from pathlib import Path

from tunix_like.runs import source_names

LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    str(Path(__file__).parents[1]),  # this package, which may be run from a clone
)
# Instructions that assign to a variable which outlives the call.
STORE_INSTRUCTIONS = ("STORE_GLOBAL", "STORE_DEREF")
# A docstring or a change of layout can add these instructions.
PADDING_INSTRUCTIONS = ("NOP", "EXTENDED_ARG")


def is_user_code(definition: types.FunctionType | types.ModuleType | type) -> bool:
    """Returns whether it comes from a script, a notebook or a file that is not installed."""
    if inspect.isfunction(definition):
        module_name = definition.__globals__.get("__name__", "")
        file = definition.__globals__.get("__file__")
    else:
        module_name = definition.__name__ if inspect.ismodule(definition) else definition.__module__
        file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or file is None:
        return module_name not in sys.builtin_module_names
    return _is_user_file(file)


def _is_user_file(file: str) -> bool:
    return not file.startswith(LIBRARY_FOLDERS) and "-packages" not in file


def mentioned_names(function: types.FunctionType) -> set[str]:
    """Returns the globals, attributes and string constants that appear in a function."""
    names: set[str] = set()
    for code in _nested_code(function.__code__):
        names.update(code.co_names)
        names.update(constant for constant in code.co_consts if isinstance(constant, str))
    return names


def normalized_bytecode(function: types.FunctionType) -> list[tuple[str, object]]:
    """Returns each operation with its argument, in a form that comments and layout don't change."""
    operations = []
    for instruction in _instructions(function):
        if instruction.opname in PADDING_INSTRUCTIONS:
            continue
        # Padding moves the targets of jumps. An inner function's instructions are listed anyway.
        is_jump = instruction.opcode in dis.hasjrel
        argument = None if is_jump or inspect.iscode(instruction.argval) else instruction.argval
        operations.append((instruction.opname, argument))
    return operations


def values_read_by(function: types.FunctionType) -> dict[str, object]:
    """Returns the values that a function reads besides its arguments, by name.

    These are its defaults and its closure. A function of the user's also gives its globals, the
    modules that it imports (as "import NAME") and environment variables (as "$NAME").
    """
    values = _defaults(function) | _closure(function)
    if not is_user_code(function):
        return values

    instructions = _instructions(function)
    reads_environment = any(
        instruction.argval in ("environ", "getenv") for instruction in instructions
    )
    for instruction in instructions:
        name = instruction.argval
        if not isinstance(name, str):
            continue
        if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
            values[name] = function.__globals__[name]
        elif instruction.opname == "IMPORT_NAME":
            values[f"import {name}"] = _source_of_user_module(name)
        elif instruction.opname == "LOAD_CONST" and reads_environment and _may_be_a_setting(name):
            values[f"${name}"] = os.environ.get(name)

    # The function may already have changed a variable that it assigns to, such as a counter.
    # So the expressions that are assigned to the variable stand in for its present value.
    expressions = source_names.assignments_in(function.__code__.co_filename).written
    for instruction in instructions:
        if instruction.opname in STORE_INSTRUCTIONS and instruction.argval in values:
            values[instruction.argval] = "\n".join(expressions.get(instruction.argval, []))
    return values


def _may_be_a_setting(name: str) -> bool:
    """Returns whether a string could name an environment variable that is no key or address."""
    return name.isidentifier() and not source_names.PLACE_OR_KEY.search(name)


def _defaults(function: types.FunctionType) -> dict[str, object]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    # Positional defaults belong to the last parameters.
    positional = zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _closure(function: types.FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    empty_cell = types.CellType()
    return {name: cell.cell_contents for name, cell in cells if cell != empty_cell}


def _source_of_user_module(name: str) -> str | None:
    """Returns a module's source without comments, if it is the user's. Nothing is imported."""
    package, *submodules = name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a relative import, or a module without a file
        return None
    if spec is None:
        return None
    if submodules:
        folders = spec.submodule_search_locations or []
        candidates = [Path(folder, *submodules).with_suffix(".py") for folder in folders]
    else:
        candidates = [Path(spec.origin or "")]
    for file in candidates:
        if file.suffix == ".py" and file.is_file() and _is_user_file(str(file)):
            return ast.unparse(ast.parse(file.read_bytes()))
    return None


def _instructions(function: types.FunctionType) -> list[dis.Instruction]:
    instructions: list[dis.Instruction] = []
    for code in _nested_code(function.__code__):
        instructions += dis.get_instructions(code)
    return instructions


def _nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Returns `code`, followed by that of the functions and comprehensions within it."""
    nested = [code]
    for constant in code.co_consts:
        if inspect.iscode(constant):
            nested += _nested_code(constant)
    return nested
