"""All that changes as a learner trains, and so all that a checkpoint holds of it."""

from collections.abc import Mapping
from typing import Any, Protocol

from jaxtyping import PyTree

from tunix_like.runs.endless_stream import Stream
from tunix_like.runs.feed import PendingStep
from tunix_like.training.trainer import Trainer


class Stateful(Protocol):
    """A part of an algorithm that adapts as it trains."""

    def state(self) -> Mapping[str, Any]:
        """Returns values that JSON can hold, under names that nothing else in a state has."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes the checkpoint's whole state."""


class TrainState:
    """Random draws derive from the seed and the step, so they need no state.

    Attributes:
        trainers: Each model that is trained, with its optimizer, by its name in a checkpoint.
        stream: The rows of the latest call of `train`.
        total_steps: The step at which that call ends.
        extended_at: The step at which a finished run was last made longer, or 0.
        earlier_history: How the model came to be, before this learner.
        earlier_stages: The `max_steps` and `num_epochs` of each finished call of `train`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainers = {"model": trainer}
        self.earlier_history = trainer.model.source.history
        self.stateful: list[Stateful] = []
        self.step = 0
        self.stream: Stream | None = None
        self.total_steps: int | None = None
        self.extended_at = 0
        self.earlier_stages: list[list[int | None]] = []
        # These tell whether another max_length would have given the same steps. They stay empty
        # in a run from format 1, which did not record them.
        self._lengths_seen: dict[str, float] = {"longest_sequence": 0, "dropped_rows": 0}

    @property
    def updates(self) -> int:
        """The number of updates that this process has applied, to any model."""
        return sum(trainer.updates for trainer in self.trainers.values())

    def start_trainers(self) -> None:
        for trainer in self.trainers.values():
            trainer.start()

    def set_total_steps(self, total_steps: int) -> None:
        if self.total_steps and self.total_steps <= self.step < total_steps:
            self.extended_at = self.step
        self.total_steps = total_steps

    def count_step(self, step: PendingStep) -> None:
        """Records a finished step, and its rows."""
        self.step += 1
        if self.stream:
            self.stream.mark_used(step.visits)
        if seen := self._lengths_seen:
            seen["longest_sequence"] = max(seen["longest_sequence"], step.metrics.largest("tokens"))
            seen["dropped_rows"] += len(step.metrics.dropped)

    def arrays(self) -> dict[str, PyTree]:
        return {name: trainer.arrays() for name, trainer in self.trainers.items()}

    def to_json(self) -> dict[str, Any]:
        """Returns all but the arrays."""
        assert self.stream
        state = {
            "step": self.step,
            "total_steps": self.total_steps,
            "extended_at": self.extended_at,
            "earlier_stages": self.earlier_stages,
            "trainers": {name: trainer.state() for name, trainer in self.trainers.items()},
            "used_rows": self.stream.state(),
            **self._lengths_seen,
        }
        for part in self.stateful:
            state.update(part.state())
        return state

    def restore(self, arrays: dict[str, PyTree], state: Mapping[str, Any], stream: Stream) -> None:
        self.step = state["step"]
        self.total_steps = state.get("total_steps")
        self.extended_at = state.get("extended_at", 0)
        self.stream = stream
        self._lengths_seen = {name: state[name] for name in self._lengths_seen if name in state}
        for name, trainer in self.trainers.items():
            trainer.restore(arrays[name], state["trainers"][name])
        for part in self.stateful:
            part.restore(state)
