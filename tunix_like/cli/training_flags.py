"""Lets `eval` take the flags of any training command, and works out what they say of the run.

Neither a config.yaml nor a command whose first word was changed to `eval` names the command that
trained. The flags themselves tell, or else the config.yaml in their `output_dir`.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tunix_like.cli.commands import COMMANDS
from tunix_like.config import checks
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.supervised import SupervisedConfig

Values = dict[str, Any]  # The value of each flag, by its name without dashes.

# A run writes every flag to its config.yaml. No recipe would have all of these.
MARKS_OF_A_RUN = {"model", "shuffle", "progress", "expert_balance", "max_skipped_steps"}
# These describe how a run's processes were started, and would make `eval` wait for other hosts.
LAUNCH_FLAGS = ("coordinator", "num_processes", "process_id", "profile")
HELD_OUT_FLAGS = ("eval_data", "eval_fraction")
# Flags of a run that belong to another of its flags, and lapse when `eval` replaces that one.
DEPENDENT_FLAGS = {
    "data": HELD_OUT_FLAGS,
    "eval_data": HELD_OUT_FLAGS,
    "eval_fraction": HELD_OUT_FLAGS,
    "reward": ("reward_weights",),
}


@dataclass(frozen=True)
class TrainingFlags:
    """What an `eval` command was given of a training command.

    Attributes:
        values: The given flags that only training commands have, and `lora`.
        typed: The names of all flags on the command line.
        overrides: Those of `typed` that were added to a run's config.yaml for this evaluation.
        commands: The training commands that may have taken the flags. There is one if the run's
            config.yaml was found.
        starting_model: The model that training began with, as far as that is known.
        run_folder: The folder of the run's config.yaml, if that was found.
        run_config: The flags in that file.
    """

    values: Values
    typed: frozenset[str]
    overrides: frozenset[str]
    commands: list[str]
    starting_model: str
    run_folder: Path | None
    run_config: Values

    def that_were_set(self) -> list[str]:
        """Returns the names in `values`, but for those that a file merely has at their defaults."""
        defaults = flags_of(self.commands[0]) if self.commands else {}
        return [
            name
            for name, value in self.values.items()
            if name in self.typed
            or name not in defaults
            or value != checks.default_of(defaults[name])
        ]


@functools.cache
def flags_of(command_name: str) -> dict[str, dataclasses.Field[Any]]:
    """Returns the field behind each of a command's flags."""
    fields: dict[str, dataclasses.Field[Any]] = {}
    for settings_class in COMMANDS[command_name].settings:
        for field in dataclasses.fields(settings_class):
            if field.name not in getattr(settings_class, "unused", ()):
                fields.setdefault(field.name, field)
    return fields


def training_commands() -> list[str]:
    return [name for name, command in COMMANDS.items() if command.action == "train"]


def algo_config_class(command_name: str) -> Any:
    """Returns the settings class that says which algorithm a training command runs."""
    settings = COMMANDS[command_name].settings
    return next(kind for kind in settings if issubclass(kind, AlgorithmConfig | SupervisedConfig))


def training_only_flags() -> dict[str, Any]:
    """Returns the type of each flag that some training command has, and `eval` itself does not."""
    return {
        name: field.type
        for command_name in training_commands()
        for name, field in flags_of(command_name).items()
        if name not in flags_of("eval")
    }


def take_training_flags(
    values: Values, typed: Collection[str], config_files: Sequence[Path], first_model: str | None
) -> TrainingFlags | None:
    """Takes what only concerns training out of `values`. Returns None if there is no such flag.

    Args:
        values: All that was parsed. What is left of it are the settings of `eval`.
        typed: The names of the flags on the command line.
        config_files: The files of `--config`.
        first_model: The value of the first `--model` on the command line.
    """
    training_values = {name: values.pop(name) for name in training_only_flags() if name in values}
    if values["lora"]:
        training_values["lora"] = values["lora"]
        values["lora"] = None
    if not training_values:
        return None

    configs = {path: _read_config(path) for path in config_files}
    run_file = next((path for path, config in configs.items() if _is_a_runs(config)), None)
    # Only a training command has a use for another output_dir.
    overrides = frozenset(typed if run_file and "output_dir" not in typed else ())
    if run_file:
        _drop_what_was_the_runs_own(values, typed, overrides)
    elif training_values.get("output_dir"):
        run_file = Path(training_values["output_dir"]).expanduser() / "config.yaml"

    commands = _commands_that_take(training_values)
    run_config = _read_config(run_file) if run_file else {}
    run_command = _command_of_run(run_config)
    if run_file and run_command in commands:
        commands = [run_command]
        starting_model = run_config["model"]
        run_folder = run_file.parent
    else:
        models = [config.get("model") for config in configs.values()]
        starting_model = next(filter(None, [*models, first_model, values["model"]]))
        run_folder = None
        run_config = {}
    return TrainingFlags(
        training_values,
        frozenset(typed),
        overrides,
        commands,
        str(starting_model),
        run_folder,
        run_config,
    )


def _read_config(path: Path) -> Values:
    """Returns the flags in a YAML file. One that is absent or damaged says nothing of a run."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_a_runs(config: Values) -> bool:
    return config.keys() >= MARKS_OF_A_RUN


def _drop_what_was_the_runs_own(
    values: Values, typed: Collection[str], overrides: Collection[str]
) -> None:
    """Resets the flags of a run's config.yaml that don't hold for this evaluation."""
    lapsed = set(LAUNCH_FLAGS)
    for name in overrides:
        lapsed.update(DEPENDENT_FLAGS.get(name, ()))
    for name in lapsed.intersection(values).difference(typed):
        values[name] = checks.default_of(flags_of("eval")[name])
    if "reward" in overrides and "reward_options" not in typed:
        rewards = checks.listed(values["reward"])
        options = values["reward_options"]
        values["reward_options"] = {name: options[name] for name in rewards if name in options}


def _commands_that_take(values: Mapping[str, Any]) -> list[str]:
    """Returns the training commands that have all these flags, and whose algorithm they name."""
    given = values.keys() & training_only_flags().keys()
    commands = [name for name in training_commands() if given <= flags_of(name).keys()]
    for flag in sorted(given & {"algo_variant", "loss_fn"}):
        named = [name for name in commands if flags_of(name)[flag].default == values[flag]]
        commands = named or commands
    return commands


def _command_of_run(config: Values) -> str | None:
    """A run's file has all flags of its algorithm, so that is the one with the fewest to spare."""
    if not _is_a_runs(config):
        return None
    return min(
        _commands_that_take(config),
        key=lambda name: len(dataclasses.fields(algo_config_class(name))),
        default=None,
    )
