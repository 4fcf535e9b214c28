"""Digests of the user's code and the values that it reads, so a resumed run can tell if it changed.

Starting from a root such as a reward function, a walk follows globals, closures and attributes,
and records a digest for each value that it reaches. Checkpoints store these digests, so a change
to their paths or values would stop runs from resuming.
"""

import argparse
import dataclasses
import functools
import inspect
import logging
import numbers
import re
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from tunix_like import digests
from tunix_like.config.training import TrainingConfig
from tunix_like.runs import code_inspection, source_names
from tunix_like.runs.code_inspection import is_user_code

# A longer list or dict gets one digest as a whole, and not one for each item.
MAX_ITEMS_DIGESTED_SEPARATELY = 64
MAX_DEPTH = 32
# A script may keep these in one dict with its reward's settings. They may change without changing
# the reward, and a resumed run compares them separately.
TRAINING_SETTINGS = {
    *(field.name for field in dataclasses.fields(TrainingConfig)),
    "steps",
    "epochs",
    "num_train_epochs",
}


def of_code(roots: Mapping[str, object], opaque: tuple[type, ...] = ()) -> dict[str, int]:
    """Returns a digest for each function and value that decides what the roots do.

    The user's own functions and classes are digested by their bytecode, so comments and layout
    don't matter, and the walk goes on to whatever they name. A library's functions and objects are
    digested by their names and the plain values that they were made with.

    Args:
        roots: Functions, classes and objects, each under a name for its role.
        opaque: Types whose instances are digested by the type's name alone.

    Returns:
        The digests by the path that leads to each value, such as "reward > THRESHOLD".
    """
    facts = _CodeFacts()
    # A function that is reached late may name an attribute of an object that was visited early.
    # So the walk is repeated until it learns nothing new.
    while True:
        count_before = facts.count()
        walk = _Walk(facts, opaque)
        for path, root in roots.items():
            walk.visit(path, root)
        if facts.count() == count_before:
            return walk.digests


def members(cls: type) -> dict[str, object]:
    """Returns the methods and constants that the user wrote in a class and its bases."""
    user_members = {}
    for base in reversed(cls.__mro__):
        if not is_user_code(base):
            continue
        for name, descriptor in vars(base).items():
            member = _unwrap_method(descriptor)
            is_special = name.startswith(("__", "_abc_"))
            # The methods that `dataclass` generates are compiled from a string.
            is_handwritten = (
                inspect.isfunction(member) and member.__code__.co_filename != "<string>"
            )
            if not is_special or (is_handwritten and name != "__repr__"):
                user_members[name] = member
    return user_members


def _unwrap_method(member: object) -> object:
    """Returns the function within a property, a static method or a class method."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member


@dataclasses.dataclass
class _CodeFacts:
    """What the functions that have been reached so far say about the values around them.

    A variable is unrepeatable if its value differs in each process, as a start time does.

    Attributes:
        mentioned_names: Every name in those functions. No other attribute can affect them.
        unrepeatable_sources: For each unrepeatable variable, the expressions assigned to it.
            They are digested in place of its value.
        unrepeatable_ids: The ids of those values, which may also be reached under other names.
    """

    mentioned_names: set[str] = dataclasses.field(default_factory=set)
    unrepeatable_sources: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unrepeatable_ids: set[int] = dataclasses.field(default_factory=set)

    def count(self) -> int:
        return (
            len(self.mentioned_names) + len(self.unrepeatable_sources) + len(self.unrepeatable_ids)
        )

    def learn_from(self, function: types.FunctionType) -> None:
        self.mentioned_names |= code_inspection.mentioned_names(function)
        if not is_user_code(function):
            return
        assignments = source_names.assignments_in(function.__code__.co_filename)
        for name in assignments.unrepeatable:
            self.unrepeatable_sources[name] = assignments.written[name]
            value = function.__globals__.get(name)
            if isinstance(value, str | float | PurePath):
                self.unrepeatable_ids.add(id(value))


class _Node(NamedTuple):
    """One value of the walk: what is digested for the value itself, and the values it leads to."""

    content: object
    children: Mapping[Any, object] = {}


class _Walk:
    """One depth-first pass over everything that the roots lead to."""

    def __init__(self, facts: _CodeFacts, opaque: tuple[type, ...]) -> None:
        self.digests: dict[str, int] = {}
        self._facts = facts
        self._opaque = (*opaque, logging.Logger)
        # Holding each object keeps it alive, so that Python cannot give its id to another.
        self._visited: dict[int, object] = {}

    def visit(self, path: str, value: object) -> None:
        """Records the digest of `value` under `path`, and visits the values that it leads to."""
        if value is None or isinstance(value, str | bytes | numbers.Number | np.generic | PurePath):
            is_unrepeatable = id(value) in self._facts.unrepeatable_ids
            content = None if is_unrepeatable else _without_location(value)
            self.digests[path] = digests.of_data(content)
            return
        if id(value) in self._visited or path.count(">") > MAX_DEPTH:
            return
        self._visited[id(value)] = value
        node = self._expand(value)
        self.digests[path] = digests.of_data(node.content)
        for name, child in node.children.items():
            self.visit(f"{path} > {name}", child)

    def _expand(self, value: object) -> _Node:
        # Collections are copied here and below, because another thread may be changing them.
        if isinstance(value, self._opaque):
            return _Node(type(value).__name__)
        if isinstance(value, dict):
            return self._expand_dict(value.copy())
        if isinstance(value, list | tuple):
            if len(value) > MAX_ITEMS_DIGESTED_SEPARATELY:
                return _Node(list(value))
            return _Node(len(value), dict(enumerate(value)))
        if isinstance(value, set | frozenset):
            return _Node(value.copy())
        if isinstance(value, np.ndarray | jax.Array):
            return _Node(value)
        if isinstance(value, re.Pattern):
            return _Node([value.pattern, value.flags])
        if isinstance(value, functools.partial):
            children = {"function": value.func, "arguments": value.args, **value.keywords}
            return _Node("partial", children)
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            children = {"self": value.__self__, "function": getattr(value, "__func__", None)}
            return _Node(value.__name__, children)
        if inspect.isfunction(value):
            return self._expand_function(value)
        if inspect.isclass(value):
            return _Node(value.__name__, self._repeatable(members(value)))
        if inspect.ismodule(value):
            if not is_user_code(value):
                return _Node(None)
            return _Node(None, self._repeatable(self._mentioned_attributes(value)))
        return self._expand_instance(value)

    def _expand_dict(self, items: dict[object, object]) -> _Node:
        if len(items) > MAX_ITEMS_DIGESTED_SEPARATELY:
            return _Node(items)
        # If the code picks entries by name, it does not read training settings that it never names.
        mentioned = self._facts.mentioned_names
        is_read_by_name = not mentioned.isdisjoint(items)
        unread = TRAINING_SETTINGS - mentioned if is_read_by_name else set()
        return _Node(len(items), {key: item for key, item in items.items() if key not in unread})

    def _expand_function(self, function: types.FunctionType) -> _Node:
        self._facts.learn_from(function)
        variables = code_inspection.values_read_by(function) | self._mentioned_attributes(function)
        children = self._repeatable(variables)
        if is_user_code(function):
            return _Node(code_inspection.normalized_bytecode(function), children)
        return _Node(function.__qualname__, children)

    def _expand_instance(self, instance: object) -> _Node:
        cls = type(instance)
        holds_settings = dataclasses.is_dataclass(instance) or isinstance(
            instance, argparse.Namespace | types.SimpleNamespace | optax.MultiSteps
        )
        if holds_settings or is_user_code(cls):
            attributes = self._repeatable(self._mentioned_attributes(instance))
            return _Node(None, {"class": cls, **attributes})

        # This is a library's object, of which we take only plain values and the user's functions.
        children: dict[str, object] = {}
        for name, value in digests.plain_attributes(instance).items():
            if not source_names.PLACE_OR_KEY.search(name):
                children[name] = value
        # Wrappers such as functools.cache, jax.jit and np.vectorize hold the user's function.
        for name, attribute in _instance_dict(instance).items():
            if inspect.isfunction(attribute) and is_user_code(attribute):
                children[name] = attribute
        return _Node(cls.__name__, children)

    def _mentioned_attributes(self, instance: object) -> dict[str, object]:
        """Returns the attributes that the code names and the object holds. No property is run."""
        mentioned = self._facts.mentioned_names
        attributes = _instance_dict(instance)
        for name in mentioned:
            is_slot = isinstance(getattr(type(instance), name, None), types.MemberDescriptorType)
            if is_slot and not name.startswith("__") and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
        return {name: attributes[name] for name in sorted(mentioned & attributes.keys())}

    def _repeatable(self, variables: dict[str, object]) -> dict[str, object]:
        """Replaces each unrepeatable value with the source text that makes it.

        Callables and the user's own objects stay, even if they were made with a start time or an
        API key, so that the walk goes on into their code.
        """
        sources = self._facts.unrepeatable_sources
        repeatable = dict(variables)
        for name, value in variables.items():
            if name in sources and not callable(value) and not is_user_code(type(value)):
                repeatable[name] = "\n".join(sources[name])
        return repeatable


def _instance_dict(instance: object) -> dict[str, object]:
    return dict(getattr(instance, "__dict__", {}))


def _without_location(value: object) -> object:
    """Drops a URL, and keeps only the file's name of a path, because a job may move."""
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, str):
        if re.fullmatch(r"\w+://\S+", value):
            return None
        if re.fullmatch(r"(/[^/\s]+){2,}", value):
            return PurePath(value).name
    return value
