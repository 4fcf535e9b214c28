"""The loop that every learner runs: a step at a time, with evaluation, checkpoints and logs."""

import abc
import contextlib
import contextvars
import functools
import pkgutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from flax import nnx

from tunix_like import digests, interrupts
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.supervised import SupervisedConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data import grain_datasets
from tunix_like.data.chat import default_template
from tunix_like.data.mixing import Mix
from tunix_like.data.order import Order, row_at, stream_order
from tunix_like.data.review import review
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.devices import hosts, sharding, simulation
from tunix_like.errors import OutOfMemory, SequenceTooLong, UserError, require
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models import token_rows, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import OwnModel
from tunix_like.runs import code_digests, defaults, model_identity, preflight, run_folder
from tunix_like.runs.callbacks import Callback
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.drops import DropCounter
from tunix_like.runs.endless_stream import EndlessStream, Stream
from tunix_like.runs.feed import Feed, PendingStep
from tunix_like.runs.job import Job
from tunix_like.runs.rehearsal import ROWS_SEARCHED, Rehearsal
from tunix_like.runs.row_stream import RowStream
from tunix_like.runs.run import Run
from tunix_like.runs.settings import SettingsWatch, fields_of
from tunix_like.runs.train_state import TrainState
from tunix_like.training.reference import Reference
from tunix_like.training.trainer import Trainer

# An evaluation that samples takes at least this many rows at once, to keep the sampler busy.
LEAST_SAMPLING_BATCH = 1024


# A loss is compiled once for many steps, so within it the step must be an argument.
_traced_step: contextvars.ContextVar[int] = contextvars.ContextVar("traced step")


@contextlib.contextmanager
def tracing_step(step: int) -> Iterator[None]:
    """Within the block, a learner's `steps_done` is this argument of the program being traced."""
    token = _traced_step.set(step)
    try:
        yield
    finally:
        _traced_step.reset(token)


def learner_class_of(config: AlgorithmConfig | SupervisedConfig) -> Any:
    """Returns the built-in learner that carries out a config's algorithm."""
    return pkgutil.resolve_name(f"tunix_like:{config.learner}")


class Learner(abc.ABC):
    """Trains a model in place. `RLLearner` and `SupervisedLearner` fill in its abstract methods.

    Methods with an underscore belong to those two classes. The ones that users may replace are in
    docs/extending.md.

    Attributes:
        model: The module that was given.
        shown_metrics: The metrics in the progress line. "rewards/" stands for all under it.
        samples: Some completions of the latest step or evaluation.
    """

    config_class: ClassVar[Any]
    default_learning_rate: ClassVar[float]
    shown_metrics: tuple[str, ...]
    _defaults_follow_data: ClassVar[bool] = False
    algo_config: Any
    rollout_config: RolloutConfig | None = None
    reference: Reference | None = None

    def __init__(
        self,
        model: nnx.Module,
        language_model: LanguageModel,
        tokenizer: Tokenizer,
        training_config: TrainingConfig | None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.training_config = training_config or TrainingConfig()
        vocabulary.fit(language_model, tokenizer)
        self._trained_tokens: list[int] = []
        if isinstance(language_model, Decoder) and language_model.source.lora:
            self._trained_tokens = model_identity.tokens_to_train(
                language_model, tokenizer, self.training_config
            )
            token_rows.attach(language_model, self._trained_tokens)
        self.trainer = Trainer(language_model, self.training_config, self.default_learning_rate)
        self.train_state = TrainState(self.trainer)
        self.samples: list[dict[str, Any]] = []
        self._chosen: defaults.Choices = {}
        self._watch = SettingsWatch(self._configs)
        self._starting_weights = fingerprint(language_model) if self.training_config.saves else None

    @property
    def name(self) -> str:
        return self.algo_config.algo_variant

    @property
    def steps_done(self) -> int:
        """The number of finished steps. Inside `compute_loss` it is a traced scalar."""
        return _traced_step.get(self.train_state.step)

    @property
    def total_steps(self) -> int | None:
        """The step at which the schedule ends."""
        return self.training_config.max_steps or self.train_state.total_steps

    @property
    def resolved_settings(self) -> ResolvedSettings:
        """The batch size, epochs and schedule in force. During `train`, some may be its choice."""
        return ResolvedSettings.of(self.training_config, self._chosen)

    @property
    def rows_done(self) -> int:
        """The number of rows that `train` has used, over all epochs."""
        stream = self.train_state.stream
        return stream.used_count if stream else 0

    def step(self, rows: Rows | Iterable[Row]) -> Metrics:
        """Takes one step on these rows, and returns its metrics."""
        require(
            self.resolved_settings.warmup_steps or not self.training_config.warmup_ratio,
            "warmup_ratio needs max_steps when you call step() yourself.",
        )
        indexed = as_rows(rows)
        default_template.set_if_needed(self.tokenizer, indexed)
        began = time.perf_counter()
        step = PendingStep(self.steps_done, [row_at(indexed, i) for i in range(len(indexed))])
        self._begin_step(step)
        step.batch = self._prepare_batch(step)
        DropCounter().add(step.metrics).require_usable_row()
        return self._finish_step(step, began)

    def evaluate(self, rows: Rows | Iterable[Row]) -> Metrics:
        """Returns metrics over held-out rows, each counted once. The model does not change."""
        self._follow_settings()
        indexed = as_rows(rows)
        default_template.set_if_needed(self.tokenizer, indexed)
        metrics = MetricsBuffer()
        for start in range(0, len(indexed), self._eval_batch_size):
            interrupts.poll()
            end = min(start + self._eval_batch_size, len(indexed))
            batch = [row_at(indexed, i) for i in range(start, end)]
            with self._naming_the_longest(batch):
                self._evaluate_rows(batch, start, metrics)
        DropCounter().add(metrics).require_usable_row()
        self.samples = metrics.samples
        return metrics.reduce()

    def train(
        self,
        rows: Rows | Iterable[Row],
        eval_rows: Rows | Iterable[Row] | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        recipe: str | None = None,
    ) -> list[Metrics]:
        """Trains for the configured steps or epochs, and returns the metrics of each step.

        With an `output_dir`, it writes logs and checkpoints there, and the trained model to its
        `model` folder. If the folder holds this job already, training goes on from its latest
        checkpoint. Within `dry_run`, it only writes plan.json, and takes no step.

        Args:
            rows: A list of dicts, what `data.read` returns, or a Hugging Face or Grain data set.
            recipe: The YAML that reruns the job. It is kept in the folder as config.yaml.
        """
        self._follow_settings()
        sharding.require_present(self.trainer.mesh)
        stream = self._open_stream(rows)
        held_out = None if eval_rows is None else as_rows(eval_rows)
        default_template.set_if_needed(self.tokenizer, stream.rows, held_out)
        with self._choosing_defaults(stream):
            positions = self._check_before_training(stream, held_out)
            remarks = review(stream.rows, held_out, self._data_format, self._columns_asked_for)
            self.train_state.start_trainers()
            if dry_run := simulation.current():
                self._rehearse(dry_run, stream, positions, held_out)
                return []

            with self._using(stream), self._open_run(held_out, recipe, callbacks) as run:
                assert self.train_state.stream  # Resuming has replaced it.
                remarks += preflight.remarks(
                    self.resolved_settings, run.total_steps, self.train_state.stream, held_out
                )
                for remark in remarks:
                    run.warn(remark)
                self._introduce(run)
                with self._watch.training(), self._feed() as feed:
                    history = list(self._steps(run, feed, held_out))
                run.finish()
            settings = self.resolved_settings
            self.train_state.earlier_stages.append([settings.max_steps, settings.num_epochs])
        return history

    # What a kind of learner must say.

    @abc.abstractmethod
    def _check_rows(self, rows: Sequence[LocatedRow]) -> None:
        """Raises what a step would raise for these rows, without running the model."""

    @abc.abstractmethod
    def _prepare_batch(self, step: PendingStep) -> Any:
        """Turns a step's rows into a batch. In `train`, it runs `_lookahead` steps early."""

    @abc.abstractmethod
    def _learn(self, batch: Any, metrics: MetricsBuffer) -> None:
        """Updates the model."""

    @abc.abstractmethod
    def _evaluate_rows(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> None:
        """Adds the results of some held-out rows, of which the first has the index `start`."""

    @abc.abstractmethod
    def _apply_algo_config(self) -> None:
        """Makes again whatever was made from `algo_config`, after a field of it has changed."""

    # What a kind of learner may change.

    @property
    def _lookahead(self) -> int:
        """The number of steps that are prepared on other threads, ahead of their updates."""
        return 1

    @property
    def _eval_batch_size(self) -> int:
        return self.training_config.batch_size or defaults.FIXED["batch_size"]

    @property
    def _data_format(self) -> str:
        return self.algo_config.data_format

    @property
    def _columns_asked_for(self) -> Collection[str]:
        """The columns that the user's code reads, with "*" if it may read any."""
        return ()

    def _begin_step(self, step: PendingStep) -> None:
        """Gives a step whatever it needs of the model as it is now. It runs between updates."""
        sharding.drop_stale_reservations()
        self._follow_settings()
        if isinstance(self.trainer.model, OwnModel):
            self.trainer.model.require_same_weights_as(self.model)
        self.train_state.start_trainers()

    def _prefetch(self, index: int, rows: dict[int, LocatedRow]) -> None:
        """See `Feed`."""
        return None

    def _keeps(self, row: LocatedRow) -> bool:
        """Returns whether a step would use the row, and not drop it."""
        return True

    def _check_held_out_rows(self, rows: Sequence[LocatedRow]) -> None:
        """Raises what an evaluation would raise for these rows, without running the model."""
        self._check_rows(rows)

    def _preview(self, row: LocatedRow) -> list[str]:
        """Returns the text of a row's sequences, as the model will see them."""
        return []

    def _row_length(self, row: LocatedRow) -> int:
        return len(str(row))

    def _begin_rehearsal(self) -> list[LanguageModel]:
        """Refuses a dry run that can't be made. Returns what steps in preparation would hold."""
        return []

    # What identifies the job, so that a checkpoint of another one is refused.

    def _settings(self) -> dict[str, Any]:
        return {
            "learner": type(self).__name__,
            **model_identity.settings(self.trainer.model),
            **fields_of(*self._configs.values(), self.resolved_settings),
            "chosen": list(self._chosen),
        }

    def _shown_settings(self) -> dict[str, Any]:
        """Returns further settings for the report, which change nothing that is learned."""
        return {}

    def _fingerprints(self) -> dict[str, Any]:
        return {
            "starting weights": self._starting_weights,
            "trained tokens": self._trained_tokens,
            "reference": fingerprint(self.reference.model) if self.reference else None,
            **model_identity.fingerprints(self.trainer, self.tokenizer),
        }

    def _user_code(self) -> dict[str, Any]:
        """Returns the functions, classes and objects that the user may have written, by purpose."""
        members = code_digests.members(type(self))
        members.pop("evaluate", None)  # It changes nothing that is learned.
        code = {"learner's class": members, "optimizer": self.training_config.optimizer}
        return code | model_identity.user_code(self.model)

    def _digest_code(self) -> dict[str, int]:
        return code_digests.of_code(self._user_code(), opaque=(Learner, nnx.Variable))

    def _evaluation_digest(self, held_out: Rows) -> int:
        return sum(digests.of_row(row_at(held_out, i)) for i in range(len(held_out))) % 2**64

    # The loop itself.

    @contextlib.contextmanager
    def _choosing_defaults(self, stream: Stream) -> Iterator[None]:
        config = self.training_config
        earlier_job = hosts.on_first(lambda: run_folder.begun_job(config)) if config.saves else None
        self._chosen = defaults.choose(
            config, stream.rows_per_epoch, self._defaults_follow_data, earlier_job
        )
        try:
            yield
        finally:
            self._chosen = {}  # A later call of `step` must not get the end of a decay.

    def _open_run(
        self, held_out: Rows | None, recipe: str | None, callbacks: Sequence[Callback]
    ) -> Run:
        config = self.training_config
        settings = self._settings()
        stream = self.train_state.stream
        if stream and isinstance(stream.rows, Mix):
            settings["data weights"] = list(map(float, stream.rows.weights))
        job = Job(self._fingerprints() | settings, self._digest_code) if config.saves else None
        digest = None
        if held_out and (config.keep_best or config.patience):
            digest = self._evaluation_digest(held_out)
        shown_settings = settings | {"learning_rate": self._peak_rate} | self._shown_settings()
        return Run(self, job, shown_settings, digest, recipe, callbacks)

    def _introduce(self, run: Run) -> None:
        """Says how the run will train, and shows the next row."""
        stream = self.train_state.stream
        if not (stream and self.training_config.progress) or self.steps_done >= run.total_steps:
            return
        settings = self.resolved_settings
        unset = [name for name in self._chosen if name in defaults.FIXED]
        if self.training_config.warmup_ratio is not None:
            unset.remove("warmup_steps")
        run.say(defaults.describe(settings, unset, stream.rows_per_epoch, self._peak_rate))
        positions = range(stream.used_count, stream.used_count + settings.batch_size)
        with contextlib.suppress(UserError):  # The step that gets to a bad row will report it.
            if row := next(filter(self._keeps, map(stream.row, positions)), None):
                run.show_row(row.where, self._preview(row))

    @property
    def _peak_rate(self) -> float | None:
        return None if self.training_config.has_own_optimizer else self.trainer.optimizer.peak_rate

    def _steps(self, run: Run, feed: Feed, held_out: Rows | None) -> Iterator[Metrics]:
        state = self.train_state
        assert state.stream
        last_row = state.stream.end(self.resolved_settings)

        def is_over() -> bool:
            is_out_of_rows = last_row is not None and self.rows_done >= last_row
            return state.step >= run.total_steps or is_out_of_rows or run.is_stopped

        def evaluate_if_due() -> Metrics:
            eval_every = self.resolved_settings.eval_every or run.total_steps
            is_due = is_over() or state.step % eval_every == 0
            if not (held_out and is_due) or run.evaluated_at == state.step:
                return {}
            results = run.interruptible(lambda: self.evaluate(held_out))
            return run.report_evaluation(results, self.samples)

        with run.saving_on_failure():
            evaluate_if_due()  # This is before training, or a run was saved without its evaluation.
        while not is_over():
            began = time.perf_counter()
            with run.saving_on_failure():
                step = run.interruptible(lambda: feed.next(state.step, run.total_steps))
            with run.saving_on_failure(functools.partial(self._is_unchanged_since, state.updates)):
                metrics = self._finish_step(step, began)
            with run.saving_on_failure():
                run.report_step(metrics, step.metrics)
                metrics = metrics | evaluate_if_due()
            run.end_step()
            yield metrics

    def _finish_step(self, step: PendingStep, began: float) -> Metrics:
        """Learns from a prepared step, and returns its metrics."""
        learning_rate = self._learning_rate(self.trainer)
        if step.batch is not None:
            with self._naming_the_longest(step.rows):
                self._learn(step.batch, step.metrics)
        self.train_state.count_step(step)
        self.samples = step.metrics.samples

        metrics = {"step": float(self.steps_done)} | step.metrics.reduce()
        if not self.training_config.has_own_optimizer:
            metrics["learning_rate"] = learning_rate
        seconds = time.perf_counter() - began
        metrics["tokens_per_second"] = metrics.get("tokens", 0) / seconds
        metrics["seconds/step"] = seconds
        return metrics

    def _learning_rate(self, trainer: Trainer) -> float:
        # The rest of a finished decay would teach next to nothing, so one of our choice restarts.
        restart = self.train_state.extended_at if "schedule" in self._chosen else 0
        factor = self.resolved_settings.rate_factor(self.steps_done, self.total_steps, restart)
        return trainer.optimizer.peak_rate * factor

    def _feed(self) -> Feed:
        assert self.train_state.stream
        return Feed(
            self.train_state.stream,
            self.resolved_settings,
            self._lookahead,
            self._begin_step,
            self._prepare_batch,
            self._prefetch,
        )

    def _open_stream(self, rows: Rows | Iterable[Row]) -> Stream:
        """Returns the rows in training order, past those that an earlier call of `train` used."""
        config = self.training_config
        earlier = self.train_state.stream.state() if self.train_state.stream else None
        stream: Stream
        if config.max_steps and grain_datasets.may_be_endless(rows):
            require(
                config.num_epochs in (None, 1),
                "An endless data set has no epochs. Leave out num_epochs.",
            )
            stream = EndlessStream(stream_order(rows, config.seed, config.shuffle), earlier)
        else:
            stream = RowStream(Order(as_rows(rows), config.seed, config.shuffle), earlier)
        # Without a checkpoint to answer to, other rows simply begin another pass.
        return stream.reopened(None) if stream.change and not config.saves else stream

    def _check_before_training(self, stream: Stream, held_out: Rows | None) -> range:
        """Refuses settings and rows that would fail later. Returns the positions of coming rows."""
        positions = preflight.coming_positions(
            self.resolved_settings, stream, self.steps_done, self.training_config.saves
        )
        preflight.check_ahead(self._check_rows, stream.row, positions)
        self._check_held_out(held_out)
        return positions

    def _check_held_out(self, held_out: Rows | None) -> None:
        preflight.require_held_out(self.training_config, held_out)
        if held_out:
            read = functools.partial(row_at, held_out)
            preflight.check_ahead(self._check_held_out_rows, read, range(len(held_out)))

    def _rehearse(
        self,
        dry_run: simulation.Simulation,
        stream: Stream,
        positions: range,
        held_out: Rows | None,
    ) -> None:
        settings = self.resolved_settings
        # With max_steps, a batch is full even if that takes several epochs.
        count = max(len(positions), settings.batch_size) if settings.max_steps else len(positions)
        rows = [stream.row(positions.start + i) for i in range(min(count, ROWS_SEARCHED))]
        if dry_run.planned:
            dry_run.forget_earlier_steps()
        held_models = self._begin_rehearsal()
        rehearsal = Rehearsal(dry_run, self, self._keeps, self._eval_batch_size, bool(held_models))
        rehearsal.run(rows, held_out, stream.last_step(settings, self.steps_done))

    @contextlib.contextmanager
    def _using(self, stream: Stream) -> Iterator[None]:
        """A call of `train` that is refused leaves the record of used rows as it was."""
        state = self.train_state
        earlier_stream = state.stream
        steps_before = state.step
        state.stream = stream
        try:
            yield
        finally:
            if state.step == steps_before:
                state.stream = earlier_stream

    @contextlib.contextmanager
    def _naming_the_longest(self, rows: Sequence[LocatedRow]) -> Iterator[None]:
        """Adds the row's place to the error for a sequence that does not fit in memory."""
        try:
            yield
        except SequenceTooLong as error:
            longest = max(filter(self._keeps, rows), key=self._row_length)
            message = f"{longest.where}: {error}"
            if isinstance(self.algo_config, SupervisedConfig):
                message += f" max_length (--max_length {error.fitting}) leaves such rows out."
            raise UserError(message) from error

    def _is_unchanged_since(self, updates: int, error: BaseException) -> bool:
        """Returns whether a step that failed has left the weights as they were, on every host."""
        is_on_all_hosts = isinstance(error, UserError) and not isinstance(error, OutOfMemory)
        return self.train_state.updates == updates and (
            is_on_all_hosts or not hosts.is_multi_host()
        )

    @property
    def _configs(self) -> dict[str, Any]:
        return {
            "training_config": self.training_config,
            "algo_config": self.algo_config,
            "rollout_config": self.rollout_config,
        }

    def _follow_settings(self) -> None:
        self._watch.follow(self._configs, self._apply_algo_config)

    def _is_own_config(self, config: object) -> bool:
        """Returns whether a config is of this learner's algorithm, or of a variant of that."""
        if isinstance(config, self.config_class):
            return True
        if not isinstance(config, AlgorithmConfig | SupervisedConfig):
            return False
        return learner_class_of(config).config_class is self.config_class
