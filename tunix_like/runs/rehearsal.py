"""What `train` does in a dry run: a few real steps of the learner, on devices that only compile."""

import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from tunix_like import profiling
from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.devices import dry_run
from tunix_like.devices.simulation import Simulation
from tunix_like.metrics import Metrics
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.train_state import TrainState

PLAN_FILE = "plan.json"
# The longest rows are looked for among this many of those that the run would visit first.
ROWS_SEARCHED = 20_000


class RehearsedLearner(Protocol):
    training_config: TrainingConfig
    train_state: TrainState

    @property
    def resolved_settings(self) -> ResolvedSettings: ...

    def step(self, rows: Sequence[LocatedRow]) -> Metrics: ...

    def evaluate(self, rows: Sequence[LocatedRow]) -> Metrics: ...


@dataclasses.dataclass
class Rehearsal:
    """A dry run of one job.

    Attributes:
        keeps: Returns whether a step would use a row, and not drop it.
        samples_while_training: It is true if the memory of sampling stays taken during updates.
    """

    simulation: Simulation
    learner: RehearsedLearner
    keeps: Callable[[LocatedRow], bool]
    eval_batch_size: int
    samples_while_training: bool

    def run(self, rows: list[LocatedRow], held_out: Rows | None, total_steps: int) -> None:
        """Prints the plan of a run over these rows, and writes it to the run's folder.

        The first batch gives the time of a step. A batch of the longest rows, and an evaluation,
        may raise the peak memory.
        """
        simulation = self.simulation
        config = self.learner.training_config
        state = self.learner.train_state
        if config.progress:
            print(
                f"Compiling for {simulation.target}, which may take a few minutes.", file=sys.stderr
            )

        batch_size = self.learner.resolved_settings.batch_size
        steps_before = state.step
        total_steps_before = state.total_steps
        state.total_steps = total_steps  # The rate's schedule reads it.
        first_launch = len(simulation.launches)
        self.learner.step(self._first_kept(rows, batch_size))
        ordinary_step = simulation.launches[first_launch:]
        self.learner.step(self._first_kept(_longest_first(rows), batch_size))
        if held_out:
            eval_rows = [row_at(held_out, i) for i in range(min(len(held_out), ROWS_SEARCHED))]
            longest = self._first_kept(_longest_first(eval_rows), self.eval_batch_size)
            with profiling.phase("evaluation"):
                self.learner.evaluate(longest)
        state.step = steps_before
        state.total_steps = total_steps_before

        dtype = state.trainers["model"].model.compute_dtype
        plan = dry_run.conclude(ordinary_step, dtype.name, self.samples_while_training)
        if config.output_dir:
            folder = Path(config.output_dir).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            (folder / PLAN_FILE).write_text(json.dumps(dataclasses.asdict(plan), indent=2))
        print(plan)

    def _first_kept(self, rows: list[LocatedRow], count: int) -> list[LocatedRow]:
        """If all would be dropped, the learner gets some anyway, and raises a real run's error."""
        return list(itertools.islice(filter(self.keeps, rows), count)) or rows[:count]


def _longest_first(rows: list[LocatedRow]) -> list[LocatedRow]:
    return sorted(rows, key=lambda row: -len(str(row)))
