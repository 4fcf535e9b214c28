"""The entry point of `tunix-like`. It parses the flags, and reports a mistake in one line."""

import argparse
import dataclasses
import io
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jsonargparse

from tunix_like.cli import config_files
from tunix_like.cli.commands import COMMANDS, Command
from tunix_like.cli.flags import first_values, parse_flags
from tunix_like.cli.job import Job
from tunix_like.cli.training_flags import take_training_flags, training_only_flags
from tunix_like.errors import HostLost, UserError, printable

PROGRAM = "tunix-like"
ERROR_STATUS = 2
CTRL_C_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. `arguments` are by default those of the process."""
    if arguments is None:
        arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    try:
        job = parse(list(arguments))
        # This imports JAX, which `--help` and a mistyped flag should not have to wait for.
        from tunix_like.cli import actions

        actions.run(job)
    except (UserError, OSError, argparse.ArgumentError) as error:
        one_line = " ".join(str(error).split())
        print(f"{PROGRAM}: error: {printable(one_line)}", file=sys.stderr, flush=True)
        if isinstance(error, HostLost):
            # An orderly exit would wait for the lost host, and then abort with a page of output.
            os._exit(ERROR_STATUS)
        sys.exit(ERROR_STATUS)
    except KeyboardInterrupt:
        sys.exit(CTRL_C_STATUS)


def parse(arguments: list[str]) -> Job:
    """Turns a command's name and flags into its settings objects."""
    if not arguments or arguments[0] in ("-h", "--help"):
        _print_commands()
        sys.exit(0)
    name, *flags = arguments
    if name not in COMMANDS:
        raise UserError(f"Unknown command {name!r}. Commands: {', '.join(COMMANDS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        flags = config_files.with_parents_flags(flags)
        return _parse_command(name, config_files.with_local_configs(flags, Path(scratch)))


def _parse_command(name: str, flags: list[str]) -> Job:
    command = COMMANDS[name]
    parser = _new_parser(name, command)
    flag_names = _add_flags(parser, command)
    hidden_flags = training_only_flags() if name == "eval" else {}
    for flag, annotation in hidden_flags.items():
        parser.add_argument(
            f"--{flag}", type=annotation, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
    parsed = parse_flags(parser, flags, command, flag_names, hidden_flags)
    instances = parser.instantiate(parsed)
    values = {flag: instances[flag] for flag in [*flag_names, *hidden_flags] if flag in instances}

    training_flags = None
    if hidden_flags:
        typed = first_values(flags)
        config_files = [Path(path) for path in parsed["config"] or () if path]
        training_flags = take_training_flags(values, typed, config_files, typed.get("model"))
    settings = []
    for settings_class in command.settings:
        fields = [field.name for field in dataclasses.fields(settings_class)]
        keywords = {field: values[field] for field in fields if field in flag_names}
        settings.append(settings_class(**keywords))

    if "allow_changes" in flag_names:
        # These hold for this one command, and not for whoever reruns the saved config.yaml.
        parsed["allow_changes"] = parsed["hub_public"] = False
        parsed["push_to_hub"] = None
    return Job(command, settings, parser.dump(parsed), training_flags)


def _print_commands() -> None:
    print(f"usage: {PROGRAM} COMMAND [--help] [flags]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:14}{command.summary}")


def _new_parser(name: str, command: Command) -> jsonargparse.ArgumentParser:
    positional = f"{command.positional.upper()}... " if command.positional else ""
    parser = jsonargparse.ArgumentParser(
        prog=f"{PROGRAM} {name}",
        usage=f"%(prog)s {positional}[flags]",
        description=command.summary,
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file of flags. Later flags override it."
    )
    return parser


def _add_flags(parser: jsonargparse.ArgumentParser, command: Command) -> list[str]:
    """Adds a flag for each field of the command's settings, and returns the names of the flags."""
    flag_names: list[str] = []
    if command.positional:
        parser.add_argument(command.positional, nargs="+")
        flag_names.append(command.positional)
    for settings_class in command.settings:
        # An algorithm's config lists the inherited fields that it does not read as `unused`.
        # A field that an earlier class also has shares that class's flag.
        skipped = {*getattr(settings_class, "unused", ()), *flag_names}
        flag_names += parser.add_class_arguments(settings_class, skip=skipped)
    return flag_names
