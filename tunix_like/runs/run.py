"""What a training run shows and leaves behind: progress, logs, checkpoints and the export."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

from flax import nnx

from tunix_like import buckets, interrupts
from tunix_like.config.checks import listed
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import HostLost, UserError, require
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import upload
from tunix_like.models.hf.export import export, is_adapter_alone
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.report.page import write_report
from tunix_like.runs import run_folder
from tunix_like.runs.advice import Advisor, LossTrend
from tunix_like.runs.callbacks import Best, Callback, Profiler, WeightsAndBiases
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.drops import DropCounter
from tunix_like.runs.job import Job
from tunix_like.runs.local_copy import LocalCopy
from tunix_like.runs.model_record import ModelRecord, tokenizer_to_json
from tunix_like.runs.progress import Progress
from tunix_like.runs.resumption import Resumption, resume
from tunix_like.runs.run_log import RunLog, copy_logs
from tunix_like.runs.stage_record import StageRecord
from tunix_like.runs.train_state import TrainState

Result = TypeVar("Result")

SECONDS_BETWEEN_CHECKPOINTS = 300


class RunningLearner(Protocol):
    """What a run reads of its learner. It also passes the learner on to the callbacks."""

    model: nnx.Module
    tokenizer: Tokenizer
    training_config: TrainingConfig
    train_state: TrainState
    shown_metrics: tuple[str, ...]

    @property
    def resolved_settings(self) -> ResolvedSettings: ...

    @property
    def name(self) -> str: ...


class Run:
    """Entering it claims the run's folder, and resumes from the latest checkpoint there.

    Args:
        job: What the checkpoints must have been made by. It is None if nothing is saved.
        settings: What is written to settings.json and to Weights & Biases.
        evaluation_digest: Stands for the held-out rows and the rewards. Two evaluations can be
            compared only if it is the same for both.
        recipe: The YAML that reruns the job.

    Attributes:
        total_steps: The step at which the run ends.
        evaluated_at: The step of the latest evaluation, or -1.
        is_stopped: It is true once a callback has stopped the run.
    """

    def __init__(
        self,
        learner: RunningLearner,
        job: Job | None,
        settings: dict[str, Any],
        evaluation_digest: int | None,
        recipe: str | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._learner = learner
        self._state = learner.train_state
        self._config = learner.training_config
        self._job = job
        self._settings = settings
        self._evaluation_digest = evaluation_digest
        self._recipe = recipe
        self._callbacks = listed(callbacks)
        require(
            all(isinstance(callback, Callback) for callback in self._callbacks),
            "callbacks must be instances of Callback.",
        )
        self._folder = run_folder.output_folder(self._config)
        self._stack = contextlib.ExitStack()
        self._interrupts = interrupts.Interrupts(self._save_now)
        self._local: LocalCopy | None = None
        self._log: RunLog | None = None
        self._unlogged: Metrics = {}
        self._best: Best | None = None
        self._wandb_id: str | None = None
        self._saved_at = time.monotonic()
        self.is_stopped = False

    def __enter__(self) -> Self:
        state = self._state
        settings = self._learner.resolved_settings
        with self._stack:  # If anything here fails, what was opened before it is closed.
            if repository := self._config.push_to_hub:  # A refusal should come before training.
                public = self._config.hub_public
                hosts.on_first(lambda: upload.prepare_repository(repository, public))
            resumption = Resumption()
            if self._job:
                resumption = resume(
                    state, self._job, self._config, settings, self._recipe, self._stack
                )
                self._stack.enter_context(self._interrupts)
            assert state.stream
            self._checkpoints = resumption.checkpoints
            self._keep_checkpoints = resumption.keep_checkpoints
            self._stage = StageRecord(
                state.trainers["model"].model,
                state.earlier_history,
                self._learner.name,
                self._settings,
                resumption.saved.get("held_out", {}),
            )
            self._stage.set_step(state.step)
            self._first_step = state.step
            self._drops = DropCounter(used=state.step > 0)
            self.evaluated_at: int = resumption.saved.get("evaluated_at", state.step or -1)
            self.total_steps = state.stream.last_step(settings, state.step)
            state.set_total_steps(self.total_steps)

            is_visible = self._config.progress and hosts.is_first()
            self._progress = Progress(
                self._learner.name,
                self._learner.shown_metrics,
                state.step,
                self.total_steps,
                is_visible,
            )
            self._stack.callback(self._progress.close)
            for note in resumption.notes:
                self.warn(note)
            hosts.gather(lambda: self._open_outputs(resumption))
            self._stack = self._stack.pop_all()
        if 0 < state.step < self.total_steps and not self.is_stopped:
            self._progress.say(f"Going on from step {state.step}.")
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def say(self, text: str) -> None:
        self._progress.say(text)

    def show_row(self, where: str, sequences: Sequence[str]) -> None:
        self._progress.row(where, sequences)

    def warn(self, text: str) -> None:
        self._progress.warn(text)

    @contextlib.contextmanager
    def saving_on_failure(
        self, can_save: Callable[[BaseException], bool] = lambda error: True
    ) -> Iterator[None]:
        """Saves the last finished step if a row, a reward or a callback fails in the block.

        It also saves, and stops the run, when a signal has cut `interruptible` work short.
        """
        try:
            yield
        except interrupts.Interrupted as interruption:
            self._save_now()
            interrupts.stop(interruption.number)
        except (Exception, SystemExit) as error:
            if not isinstance(error, HostLost) and can_save(error):
                self._save_now()
            raise

    def interruptible(self, work: Callable[[], Result]) -> Result:
        """Runs a rollout or an evaluation, which the save on a signal does not wait for.

        Use it inside `saving_on_failure`. The resumed run does the work again.
        """
        return self._interrupts.abandon_on_signal(work) if self._checkpoints else work()

    def report_step(self, metrics: Metrics, metrics_buffer: MetricsBuffer) -> None:
        """Shows a finished step, logs its samples, and tells the callbacks."""
        step = self._state.step
        self._stage.set_step(step)
        self._drops.add(metrics_buffer, self._progress.say)
        self._progress.step(step, metrics)
        self._unlogged = metrics

        def write(log: RunLog) -> None:
            log.append("samples.jsonl", step, metrics_buffer.samples)
            reasons = [{"reason": reason} for reason in metrics_buffer.dropped]
            log.append("dropped.jsonl", step, reasons)

        self._notify("on_step", metrics, write)

    def report_evaluation(self, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        """Shows and logs an evaluation. Returns its metrics, with "eval/" before their names."""
        step = self._state.step
        metrics = {f"eval/{name}": value for name, value in results.items()}
        self._stage.add_evaluation(step, results)
        self._progress.evaluation(step, metrics)
        if self._unlogged:
            self._unlogged = self._unlogged | metrics

        def write(log: RunLog) -> None:
            # A checkpoint from before its step's evaluation is evaluated each time it is resumed.
            if step != log.last_evaluation or (self._best and self._best.was_reset):
                log.metrics(step, metrics, "eval.jsonl")
                log.append(
                    "samples.jsonl", step, [sample | {"held_out": True} for sample in samples]
                )

        self._notify("on_evaluation", metrics, write)
        self.evaluated_at = step
        return metrics

    def end_step(self) -> None:
        """Logs the step's metrics, and saves if a checkpoint is due or any host got a signal."""
        if not self._checkpoints:
            return

        def log_and_vote() -> tuple[bool, int]:
            self._log_step()
            return self._is_checkpoint_due(), self._interrupts.received

        with self.saving_on_failure():
            votes = hosts.gather(log_and_vote)
        if signal_number := max(number for _, number in votes):
            self._save_now()
            interrupts.stop(signal_number)
        is_due_on_first_host, _ = votes[0]
        if is_due_on_first_host:
            self._save()

    def finish(self) -> None:
        """Saves the last checkpoint, and exports the model."""
        self._drops.require_usable_row()
        if self._drops.count:
            pointer = " dropped.jsonl lists them." if self._log else ""
            self._progress.say(f"{self._drops.count} rows were dropped.{pointer}")
        if self._checkpoints:
            self._save()
            self._checkpoints.wait()
        has_trained = self._state.step > self._first_step
        if not has_trained:
            remedy = "max_steps" if self._config.max_steps else "num_epochs"
            if self.is_stopped:
                remedy = "patience"
            self.warn(
                f"Nothing was trained: this job had ended at step {self._first_step}. "
                f"Raise {remedy} to go on."
            )
        if self._folder:
            model = self._state.trainers["model"].model
            tokenizer = self._learner.tokenizer
            if is_adapter_alone(model):
                export(model, tokenizer, self._folder / "adapter", merge=False)
            exported = export(model, tokenizer, self._folder / "model")
            subject = "The trained model" if has_trained else "Its model"
            self._progress.say(f"{subject} is in {exported}")
            if repository := self._config.push_to_hub:
                public = self._config.hub_public
                url = hosts.on_first(
                    lambda: upload.push_to_hub(exported, repository, public=public)
                )
                self._progress.say(f"It was uploaded to {url}")
        for callback in self._callbacks:
            callback.on_end(self._learner)

    def _open_outputs(self, resumption: Resumption) -> None:
        if self._folder and hosts.is_first():
            keeps_file = resumption.keeps_records and (self._folder / "settings.json").exists()
            self._local = local = LocalCopy(self._folder)
            self._stack.callback(local.close)
            if resumption.parent_folder:
                copy_logs(resumption.parent_folder, local.path)
            self._log = RunLog(local.path, self._state.step, None if keeps_file else self._settings)
            self._stack.push(self._write_report)
            self._stack.callback(self._log.close)
        self._callbacks = self._built_in_callbacks(resumption.saved) + self._callbacks

    def _built_in_callbacks(self, saved: dict[str, Any]) -> list[Callback]:
        config = self._config
        step = self._state.step
        say = self._progress.say
        local_folder = self._local.path if self._local else None
        callbacks: list[Callback] = [Advisor(say)]
        if "loss" in self._learner.shown_metrics:
            callbacks.append(LossTrend(say, self._log, config.keep_best))
        if config.keep_best or config.patience:
            self._best = Best(config, self._folder, say, saved.get("best"), self._evaluation_digest)
            if self._best.was_reset:
                self._best.set_earlier_aside(step)
                self.evaluated_at = -1
            self.is_stopped = self._best.spent
            callbacks.append(self._best)
        if config.wandb_project and hosts.is_first():
            run_id = saved.get("wandb_id")
            logger = WeightsAndBiases(config.wandb_project, run_id, local_folder, self._settings)
            self._wandb_id = logger.run_id
            self._stack.push(logger.close)
            callbacks.append(logger)
        if config.profile and local_folder:
            profiler = Profiler(step, self.total_steps, local_folder, say)
            self._stack.callback(profiler.close)
            callbacks.append(profiler)
        return callbacks

    def _notify(self, event: str, metrics: Metrics, write: Callable[[RunLog], None]) -> None:
        """The first host logs, and every host runs the callbacks. Any may stop or fail the run."""

        def wants_to_stop() -> bool:
            if self._log:
                write(self._log)
            hooks = [getattr(callback, event) for callback in self._callbacks]
            answers = [hook(self._learner, dict(metrics)) for hook in hooks]
            return any(answers)

        self.is_stopped |= any(hosts.gather(wants_to_stop))

    def _log_step(self) -> None:
        """A step's line waits for its evaluation, and comes before any save of that step."""
        metrics = self._unlogged
        self._unlogged = {}
        if self._log and metrics:
            self._log.metrics(self._state.step, metrics)

    def _is_checkpoint_due(self) -> bool:
        if self._config.checkpoint_every:
            return self._state.step % self._config.checkpoint_every == 0
        return time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def _save_now(self) -> None:
        """Saves, and waits for the save, before the run stops early."""
        with contextlib.suppress(
            UserError
        ):  # The checkpoints may be on another disk than the logs.
            self._log_step()
        if self._checkpoints and self._drops.used:
            self._save()
            self._checkpoints.wait()
            self._progress.say(
                f"Step {self._state.step} is saved. The same command goes on from there."
            )

    def _save(self) -> None:
        assert self._checkpoints and self._job
        own_state = {
            "best": self._best.state if self._best else None,
            "wandb_id": self._wandb_id,
            "evaluated_at": self.evaluated_at,
            "keep_checkpoints": self._keep_checkpoints,
            "held_out": self._stage.held_out,
            "history": self._state.trainers["model"].model.source.history.to_json(),
            "model": self._model_record,
        }
        self._upload_logs()
        state = self._state.to_json() | self._job.state() | own_state
        self._checkpoints.save(self._state.step, self._state.arrays(), state, self._tokenizer_files)
        self._saved_at = time.monotonic()

    def _upload_logs(self) -> None:
        """Logs go to a bucket ahead of each checkpoint, but their failure does not hold it up."""
        if self._log and self._local and buckets.is_remote(self._folder):
            try:
                self._log.flush()
                self._local.upload()
            except UserError as error:
                self.warn(f"The logs will be sent again with the next checkpoint. {error}")

    @functools.cached_property
    def _model_record(self) -> dict[str, Any] | None:
        trainer = self._state.trainers["model"]
        if not isinstance(trainer.model, Decoder):
            return None
        return ModelRecord.of(trainer.model, trainer.trained).to_json()

    @functools.cached_property
    def _tokenizer_files(self) -> dict[str, str]:
        return tokenizer_to_json(self._learner.tokenizer) if self._model_record else {}

    def _write_report(self, failure: type[BaseException] | None, *_: object) -> None:
        """A run that stops early gets a report too. One that fails must not hide why it stopped."""
        assert self._local
        try:
            write_report([self._local.path], self._local.path / "report.html")
        except (OSError, UserError) as error:
            if not failure:
                self._progress.say(f"The report was not written: {error}")
