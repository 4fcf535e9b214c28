"""A parsed command line."""

from dataclasses import dataclass
from typing import TypeVar

from tunix_like.cli.commands import Command

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Job:
    """A command with its settings, which are looked up by class, as in `job[TrainingConfig]`.

    Attributes:
        command: The command that was named.
        settings: An instance of each of the command's settings classes.
        yaml: The value of every flag, as a file that `--config` accepts.
    """

    command: Command
    settings: list[object]
    yaml: str

    def __contains__(self, settings_class: type) -> bool:
        return any(isinstance(settings, settings_class) for settings in self.settings)

    def __getitem__(self, settings_class: type[Settings]) -> Settings:
        for settings in self.settings:
            if isinstance(settings, settings_class):
                return settings
        raise KeyError(settings_class)
