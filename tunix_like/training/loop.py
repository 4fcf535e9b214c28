"""The loop that every learner runs: rows in order, a step at a time, with evaluation, logs and an export."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.data.rows import Located, Row, Rows, as_rows
from tunix_like.errors import require
from tunix_like.models.export import export
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.profiling import Stopwatch
from tunix_like.training.metrics import Metrics, RunLog, Tally
from tunix_like.training.progress import Progress
from tunix_like.training.trainer import Trainer

# Checking a row costs about as much as tokenizing it, so a large data set is checked as it is used.
ROWS_CHECKED_AHEAD = 10_000


class Learner(abc.ABC):
    """A subclass says how to check rows, learn from them and evaluate on them."""

    name: str
    default_learning_rate: float

    def __init__(self, binding: Binding, tokenizer: Tokenizer, training_config: TrainingConfig | None) -> None:
        self.model, self.tokenizer = binding.model, tokenizer
        self.training_config = training_config or TrainingConfig()
        self.trainer = Trainer(binding, self.training_config, self.default_learning_rate)
        self.steps_done = 0
        self.total_steps = self.training_config.max_steps
        self.stopwatch = Stopwatch()
        self.samples: list[dict[str, Any]] = []  # of the latest step or evaluation

    @abc.abstractmethod
    def _check(self, rows: Sequence[Located]) -> None:
        """Raises what `_learn` would raise for these rows, without running the model."""

    @abc.abstractmethod
    def _learn(self, rows: Sequence[Located], rate: float) -> Metrics:
        """Updates the model. The result includes "tokens", the number that the step worked on."""

    @abc.abstractmethod
    def _evaluate(self, rows: Sequence[Located], start: int, tally: Tally) -> None:
        """Adds to `tally` the results for the held-out rows from `start` on."""

    def step(self, rows: Rows | Iterable[Row]) -> Metrics:
        """One step on these rows. Returns its metrics."""
        indexed = as_rows(rows)
        rate = self.trainer.optimizer.rate(self.steps_done, self.total_steps)
        self.samples = []
        self.stopwatch.drain()
        with self.stopwatch.phase("step"):
            metrics = self._learn([row_at(indexed, i) for i in range(len(indexed))], rate)
        self.steps_done += 1
        seconds = self.stopwatch.drain()
        if self.training_config.optimizer is None:
            metrics["learning_rate"] = rate
        speed = metrics["tokens"] / seconds["seconds/step"]
        return {"step": float(self.steps_done), **metrics, "tokens_per_second": speed, **seconds}

    def evaluate(self, rows: Rows | Iterable[Row]) -> Metrics:
        """Metrics over held-out rows, each counted once. The model does not change."""
        indexed, tally, size = as_rows(rows), Tally(), self._eval_batch_size
        self.samples = []
        for start in range(0, len(indexed), size):
            self._evaluate([row_at(indexed, i) for i in range(start, min(start + size, len(indexed)))], start, tally)
        return tally.reduce()

    @property
    def _eval_batch_size(self) -> int:
        return self.training_config.batch_size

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
        end = config.max_steps * config.batch_size if config.max_steps else config.num_epochs * len(order.rows)
        total = self.total_steps = -(-end // config.batch_size)
        require(self.steps_done < total, f"This learner has taken {self.steps_done} steps. Raise max_steps to go on.")
        order.position = self.steps_done * config.batch_size
        self._check(order.peek(min(end - order.position, len(order.rows), ROWS_CHECKED_AHEAD)))
        if held_out:
            self._check([row_at(held_out, i) for i in range(min(len(held_out), ROWS_CHECKED_AHEAD))])

        history = []
        with self._run_log(recipe) as log, Progress(self.name, self.steps_done, total, config.progress) as progress:
            if held_out and not self.steps_done:
                self._report_evaluation(held_out, log, progress)
            while self.steps_done < total:
                metrics = self.step(order.take(min(config.batch_size, end - order.position)))
                progress.step(self.steps_done, metrics)
                if log:
                    log.samples(self.steps_done, self.samples)
                if held_out and (self.steps_done == total or self.steps_done % (config.eval_every or total) == 0):
                    metrics |= self._report_evaluation(held_out, log, progress)
                if log:
                    log.metrics(self.steps_done, metrics)
                history.append(metrics)
            if log:
                progress.say(f"The trained model is in {export(self.model, self.tokenizer, log.folder / 'model')}")
        return history

    def _report_evaluation(self, rows: Rows, log: RunLog | None, progress: Progress) -> Metrics:
        metrics = {f"eval/{name}": value for name, value in self.evaluate(rows).items()}
        progress.evaluation(self.steps_done, metrics)
        if log:
            log.metrics(self.steps_done, metrics, "eval.jsonl")
            log.samples(self.steps_done, ({**sample, "held_out": True} for sample in self.samples))
        return metrics

    @contextlib.contextmanager
    def _run_log(self, recipe: str | None) -> Iterator[RunLog | None]:
        if self.training_config.output_dir is None:
            yield None
            return
        folder = Path(self.training_config.output_dir).expanduser()
        require(
            self.steps_done or not any((folder / name).exists() for name in ("metrics.jsonl", "model")),
            f"{folder} already holds a run. Choose another output_dir.",
        )
        with contextlib.closing(RunLog(folder)) as log:
            if recipe:
                (folder / "config.yaml").write_text(recipe, encoding="utf-8")
            yield log
