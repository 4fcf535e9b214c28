"""How a model came to be, as far as its model card tells. It holds no data and no path."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunix_like.errors import UserError

FILE = "tunix_like_history.json"


@dataclass(frozen=True)
class Stage:
    """One training run.

    Attributes:
        method: The algorithm's name.
        held_out: The metrics of the first and of the latest evaluation, by their steps as text.
    """

    method: str
    steps: int
    settings: dict[str, Any]
    held_out: dict[str, dict[str, float]]


@dataclass(frozen=True)
class History:
    """The hub id of the model that it all began with, if that is known, and the runs since."""

    base_model: str | None = None
    stages: tuple[Stage, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "History":
        try:
            return cls(stored["base_model"], tuple(Stage(**stage) for stage in stored["stages"]))
        except (KeyError, TypeError) as error:
            raise UserError(f"The model's {FILE} is damaged. It may be deleted.") from error

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def with_stage(self, stage: Stage) -> "History":
        return History(self.base_model, (*self.stages, stage))
