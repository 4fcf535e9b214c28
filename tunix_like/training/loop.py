"""The loop that every learner runs: rows in order, a step at a time, with evaluation, logs and an export."""

import abc
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.data.rows import Located, Row, Rows, as_rows
from tunix_like.devices import hosts, sharding, simulation
from tunix_like.errors import require
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.training import interrupts, run_folder
from tunix_like.training.callbacks import Callback
from tunix_like.training.drops import Drops
from tunix_like.training.feed import Feed, Work
from tunix_like.training.metrics import Metrics, Tally
from tunix_like.training.planner import Planner
from tunix_like.training.reference import Reference
from tunix_like.training.rehearsal import rehearse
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
    algo_config: Any
    rollout_config: Any = None
    reference: Reference | None = None

    def __init__(self, binding: Binding, tokenizer: Tokenizer, training_config: TrainingConfig | None) -> None:
        self.model, self.tokenizer = binding.model, tokenizer
        self.training_config = training_config or TrainingConfig()
        rate = self.default_learning_rate * (LORA_RATE_FACTOR if self.model.source.lora else 1)
        self.trainer = Trainer(binding, self.training_config, rate)
        self.trainers = {"model": self.trainer}  # all that a checkpoint holds
        saves = self.training_config.output_dir or self.training_config.checkpoint_dir
        self._fingerprint = run_folder.fingerprint(binding.snapshot()) if saves else None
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

    def _preview(self, step: int, rows: dict[int, Located]) -> None:
        """Gets this host's rows of a step that can't be prepared ahead, by index, during the update before it."""
        return None

    def _keeps(self, row: Located) -> bool:
        """Whether a step would use the row, and not drop it."""
        return True

    def _start_rehearsal(self) -> list[Any]:
        """Refuses a dry run that can't be made. Returns the weights that steps in preparation would hold."""
        return []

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
        Drops().add(work.tally).require_use()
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
            interrupts.poll()
            self._evaluate([row_at(indexed, i) for i in range(start, min(start + size, len(indexed)))], start, tally)
        Drops().add(tally).require_use()
        self.samples = tally.samples
        return tally.reduce()

    def train(
        self,
        rows: Rows | Iterable[Row],
        eval_rows: Rows | Iterable[Row] | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        recipe: str | None = None,
    ) -> list[Metrics]:
        """Trains for the configured steps or epochs, and returns the metrics of each step.

        With an `output_dir`, also writes the logs and checkpoints there, and the trained model to its `model` folder.
        If the folder holds this job already, training goes on from its latest checkpoint. A `recipe`, the YAML that
        reruns the job, is kept there as config.yaml. Within `dry_run`, it only writes plan.json, and takes no step.
        """
        config = self.training_config
        sharding.require_present(self.model.mesh)
        order = Order(as_rows(rows), config.seed, config.shuffle)
        held_out = None if eval_rows is None else as_rows(eval_rows)
        require(
            held_out or not (config.keep_best or config.patience),
            "keep_best and patience go by held-out rows. Give eval_rows (--eval_data).",
        )
        end = None if config.max_steps else config.num_epochs * len(order.rows)
        require(
            self._plan_steps(end) > self.steps_done,
            f"This learner has taken its {self.steps_done} steps. Raise max_steps or num_epochs, or make a new one.",
        )
        count = min((self._plan_steps(end) - self.steps_done) * config.batch_size, len(order.rows))
        self._check_ahead(order.row, range(self.rows_done, self.rows_done + count))
        if held_out:
            self._check_ahead(functools.partial(row_at, held_out), range(len(held_out)))
        for trainer in self.trainers.values():
            trainer.start()
        if dry_run := simulation.current():
            rehearse(dry_run, self, order, max(count, config.batch_size) if end is None else count, held_out)
            return []
        with Run(self, self._job(order.rows), lambda: self._plan_steps(end), recipe, callbacks) as run:
            self.total_steps = self._plan_steps(end)
            with self._feed(order, end) as feed:
                history = list(self._steps(run, feed, self.total_steps, end, held_out))
            run.finish()
        return history

    def _feed(self, order: Order, end: int | None) -> Feed:
        size = self.training_config.batch_size
        return Feed(order, self.rows_done, end, size, self._begin, self._prepare, self._lookahead, self._preview)

    def _steps(self, run: Run, feed: Feed, total: int, end: int | None, held_out: Rows | None) -> Iterator[Metrics]:
        def over() -> bool:
            return self.steps_done >= total or self.rows_done == end or run.stopped

        def evaluate_if_due() -> Metrics:
            due = over() or self.steps_done % (self.training_config.eval_every or total) == 0
            if held_out and due and run.evaluated_at != self.steps_done:
                results = run.interruptible(lambda: self.evaluate(held_out))
                return run.evaluated(results, self.samples)
            return {}

        with run.saving_on_failure():
            evaluate_if_due()  # before training, or where a run was saved without its evaluation
        while not over():
            began = time.perf_counter()
            with run.saving_on_failure():
                work = run.interruptible(lambda: feed.next(self.steps_done, total))
            metrics, self.rows_done = self._finish(work, began), feed.position
            with run.saving_on_failure():
                run.stepped(metrics, work.tally)
                metrics = metrics | evaluate_if_due()
            run.end_step()
            yield metrics

    def _plan_steps(self, end: int | None) -> int:
        """The step at which training will stop, given where in the data it does, if that is what decides."""
        config = self.training_config
        return config.max_steps or self.steps_done + max(-((self.rows_done - (end or 0)) // config.batch_size), 0)

    def _check_ahead(self, read: Callable[[int], Located], places: Sequence[int]) -> None:
        def check(share: Sequence[int]) -> None:
            deadline = time.monotonic() + SECONDS_TO_CHECK_AHEAD
            for start in range(0, len(share), ROWS_TO_CHECK_AT_ONCE):
                if time.monotonic() < deadline:
                    self._check([read(place) for place in share[start : start + ROWS_TO_CHECK_AT_ONCE]])

        hosts.in_shares(places, check)

    def _job(self, rows: Rows) -> dict[str, Any]:
        """What must be the same for a checkpoint to be this job's."""
        return {
            "starting weights": self._fingerprint,
            "reference": self._fingerprint and self.reference and run_folder.fingerprint(self.reference.weights),
            "rows": len(rows),
            "first rows": run_folder.digest([row_at(rows, i) for i in range(min(len(rows), 8))]),
        } | self._settings()

    def _settings(self) -> dict[str, Any]:
        lora = {f"lora.{name}": value for name, value in run_folder.settings(self.model.source.lora).items()}
        own = run_folder.settings(self.training_config, self.algo_config, self.rollout_config)
        source = self.model.source
        machine = {"compute_dtype": self.model.compute_dtype.name, "failed_kernels": list(source.failed_kernels)}
        return {"learner": type(self).__name__, "model": source.name} | own | lora | machine

    @property
    def _planners(self) -> list[Planner]:
        own = [planner for trainer in self.trainers.values() for planner in (trainer.planner, trainer.scoring_planner)]
        return own + ([self.reference.planner] if self.reference else [])

    def _arrays(self) -> dict[str, Any]:
        return {name: trainer.arrays() for name, trainer in self.trainers.items()}

    def _state(self) -> dict[str, Any]:
        """With the arrays, all that a run is. Random draws need no state: they derive from the seed and the step."""
        return {
            "step": self.steps_done,
            "data_position": self.rows_done,
            "trainers": {name: trainer.state() for name, trainer in self.trainers.items()},
            "machine": str(self.model.mesh.abstract_mesh),
            "plans": [planner.state() for planner in self._planners],
        }

    def _restore(self, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        self.steps_done, self.rows_done = state["step"], state["data_position"]
        for name, trainer in self.trainers.items():
            trainer.restore(arrays[name], state["trainers"][name])
        if state["machine"] == str(self.model.mesh.abstract_mesh):  # the same shapes give the same bits
            for planner, saved in zip(self._planners, state["plans"], strict=True):
                planner.restore(saved)
