"""Finds the variables in a user's file whose values differ each time that it runs.

A start time and a service's key are examples. A change in them does not make a run another job.
"""

import ast
import collections
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

# These functions give another value in each process.
UNREPEATABLE = re.compile(
    r"(time|monotonic|perf_counter|process_time)(_ns)?|(utc)?now|today|strftime|ctime"
    r"|uuid\d|getpid|gethostname"
    r"|mk[ds]?temp|\w*Temporary\w+"
    r"|token_(hex|urlsafe|bytes)|urandom"
)
# An environment variable or attribute with such a name says where a service is, or how to get in.
PLACE_OR_KEY = re.compile(
    r"(^|_)"
    r"(KEY|TOKEN|SECRET|PASSWORD|URL|BASE|ENDPOINT|HOST|HOSTNAME|PORT|ADDR|ADDRESS"
    r"|RANK|DIR|HOME|PATH|ID)$",
    re.IGNORECASE,
)


class Assignments(NamedTuple):
    """What a file assigns. Variables and attributes are known by name alone, in whatever scope.

    Attributes:
        written: For each name, the source of the expressions that are assigned to it.
        unrepeatable: The names whose values may differ each time that the file runs.
    """

    written: dict[str, list[str]]
    unrepeatable: set[str]


class _Assignment(NamedTuple):
    name: str
    value: ast.expr


def assignments_in(filename: str) -> Assignments:
    """Returns a file's assignments. There are none if its source can't be read or parsed."""
    source = "".join(linecache.getlines(filename))
    return _assignments_in_source(source)


@functools.lru_cache(maxsize=64)
def _assignments_in_source(source: str) -> Assignments:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold shell commands.
        return Assignments({}, set())
    assignments = list(_find_assignments(tree))
    written = collections.defaultdict(list)
    for name, value in assignments:
        written[name].append(ast.unparse(value))
    return Assignments(dict(written), _unrepeatable_names(assignments))


def _find_assignments(tree: ast.AST) -> Iterator[_Assignment]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _unpack(target, node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield from _unpack(node.target, node.value)


def _unpack(target: ast.expr, value: ast.expr) -> Iterator[_Assignment]:
    """Gives each name its own value in `a, b = x, y`, and the whole value in `a, b = f()`."""
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    values = [value] * len(targets)
    if len(targets) > 1 and isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
        values = value.elts
    for one_target, one_value in zip(targets, values, strict=True):
        if name := _name(one_target):
            yield _Assignment(name, one_value)


def _name(node: ast.AST) -> str:
    """Returns "x" for both `x` and `self.x`, and an empty string for any other node."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ""


def _unrepeatable_names(assignments: list[_Assignment]) -> set[str]:
    """What is computed from such a name is one too, so this searches until it finds no more."""
    known: set[str] = set()
    while True:
        found = {
            name
            for name, value in assignments
            if name not in known and _is_unrepeatable(value, known)
        }
        if not found:
            return known
        known |= found


def _is_unrepeatable(value: ast.expr, known: set[str]) -> bool:
    """Returns whether an expression may differ between runs, given names that are `known` to."""
    nodes = list(ast.walk(value))
    reads_known_name = any(_name(node) in known for node in nodes)
    if reads_known_name or _reads_place_or_key(nodes):
        return True
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return any(UNREPEATABLE.fullmatch(_name(call.func)) or _orders_a_set(call) for call in calls)


def _reads_place_or_key(nodes: list[ast.AST]) -> bool:
    """Returns whether an expression's nodes read an environment variable such as API_KEY."""
    reads_environment = any(_name(node) in ("environ", "getenv") for node in nodes)
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    texts = [constant for constant in constants if isinstance(constant, str)]
    return reads_environment and any(PLACE_OR_KEY.search(text) for text in texts)


def _orders_a_set(call: ast.Call) -> bool:
    """Returns whether a call exposes a set's order, which for strings differs between processes."""
    keeps_order = _name(call.func) in ("list", "tuple", "join")
    return keeps_order and any(_is_set(argument) for argument in call.args)


def _is_set(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return _name(node.func) == "set"
    return isinstance(node, ast.Set | ast.SetComp)
