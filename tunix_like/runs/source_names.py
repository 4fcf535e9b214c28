"""Finds the variables in a user's file whose values differ each time that it runs, such as a start time or a key."""

import ast
import collections
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

# Functions that give another value in each process.
UNREPEATABLE = re.compile(
    r"(time|monotonic|perf_counter|process_time)(_ns)?|(utc)?now|today|strftime|ctime|uuid\d|getpid|gethostname"
    r"|mk[ds]?temp|\w*Temporary\w+|token_(hex|urlsafe|bytes)|urandom"
)
# Names of environment variables and attributes that say where a service is, or how to get in.
PLACE_OR_KEY = re.compile(
    r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|URL|BASE|ENDPOINT|HOST|HOSTNAME|PORT|ADDR|ADDRESS|RANK|DIR|HOME|PATH|ID)$",
    re.IGNORECASE,
)


class Assignments(NamedTuple):
    """By the name of the variable or attribute, in whatever scope."""

    written: dict[str, list[str]]  # the expressions that are assigned to it
    unrepeatable: set[str]


def assignments_in(filename: str) -> Assignments:
    """They are empty if the source can't be had."""
    return _assignments("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=64)
def _assignments(source: str) -> Assignments:
    try:
        pairs = list(_targets_and_values(ast.parse(source)))
    except SyntaxError:  # such as a notebook's cell with commands in it
        pairs = []
    written = collections.defaultdict(list)
    for name, value in pairs:
        written[name].append(ast.unparse(value))
    unrepeatable: set[str] = set()
    while more := {
        name
        for name, value in pairs
        if name not in unrepeatable and _is_unrepeatable(value, unrepeatable)
    }:
        unrepeatable |= more
    return Assignments(dict(written), unrepeatable)


def _targets_and_values(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                values = node.value.elts if isinstance(node.value, ast.Tuple) else []
                for i, part in enumerate(parts):
                    if name := _name(part):
                        yield name, values[i] if len(values) == len(parts) > 1 else node.value


def _name(node: ast.AST) -> str:
    return (
        node.id
        if isinstance(node, ast.Name)
        else node.attr
        if isinstance(node, ast.Attribute)
        else ""
    )


def _is_unrepeatable(value: ast.expr, known: set[str]) -> bool:
    nodes = list(ast.walk(value))
    names = set(map(_name, nodes))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    texts = [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    reads_place_or_key = bool(names & {"environ", "getenv"}) and any(
        map(PLACE_OR_KEY.search, texts)
    )
    return (
        bool(names & known)
        or reads_place_or_key
        or any(UNREPEATABLE.fullmatch(_name(call.func)) or _orders_a_set(call) for call in calls)
    )


def _orders_a_set(call: ast.Call) -> bool:
    """The order of a set of strings differs between processes."""
    sets = [
        argument
        for argument in call.args
        if isinstance(argument, ast.Set | ast.SetComp)
        or (isinstance(argument, ast.Call) and _name(argument.func) == "set")
    ]
    return bool(sets) and _name(call.func) in ("list", "tuple", "join")
