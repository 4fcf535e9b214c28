"""What `train` does in a dry run: a few real steps of the learner, on devices that only compile."""

import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from tunix_like import profiling
from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.devices import dry_run
from tunix_like.devices.simulation import Simulation
from tunix_like.models.decoder import Decoder

PLAN_FILE = "plan.json"
# The longest rows are looked for among this many of those that the run would visit first.
ROWS_SEARCHED = 20_000


class Rehearsable(Protocol):
    model: Decoder
    training_config: TrainingConfig
    steps_done: int

    def step(self, rows: Sequence[LocatedRow]) -> Any: ...

    def evaluate(self, rows: Sequence[LocatedRow]) -> Any: ...

    @property
    def _eval_batch_size(self) -> int: ...

    def _keeps(self, row: LocatedRow) -> bool: ...

    def _start_rehearsal(self) -> list[Any]: ...


def rehearse(
    simulation: Simulation, learner: Rehearsable, order: Order, count: int, held_out: Rows | None
) -> None:
    """Prints the plan of a run over the first `count` rows of `order`, and writes it to the run's folder.

    The first batch gives the time of a step. A batch of the longest rows, and an evaluation, may raise the peak.
    """
    config = learner.training_config
    rows = [order.row(position) for position in range(min(count, ROWS_SEARCHED))]
    if config.progress:
        print(f"Compiling for {simulation.target}, which may take a few minutes.", file=sys.stderr)
    if simulation.planned:
        simulation.forget_earlier_steps()
    steps_done = learner.steps_done
    in_flight = learner._start_rehearsal()
    first_launch = len(simulation.launches)
    learner.step(_first_kept(learner, rows, config.batch_size))
    ordinary_step = simulation.launches[first_launch:]
    learner.step(_first_kept(learner, _longest_first(rows), config.batch_size))
    if held_out:
        rows = [row_at(held_out, i) for i in range(min(len(held_out), ROWS_SEARCHED))]
        with profiling.phase("evaluation"):
            learner.evaluate(_first_kept(learner, _longest_first(rows), learner._eval_batch_size))
    learner.steps_done = steps_done
    plan = dry_run.conclude(
        ordinary_step, learner.model.compute_dtype.name, samples_while_training=bool(in_flight)
    )
    if config.output_dir:
        folder = Path(config.output_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN_FILE).write_text(json.dumps(dataclasses.asdict(plan), indent=2))
    print(plan)


def _longest_first(rows: list[LocatedRow]) -> list[LocatedRow]:
    return sorted(rows, key=lambda row: -len(str(row)))


def _first_kept(learner: Rehearsable, rows: list[LocatedRow], count: int) -> list[LocatedRow]:
    """If the learner would drop every row, it gets some all the same, and so raises the error of a real run."""
    return list(itertools.islice(filter(learner._keeps, rows), count)) or rows[:count]
