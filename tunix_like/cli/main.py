"""Parses the command line, and turns a user's mistake into one line."""

import argparse
import dataclasses
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import jsonargparse

from tunix_like.cli.commands import COMMANDS, Command
from tunix_like.cli.flags import parse_flags
from tunix_like.errors import HostLost, UserError, printable

PROGRAM = "tunix-like"
PYTHON_ONLY = {"optimizer"}


class Job:
    """A parsed command. `job[SomeConfig]` is its settings object of that class."""

    def __init__(self, command: Command, settings: list[Any], yaml: str) -> None:
        self.command, self._settings, self.yaml = command, settings, yaml

    def __contains__(self, kind: type) -> bool:
        return any(isinstance(settings, kind) for settings in self._settings)

    def __getitem__(self, kind: type) -> Any:
        return next(settings for settings in self._settings if isinstance(settings, kind))


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    try:
        job = parse(list(sys.argv[1:] if arguments is None else arguments))
        pkgutil.resolve_name("tunix_like.cli.actions:run")(job)  # imports JAX, so only now
    except (UserError, OSError, argparse.ArgumentError) as error:
        print(
            f"{PROGRAM}: error: {printable(' '.join(str(error).split()))}",
            file=sys.stderr,
            flush=True,
        )
        if isinstance(error, HostLost):
            os._exit(
                2
            )  # an orderly exit would wait for the lost host, and then abort with a page of output
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def parse(arguments: list[str]) -> Job:
    if not arguments or arguments[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:14}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: {PROGRAM} COMMAND [--help] [flags]\n\n{listing}")
        sys.exit(0)
    name, *flags = arguments
    if name not in COMMANDS:
        raise UserError(f"Unknown command {name!r}. Commands: {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    parser = jsonargparse.ArgumentParser(
        prog=f"{PROGRAM} {name}",
        usage=f"%(prog)s {f'{command.listed.upper()}... ' if command.listed else ''}[flags]",
        description=command.summary,
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file of flags. Later flags override it."
    )
    known = [parser.add_argument(command.listed, nargs="+").dest] if command.listed else []
    for kind in command.settings:  # two classes may share a flag
        known += parser.add_class_arguments(
            kind, skip={*PYTHON_ONLY, *getattr(kind, "unused", ()), *known}
        )
    parsed = parse_flags(parser, flags, command, known)
    values = parser.instantiate(parsed)
    settings = [
        kind(
            **{
                field.name: values[field.name]
                for field in dataclasses.fields(kind)
                if field.name in known
            }
        )
        for kind in command.settings
    ]
    if "allow_changes" in known:
        parsed["allow_changes"] = (
            False  # it holds for this one command, and not for whoever reruns the recipe
        )
    return Job(command, settings, parser.dump(parsed))
