"""The loop that every learner runs: rows in order, a step at a time, with evaluation, logs and an export."""

import abc
import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from tunix_like import digests, interrupts
from tunix_like.batching.planner import Planner
from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.data.review import review
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.devices import hosts, sharding, simulation
from tunix_like.errors import OutOfMemory, SequenceTooLong, UserError, require
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models.fingerprint import config_fingerprint, fingerprint, tokenizer_fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.runs import code_digests
from tunix_like.runs.callbacks import Callback
from tunix_like.runs.drops import Drops
from tunix_like.runs.feed import Feed, Work
from tunix_like.runs.job import Job
from tunix_like.runs.rehearsal import rehearse
from tunix_like.runs.row_stream import RowStream
from tunix_like.runs.run import Run
from tunix_like.runs.settings import SettingsWatch, fields_of
from tunix_like.training.reference import Reference
from tunix_like.training.trainer import Trainer

# Checking a row costs as much as tokenizing it. What this time does not reach is checked when it is used.
SECONDS_TO_CHECK_AHEAD = 3
ROWS_TO_CHECK_AT_ONCE = 64
# Adapters need a higher rate than full weights to move as far.
LORA_RATE_FACTOR = 10
RL_STAGES = ("flatten", "collate_fn", "compute_advantages", "compute_loss")


class Learner(abc.ABC):
    """A subclass says how to check rows, prepare them, learn from them and evaluate on them."""

    name: str
    method: str  # which of its views of a row the data is judged by: "sft", "dpo", "kto", "reward" or "rl"
    default_learning_rate: float
    algo_config: Any
    rollout_config: Any = None
    reference: Reference | None = None

    def __init__(
        self, binding: Binding, tokenizer: Tokenizer, training_config: TrainingConfig | None
    ) -> None:
        for stage in RL_STAGES:
            require(
                self.method == "rl" or not hasattr(self, stage),
                f"{type(self).__name__}.{stage} would never be called: only RL learners have that stage. "
                "For a loss on pairs, use registry.register_preference_loss_fn.",
            )
        self.model, self.tokenizer = binding.model, tokenizer
        self.training_config = training_config or TrainingConfig()
        rate = self.default_learning_rate * (LORA_RATE_FACTOR if self.model.source.lora else 1)
        self.trainer = Trainer(binding, self.training_config, rate)
        self.trainers = {"model": self.trainer}  # all that a checkpoint holds
        saves = self.training_config.output_dir or self.training_config.checkpoint_dir
        self._fingerprint = fingerprint(binding.snapshot()) if saves else None
        self.steps_done = 0
        self._stream: RowStream | None = None  # of the latest call of `train`
        self._planned_total: int | None = None
        # What tells whether another max_length would have given the same steps. Format 1 did not record it.
        self._lengths_seen: dict[str, float] = {"longest_sequence": 0, "dropped_rows": 0}
        self._stages: list[
            list[int | None]
        ] = []  # the max_steps and num_epochs of each finished call of `train`
        self._watch = SettingsWatch(self._configs)
        self.samples: list[dict[str, Any]] = []  # of the latest step or evaluation

    @abc.abstractmethod
    def _check(self, rows: Sequence[LocatedRow]) -> None:
        """Raises what a step would raise for these rows, without running the model."""

    @abc.abstractmethod
    def _prepare(self, work: Work) -> Any:
        """Turns rows into a batch. In `train`, it runs on another thread, `_lookahead` steps before its turn."""

    @abc.abstractmethod
    def _learn(self, batch: Any, rate: float, metrics_buffer: MetricsBuffer) -> None:
        """Updates the model."""

    @abc.abstractmethod
    def _evaluate(
        self, rows: Sequence[LocatedRow], start: int, metrics_buffer: MetricsBuffer
    ) -> None:
        """Adds to `metrics_buffer` the results for the held-out rows from `start` on."""

    @property
    def total_steps(self) -> int | None:
        """The step at which the schedule ends."""
        return self.training_config.max_steps or self._planned_total

    @property
    def rows_done(self) -> int:
        """The number of rows that `train` has used, over all epochs."""
        return self._stream.used_count if self._stream else 0

    @property
    def _configs(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("training_config", "algo_config", "rollout_config")
        }

    @property
    def _review_method(self) -> str:
        return self.method

    @property
    def _columns_asked_for(self) -> Collection[str]:
        """The columns that the user's code reads, with "*" if it may read any."""
        return ()

    def _apply_algo_config(self) -> None:
        """Makes again whatever was made from `algo_config`, after a field of it has changed."""
        self.__dict__.pop("_objective", None)

    def _follow_settings(self) -> None:
        self._watch.follow(self._configs, self._apply_algo_config)

    def _length(self, row: LocatedRow) -> int:
        """What tells the longest row of a batch."""
        return len(str(row))

    @property
    def _lookahead(self) -> int:
        return 1

    @property
    def _eval_batch_size(self) -> int:
        return self.training_config.batch_size

    def _preview(self, step: int, rows: dict[int, LocatedRow]) -> None:
        """Gets this host's rows of a step that can't be prepared ahead, by index, during the update before it."""
        return None

    def _keeps(self, row: LocatedRow) -> bool:
        """Whether a step would use the row, and not drop it."""
        return True

    def _start_rehearsal(self) -> list[Any]:
        """Refuses a dry run that can't be made. Returns the weights that steps in preparation would hold."""
        return []

    def _begin(self, work: Work) -> None:
        """Gives `work` whatever it needs of the model as it is now. It runs between updates."""
        sharding.drop_stale_reservations()
        self._follow_settings()
        for trainer in self.trainers.values():
            trainer.start()

    def step(self, rows: Rows | Iterable[Row]) -> Metrics:
        """One step on these rows. Returns its metrics."""
        indexed, began = as_rows(rows), time.perf_counter()
        work = Work(self.steps_done, [row_at(indexed, i) for i in range(len(indexed))])
        self._begin(work)
        work.batch = self._prepare(work)
        Drops().add(work.metrics_buffer).require_use()
        return self._finish(work, began)

    def _finish(self, work: Work, began: float) -> Metrics:
        rate = self.trainer.optimizer.rate(self.steps_done, self.total_steps)
        if work.batch is not None:
            with self._naming_the_longest(work.rows):
                self._learn(work.batch, rate, work.metrics_buffer)
        self.steps_done += 1
        if self._stream:
            self._stream.mark_used(work.visits)
        if seen := self._lengths_seen:
            seen["longest_sequence"] = max(
                seen["longest_sequence"], work.metrics_buffer.largest("tokens")
            )
            seen["dropped_rows"] += len(work.metrics_buffer.dropped)
        self.samples, metrics, seconds = (
            work.metrics_buffer.samples,
            work.metrics_buffer.reduce(),
            time.perf_counter() - began,
        )
        if self.training_config.optimizer is None:
            metrics["learning_rate"] = rate
        speed = metrics.get("tokens", 0) / seconds
        return {
            "step": float(self.steps_done),
            **metrics,
            "tokens_per_second": speed,
            "seconds/step": seconds,
        }

    @contextlib.contextmanager
    def _naming_the_longest(self, rows: Sequence[LocatedRow]) -> Iterator[None]:
        try:
            yield
        except SequenceTooLong as error:
            longest = max(filter(self._keeps, rows), key=self._length)
            limit = f" max_length (--max_length {error.fitting}) leaves such rows out."
            raise UserError(
                f"{longest.where}: {error}{limit if self.method != 'rl' else ''}"
            ) from error

    def evaluate(self, rows: Rows | Iterable[Row]) -> Metrics:
        """Metrics over held-out rows, each counted once. The model does not change."""
        self._follow_settings()
        indexed, metrics_buffer, size = as_rows(rows), MetricsBuffer(), self._eval_batch_size
        for start in range(0, len(indexed), size):
            interrupts.poll()
            batch = [row_at(indexed, i) for i in range(start, min(start + size, len(indexed)))]
            with self._naming_the_longest(batch):
                self._evaluate(batch, start, metrics_buffer)
        Drops().add(metrics_buffer).require_use()
        self.samples = metrics_buffer.samples
        return metrics_buffer.reduce()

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
        self._follow_settings()
        config = self.training_config
        sharding.require_present(self.model.mesh)
        order = Order(as_rows(rows), config.seed, config.shuffle)
        held_out = None if eval_rows is None else as_rows(eval_rows)
        for name in ("keep_best", "patience", "eval_every"):
            require(
                held_out or not getattr(config, name),
                f"{name} needs held-out rows. Give eval_rows (--eval_data).",
            )
        self._require_one_length(len(order.rows))
        stream = RowStream(order, self._stream.state() if self._stream else None)
        # Without a checkpoint to answer to, other rows simply begin another pass.
        stream = RowStream(order) if stream.change and self._fingerprint is None else stream
        steps_left = self._planned_steps(stream) - self.steps_done
        require(
            steps_left > 0
            or self._fingerprint is not None,  # a run with a folder says that it had ended
            f"This learner has taken its {self.steps_done} steps. Raise max_steps or num_epochs, or make a new one.",
        )
        count = min(max(steps_left, 0) * config.batch_size, len(order.rows))
        self._check_ahead(stream.row, range(stream.used_count, stream.used_count + count))
        if held_out:
            self._check_ahead(functools.partial(row_at, held_out), range(len(held_out)))
        remarks = review(order.rows, held_out, self._review_method, self._columns_asked_for)
        for trainer in self.trainers.values():
            trainer.start()
        if dry_run := simulation.current():
            rehearse(
                dry_run,
                self,
                order,
                max(count, config.batch_size) if config.max_steps else count,
                held_out,
            )
            return []
        job = None if self._fingerprint is None else Job(self._job(order.rows), self._digest_code)
        with (
            self._using(stream),
            Run(self, job, order, self._yardstick(held_out), recipe, callbacks) as run,
        ):
            for remark in remarks:
                run.warn(remark)
            self._planned_total = run.total_steps
            with self._watch.training(), self._feed() as feed:
                history = list(self._steps(run, feed, held_out))
            run.finish()
        self._stages.append([config.max_steps, config.num_epochs])
        return history

    @contextlib.contextmanager
    def _using(self, stream: RowStream) -> Iterator[None]:
        """A call of `train` that is refused leaves the record of used rows as it was."""
        earlier, steps_before = self._stream, self.steps_done
        self._stream = stream
        try:
            yield
        finally:
            if self.steps_done == steps_before:
                self._stream = earlier

    def _require_one_length(self, row_count: int) -> None:
        config = self.training_config
        steps = math.ceil(config.num_epochs * row_count / config.batch_size)
        require(
            config.num_epochs == 1 or (config.max_steps or 0) <= steps,
            f"num_epochs={config.num_epochs} ends at step {steps}, but max_steps is {config.max_steps}. "
            "Give only one of them.",
        )

    def _end(self, stream: RowStream) -> int | None:
        """The number of rows after which training stops, if that is what decides."""
        config = self.training_config
        return None if config.max_steps else config.num_epochs * stream.rows_per_epoch

    def _planned_steps(self, stream: RowStream | None = None) -> int:
        """The step at which training will stop."""
        stream = stream or self._stream
        assert stream
        config, end = self.training_config, self._end(stream)
        if end is None:
            return config.max_steps or 0
        return self.steps_done + stream.steps_until(end, config.batch_size)

    def _feed(self) -> Feed:
        assert self._stream
        end, size = self._end(self._stream), self.training_config.batch_size
        return Feed(
            self._stream, end, size, self._begin, self._prepare, self._lookahead, self._preview
        )

    def _steps(self, run: Run, feed: Feed, held_out: Rows | None) -> Iterator[Metrics]:
        assert self._stream
        total, end = run.total_steps, self._end(self._stream)

        def over() -> bool:
            return (
                self.steps_done >= total
                or (end is not None and self.rows_done >= end)
                or run.stopped
            )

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
            with run.saving_on_failure(functools.partial(self._is_unchanged_since, self._updates)):
                metrics = self._finish(work, began)
            with run.saving_on_failure():
                run.stepped(metrics, work.metrics_buffer)
                metrics = metrics | evaluate_if_due()
            run.end_step()
            yield metrics

    @property
    def _updates(self) -> int:
        return sum(trainer.updates for trainer in self.trainers.values())

    def _is_unchanged_since(self, updates: int, error: BaseException) -> bool:
        """Whether a step that failed has left the weights as they were, on every host."""
        on_all_hosts = not hosts.several() or (
            isinstance(error, UserError) and not isinstance(error, OutOfMemory)
        )
        return self._updates == updates and on_all_hosts

    def _check_ahead(self, read: Callable[[int], LocatedRow], places: Sequence[int]) -> None:
        def check(share: Sequence[int]) -> None:
            deadline = time.monotonic() + SECONDS_TO_CHECK_AHEAD
            for start in range(0, len(share), ROWS_TO_CHECK_AT_ONCE):
                if time.monotonic() < deadline:
                    self._check(
                        [read(place) for place in share[start : start + ROWS_TO_CHECK_AT_ONCE]]
                    )

        hosts.in_shares(places, check)

    def _job(self, rows: Rows) -> dict[str, Any]:
        """What must be the same for a checkpoint to be this job's."""
        return {
            "starting weights": self._fingerprint,
            "reference": self.reference and fingerprint(self.reference.weights),
            "chat template": digests.of_data(self.tokenizer.chat_template),
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "model config": config_fingerprint(self.model.source.config),
        } | self._settings()

    def _code(self) -> dict[str, Any]:
        """The functions, classes and objects that the user may have written, by what they are for."""
        own = {
            name: member
            for name, member in code_digests.members(type(self)).items()
            if name != "evaluate"
        }
        return {"learner's class": own, "optimizer": self.training_config.optimizer}

    def _digest_code(self) -> dict[str, int]:
        return code_digests.of_code(self._code(), opaque=(Learner,))

    def _yardstick(self, held_out: Rows | None) -> int | None:
        """Two evaluations can be compared if this is the same for both."""
        if not held_out or not (self.training_config.keep_best or self.training_config.patience):
            return None
        return sum(digests.of_row(row_at(held_out, i)) for i in range(len(held_out))) % 2**64

    def _settings(self) -> dict[str, Any]:
        lora = {f"lora.{name}": value for name, value in fields_of(self.model.source.lora).items()}
        own = fields_of(*self._configs.values())
        source = self.model.source
        machine = {
            "compute_dtype": self.model.compute_dtype.name,
            "failed_kernels": list(source.failed_kernels),
        }
        return {"learner": type(self).__name__, "model": source.name} | own | lora | machine

    @property
    def _planners(self) -> list[Planner]:
        own = [
            planner
            for trainer in self.trainers.values()
            for planner in (trainer.planner, trainer.scoring_planner)
        ]
        return own + ([self.reference.planner] if self.reference else [])

    def _arrays(self) -> dict[str, Any]:
        return {name: trainer.arrays() for name, trainer in self.trainers.items()}

    def _state(self) -> dict[str, Any]:
        """With the arrays and the used rows, all that a run is. Random draws derive from the seed and the step."""
        return {
            "step": self.steps_done,
            "total_steps": self.total_steps,
            "earlier_stages": self._stages,
            **self._lengths_seen,
            "trainers": {name: trainer.state() for name, trainer in self.trainers.items()},
            "machine": str(self.model.mesh.abstract_mesh),
            "plans": [planner.state() for planner in self._planners],
        }

    def _used_rows(self) -> dict[str, Any]:
        """This grows with the run, so it is no part of `_state`, which is taken before every step."""
        assert self._stream
        return self._stream.state()

    def _restore(self, arrays: dict[str, Any], state: dict[str, Any], stream: RowStream) -> None:
        self.steps_done, self._stream = state["step"], stream
        self._lengths_seen = {name: state[name] for name in self._lengths_seen if name in state}
        for name, trainer in self.trainers.items():
            trainer.restore(arrays[name], state["trainers"][name])
        if state["machine"] == str(
            self.model.mesh.abstract_mesh
        ):  # the same shapes give the same bits
            for planner, saved in zip(
                self._planners, state["plans"], strict=False
            ):  # a reference may be new or gone
                planner.restore(saved)
