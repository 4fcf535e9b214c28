"""A parsed command line."""

from dataclasses import dataclass, replace
from typing import Self, TypeVar

from tunix_like.cli.commands import Command
from tunix_like.cli.training_flags import TrainingFlags

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Job:
    """A command with its settings, which are looked up by class, as in `job[TrainingConfig]`.

    Attributes:
        command: The command that was named.
        settings: An instance of each of the command's settings classes.
        yaml: The value of every flag, as a file that `--config` accepts.
        training_flags: What `eval` was given of a training command, if anything.
    """

    command: Command
    settings: list[object]
    yaml: str
    training_flags: TrainingFlags | None = None

    def replacing(self, new: object) -> Self:
        """Returns the job with `new` in place of its settings of the same class."""
        settings = [new if type(old) is type(new) else old for old in self.settings]
        return replace(self, settings=settings)

    def __contains__(self, settings_class: type) -> bool:
        return any(isinstance(settings, settings_class) for settings in self.settings)

    def __getitem__(self, settings_class: type[Settings]) -> Settings:
        for settings in self.settings:
            if isinstance(settings, settings_class):
                return settings
        raise KeyError(settings_class)
