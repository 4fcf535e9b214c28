"""The loop that every learner runs: rows in order, a step at a time, with evaluation, logs and an export."""

import abc
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.data.rows import Located, Row, Rows, as_rows
from tunix_like.errors import require
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.training.feed import Feed, Work
from tunix_like.training.metrics import Metrics, Tally
from tunix_like.training.reference import Reference
from tunix_like.training.run import Run
from tunix_like.training.trainer import Trainer

# Checking a row costs as much as tokenizing it. What this time does not reach is checked when it is used.
SECONDS_TO_CHECK_AHEAD = 3
ROWS_TO_CHECK_AT_ONCE = 64
# Adapters need a higher rate than full weights to move as far.
LORA_RATE_FACTOR = 10


class Learner(abc.ABC):
    """A subclass says how to check rows, prepare them, learn from them and evaluate on them."""

    name: str
    default_learning_rate: float
    reference: Reference | None = None

    def __init__(self, binding: Binding, tokenizer: Tokenizer, training_config: TrainingConfig | None) -> None:
        self.model, self.tokenizer = binding.model, tokenizer
        self.training_config = training_config or TrainingConfig()
        rate = self.default_learning_rate * (LORA_RATE_FACTOR if self.model.source.lora else 1)
        self.trainer = Trainer(binding, self.training_config, rate)
        self.trainers = {"model": self.trainer}  # all that a checkpoint holds
        self.steps_done = self.rows_done = 0
        self.total_steps = self.training_config.max_steps
        self.samples: list[dict[str, Any]] = []  # of the latest step or evaluation

    @abc.abstractmethod
    def _check(self, rows: Sequence[Located]) -> None:
        """Raises what a step would raise for these rows, without running the model."""

    @abc.abstractmethod
    def _prepare(self, work: Work) -> Any:
        """Turns rows into a batch. In `train`, it runs on another thread, `_lookahead` steps before its turn."""

    @abc.abstractmethod
    def _learn(self, batch: Any, rate: float, tally: Tally) -> None:
        """Updates the model."""

    @abc.abstractmethod
    def _evaluate(self, rows: Sequence[Located], start: int, tally: Tally) -> None:
        """Adds to `tally` the results for the held-out rows from `start` on."""

    @property
    def _lookahead(self) -> int:
        return 1

    @property
    def _eval_batch_size(self) -> int:
        return self.training_config.batch_size

    def _begin(self, work: Work) -> None:
        """Gives `work` whatever it needs of the model as it is now. It runs between updates."""
        for trainer in self.trainers.values():
            trainer.start()

    def step(self, rows: Rows | Iterable[Row]) -> Metrics:
        """One step on these rows. Returns its metrics."""
        indexed, began = as_rows(rows), time.perf_counter()
        work = Work(self.steps_done, [row_at(indexed, i) for i in range(len(indexed))])
        self._begin(work)
        work.batch = self._prepare(work)
        _require_rows(work.tally)
        return self._finish(work, began)

    def _finish(self, work: Work, began: float) -> Metrics:
        rate = self.trainer.optimizer.rate(self.steps_done, self.total_steps)
        if work.batch is not None:
            self._learn(work.batch, rate, work.tally)
        self.steps_done += 1
        self.samples, metrics, seconds = work.tally.samples, work.tally.reduce(), time.perf_counter() - began
        if self.training_config.optimizer is None:
            metrics["learning_rate"] = rate
        speed = metrics.get("tokens", 0) / seconds
        return {"step": float(self.steps_done), **metrics, "tokens_per_second": speed, "seconds/step": seconds}

    def evaluate(self, rows: Rows | Iterable[Row]) -> Metrics:
        """Metrics over held-out rows, each counted once. The model does not change."""
        indexed, tally, size = as_rows(rows), Tally(), self._eval_batch_size
        for start in range(0, len(indexed), size):
            self._evaluate([row_at(indexed, i) for i in range(start, min(start + size, len(indexed)))], start, tally)
        _require_rows(tally)
        self.samples = tally.samples
        return tally.reduce()

    def train(
        self, rows: Rows | Iterable[Row], eval_rows: Rows | Iterable[Row] | None = None, *, recipe: str | None = None
    ) -> list[Metrics]:
        """Trains for the configured steps or epochs, and returns the metrics of each step.

        With an `output_dir`, also writes the logs there, and the trained model to its `model` folder. A `recipe`, the
        YAML that reruns the job, is kept there as config.yaml.
        """
        config = self.training_config
        order = Order(as_rows(rows), config.seed, config.shuffle)
        held_out = None if eval_rows is None else as_rows(eval_rows)
        end = None if config.max_steps else config.num_epochs * len(order.rows)
        total = self.total_steps = config.max_steps or -(-(end or 0) // config.batch_size)
        require(self.steps_done < total, f"This learner has taken {self.steps_done} steps. Raise max_steps to go on.")
        upcoming = range(
            self.rows_done, self.rows_done + min((total - self.steps_done) * config.batch_size, len(order.rows))
        )
        self._check_ahead(map(order.row, upcoming))
        if held_out:
            self._check_ahead(row_at(held_out, i) for i in range(len(held_out)))

        history = []
        feed = Feed(order, self.rows_done, end, config.batch_size, self._begin, self._prepare, self._lookahead)
        with Run(self.name, config, self.steps_done, total, recipe) as run, feed:
            if held_out and not self.steps_done:
                run.evaluated(0, self.evaluate(held_out), self.samples)
            while self.steps_done < total and self.rows_done != end:
                began = time.perf_counter()
                work = feed.next(self.steps_done, total)
                metrics, self.rows_done = self._finish(work, began), feed.position
                run.stepped(self.steps_done, metrics, work.tally)
                last = self.steps_done == total or self.rows_done == end
                if held_out and (last or self.steps_done % (config.eval_every or total) == 0):
                    metrics |= run.evaluated(self.steps_done, self.evaluate(held_out), self.samples)
                run.record(self.steps_done, metrics)
                history.append(metrics)
            run.finish(self.model, self.tokenizer)
        return history

    def _check_ahead(self, rows: Iterable[Located]) -> None:
        deadline, remaining = time.monotonic() + SECONDS_TO_CHECK_AHEAD, iter(rows)
        while time.monotonic() < deadline and (some := list(itertools.islice(remaining, ROWS_TO_CHECK_AT_ONCE))):
            self._check(some)


def _require_rows(tally: Tally) -> None:
    require(tally.rows_used or not tally.dropped, f"No row is left to use. {next(iter(tally.dropped), '')}")
