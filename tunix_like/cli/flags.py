"""What the command line adds to jsonargparse: switches, repeated flags, and short messages."""

import argparse
import collections
import dataclasses
import difflib
import itertools
import re
import types
import typing
from typing import Any

import jsonargparse

from tunix_like.cli.commands import Command
from tunix_like.config.lora import LoRAConfig
from tunix_like.errors import UserError, require

PARSERS_OWN = ("config", "help", "print_config")


def parse_flags(
    parser: jsonargparse.ArgumentParser, flags: list[str], command: Command, known: list[str]
) -> jsonargparse.Namespace:
    """`known` names the settings that have a flag."""
    kinds = {
        field.name: field.type for kind in command.settings for field in dataclasses.fields(kind)
    }
    kinds = {name: kind for name, kind in kinds.items() if name in known}
    if "lora" in kinds:
        kinds |= {f"lora.{field.name}": field.type for field in dataclasses.fields(LoRAConfig)}
    _refuse_typos(flags, kinds)
    try:
        return parser.parse_args(_with_repeats_added(_with_switches_on(flags, kinds), kinds))
    except argparse.ArgumentError as error:
        raise UserError(_shortened(str(error))) from error


def _name_of(flag: str) -> str | None:
    """None for a value, which may also start with two dashes if it is a sentence."""
    name = flag.partition("=")[0]
    return name[2:].rstrip("+") if name.startswith("--") and " " not in name else None


def _takes(kind: Any, wanted: type) -> bool:
    """Whether a field's annotation allows a `wanted`, such as a list."""
    alternatives = (
        typing.get_args(kind)
        if typing.get_origin(kind) in (typing.Union, types.UnionType)
        else [kind]
    )
    return any((typing.get_origin(one) or one) is wanted for one in alternatives)


def _refuse_typos(flags: list[str], kinds: dict[str, Any]) -> None:
    for name in filter(None, map(_name_of, flags)):
        outer = name.partition(".")[0]
        if name not in (*kinds, *PARSERS_OWN, "lora.help") and not _takes(kinds.get(outer), dict):
            close = difflib.get_close_matches(name, kinds, 1)
            raise UserError(
                f"Unknown flag --{name}. "
                + (f"Did you mean --{close[0]}?" if close else "See --help.")
            )


def _with_switches_on(flags: list[str], kinds: dict[str, Any]) -> list[str]:
    """A true-or-false flag that is given without a value is true."""
    switches = {f"--{name}" for name, kind in kinds.items() if _takes(kind, bool)}
    return [
        f"{flag}=true" if flag in switches and following.startswith("--") else flag
        for flag, following in itertools.pairwise([*flags, "--"])
    ]


def _with_repeats_added(flags: list[str], kinds: dict[str, Any]) -> list[str]:
    """A list takes its items one flag at a time. Its first flag replaces what a config file gave."""
    times = collections.Counter[str | None]()
    result = []
    for flag, following in itertools.pairwise([*flags, ""]):
        name, (written, equals, value) = _name_of(flag), flag.partition("=")
        kind = kinds.get(name or "")
        times[name] += 1
        if _takes(kind, list) and not written.endswith("+"):
            is_whole = _takes(kind, str) or (value if equals else following).lstrip().startswith(
                ("[", "null")
            )
            if times[name] > 1 or not is_whole:
                result += [f"{written}=[]"] if times[name] == 1 else []
                flag = f"{written}+{equals}{value}"
        elif _takes(kind, dict) and name != "mesh":
            require(
                times[name] == 1, f"--{name} is given twice. Put all of its entries in one mapping."
            )
        result.append(flag)
    return result


def _shortened(message: str) -> str:
    """jsonargparse reports each type and each format that it tried. The innermost attempt is the one that tells."""
    source = re.search(r"Source: (?:config file|command line argument) (.*)", message)
    keys = ".".join(re.findall(r'Parser key "(\w+)"', message))
    place = source[1] if source else f"--{keys}" if keys else None
    if source and keys and not source[1].startswith("--"):
        place = f"{source[1]}: {keys}"
    if unknown := re.search(r"Option '([^']+)' is not accepted", message):
        reason = f"There is no setting {unknown[1]!r}."
    elif broken := re.search(r"Failed to parse as YAML: (.*?)(?:Source:|$)", message, re.DOTALL):
        reason = "This is not valid YAML: " + re.sub(
            r'\s*in "<unicode string>", (.*)', r" (\1)", broken[1]
        )
    elif expected := re.findall(r"Expected type: (?!null)(.*)\. Got value: (.*)", message):
        reason = f"Expected {expected[-1][0]}, but got {expected[-1][1]:.80}."
    else:
        return message
    return f"{place}: {reason}" if place else reason
