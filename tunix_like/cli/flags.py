"""Adds to jsonargparse: switches without a value, repeated flags, and short error messages."""

import argparse
import collections
import dataclasses
import difflib
import itertools
import re
import types
import typing

import jsonargparse

from tunix_like.cli.commands import Command
from tunix_like.config.lora import LoRAConfig
from tunix_like.errors import UserError, require

# The type annotation of each flag, by the flag's name without dashes.
Annotations = dict[str, object]

JSONARGPARSE_FLAGS = ("config", "help", "print_config", "lora.help")


def parse_flags(
    parser: jsonargparse.ArgumentParser,
    arguments: list[str],
    command: Command,
    flag_names: list[str],
    other_flags: Annotations,
) -> jsonargparse.Namespace:
    """Parses a command's arguments, and raises a short `UserError` for a mistake in them.

    Args:
        parser: The command's parser.
        arguments: The words after the command's name, both flags and values.
        command: The command that is being run.
        flag_names: The fields of the command's settings that have a flag.
        other_flags: The flags that the parser has besides those.
    """
    annotations = _annotations(command, flag_names) | other_flags
    _refuse_unknown_flags(arguments, annotations)
    arguments = _expand_switches(arguments, annotations)
    arguments = _expand_repeated_flags(arguments, annotations)
    try:
        return parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(_shorten(str(error))) from error


def first_values(arguments: list[str]) -> dict[str, str]:
    """Returns each flag in the arguments with the first value, or the word, that follows it.

    A flag such as `--lora.rank` counts as `lora`.
    """
    values: dict[str, str] = {}
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        if name := _flag_name(argument):
            _, equals_sign, inline_value = argument.partition("=")
            values.setdefault(name.partition(".")[0], inline_value if equals_sign else following)
    return values


def _annotations(command: Command, flag_names: list[str]) -> Annotations:
    annotations: Annotations = {}
    for settings_class in command.settings:
        for field in dataclasses.fields(settings_class):
            if field.name in flag_names:
                annotations[field.name] = field.type
    if "lora" in annotations:
        for field in dataclasses.fields(LoRAConfig):
            annotations[f"lora.{field.name}"] = field.type
    return annotations


def _flag_name(argument: str) -> str | None:
    """Returns "x" for `--x`, `--x=1` or `--x+`, and None for an argument that is a value."""
    flag, _, _ = argument.partition("=")
    # A value, such as a prompt, may also start with two dashes.
    if not flag.startswith("--") or " " in flag:
        return None
    return flag.removeprefix("--").rstrip("+")


def _accepts(annotation: object, value_type: type) -> bool:
    """Returns whether an annotation allows a type, as `list[str] | None` allows `list`."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    alternatives = typing.get_args(annotation) if is_union else (annotation,)
    return any(
        alternative is value_type or typing.get_origin(alternative) is value_type
        for alternative in alternatives
    )


def _refuse_unknown_flags(arguments: list[str], annotations: Annotations) -> None:
    for argument in arguments:
        name = _flag_name(argument)
        if not name or name in annotations or name in JSONARGPARSE_FLAGS:
            continue
        parent, _, _ = name.partition(".")
        if _accepts(annotations.get(parent), dict):  # it sets one key, as --mesh.tp does
            continue
        similar = difflib.get_close_matches(name, annotations, n=1)
        hint = f"Did you mean --{similar[0]}?" if similar else "See --help."
        raise UserError(f"Unknown flag --{name}. {hint}")


def _expand_switches(arguments: list[str], annotations: Annotations) -> list[str]:
    """Rewrites a boolean flag without a value, such as `--chat`, as `--chat=true`."""
    switches = {
        f"--{name}" for name, annotation in annotations.items() if _accepts(annotation, bool)
    }
    expanded = []
    for argument, following in itertools.zip_longest(arguments, arguments[1:]):
        has_value = following is not None and not following.startswith("--")
        if argument in switches and not has_value:
            argument = f"{argument}=true"
        expanded.append(argument)
    return expanded


def _expand_repeated_flags(arguments: list[str], annotations: Annotations) -> list[str]:
    """Lets a list take its items one flag at a time, in jsonargparse's syntax for appending.

    `--stop_strings a --stop_strings b` becomes `--stop_strings=[] --stop_strings+ a
    --stop_strings+ b`. So the first flag replaces the list that a config file gave.
    """
    occurrences = collections.Counter[str]()
    expanded = []
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        name = _flag_name(argument)
        if name is None:
            expanded.append(argument)
            continue
        annotation = annotations.get(name)
        flag, equals_sign, inline_value = argument.partition("=")
        occurrences[name] += 1
        is_first = occurrences[name] == 1

        if _accepts(annotation, list) and not flag.endswith("+"):
            value = inline_value if equals_sign else following
            appending = f"{flag}+{equals_sign}{inline_value}"
            if not is_first:
                expanded.append(appending)
            elif _is_complete_value(value, annotation):
                expanded.append(argument)
            else:
                expanded += [f"{flag}=[]", appending]
            continue

        if _accepts(annotation, dict) and name != "mesh":
            require(is_first, f"--{name} is given twice. Put all of its entries in one mapping.")
        expanded.append(argument)
    return expanded


def _is_complete_value(value: str, annotation: object) -> bool:
    """Returns whether a list's flag can take `value` as it is, and not only as one item."""
    return _accepts(annotation, str) or value.lstrip().startswith(("[", "null"))


def _shorten(message: str) -> str:
    """Cuts jsonargparse's report of every type and format that it tried down to one line."""
    reason = _reason(message)
    if reason is None:
        return message
    location = _location(message)
    return f"{location}: {reason}" if location else reason


def _reason(message: str) -> str | None:
    """Returns what was wrong, or None if the message is of no kind that we know."""
    unknown = re.search(r"Option '([^']+)' is not accepted", message)
    if unknown:
        return f"There is no setting {unknown[1]!r}."

    bad_yaml = re.search(r"Failed to parse as YAML: (.*?)(?:Source:|$)", message, re.DOTALL)
    if bad_yaml:
        details = re.sub(r'\s*in "<unicode string>", (.*)', r" (\1)", bad_yaml[1])
        return f"This is not valid YAML: {details}"

    mismatches = re.findall(r"Expected type: (?!null)(.*)\. Got value: (.*)", message)
    if mismatches:
        expected, value = mismatches[-1]  # the innermost attempt is the most specific
        return f"Expected {expected}, but got {value:.80}."
    return None


def _location(message: str) -> str | None:
    """Returns the flag, or the config file and the key in it, that a message is about."""
    key = ".".join(re.findall(r'Parser key "(\w+)"', message))
    match = re.search(r"Source: (?:config file|command line argument) (.*)", message)
    if not match:
        return f"--{key}" if key else None
    source = match[1]
    is_file = not source.startswith("--")
    return f"{source}: {key}" if is_file and key else source
