"""What a training run shows and leaves behind: progress, logs, checkpoints, the export and the report."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from tunix_like import interrupts
from tunix_like.config.checks import listed
from tunix_like.data.order import Order
from tunix_like.devices import hosts
from tunix_like.errors import HostLost, UserError, require
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models.hf.export import export
from tunix_like.report.page import write_report
from tunix_like.runs import run_folder
from tunix_like.runs.advice import Advisor
from tunix_like.runs.callbacks import Best, Callback, Profiler, WeightsAndBiases
from tunix_like.runs.drops import Drops
from tunix_like.runs.job import Job
from tunix_like.runs.progress import Progress
from tunix_like.runs.resumption import Resumable, Resumption, resume
from tunix_like.runs.run_log import RunLog

Result = TypeVar("Result")

SECONDS_BETWEEN_CHECKPOINTS = 300


class Run:
    """Entering it claims the folder, and resumes the learner from the latest checkpoint there.

    Args:
        job: What the checkpoints must have been made by. It is None if nothing is saved.
        yardstick: A digest of what evaluations measure with: the held-out rows and the rewards.
    """

    def __init__(
        self,
        learner: Resumable,
        job: Job | None,
        order: Order,
        yardstick: int | None,
        recipe: str | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._learner = learner
        self._job = job
        self._order = order
        self._yardstick = yardstick
        self._recipe = recipe
        self._config, self._callbacks = learner.training_config, listed(callbacks)
        require(
            all(isinstance(one, Callback) for one in self._callbacks),
            "callbacks must be instances of Callback.",
        )
        self._stack, self._interrupts = (
            contextlib.ExitStack(),
            interrupts.Interrupts(self._save_now),
        )
        self.folder = run_folder.output_folder(self._config)
        self.stopped = False  # by a callback
        self._log: RunLog | None = None
        self._unlogged: Metrics = {}
        self._best: Best | None = None
        self._wandb_id: str | None = None
        self._state_before_work: dict[str, Any] | None = None
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        learner = self._learner
        with self._stack:
            resumption = Resumption()
            if self._job:
                resumption = resume(learner, self._job, self._order, self._recipe, self._stack)
                self._stack.enter_context(self._interrupts)
            self._checkpoints, self._first_step = resumption.checkpoints, learner.steps_done
            self.evaluated_at: int = resumption.state.get("evaluated_at", learner.steps_done or -1)
            self.total_steps = learner._planned_steps()
            visible = self._config.progress and hosts.is_first()
            self._progress = Progress(learner.name, learner.steps_done, self.total_steps, visible)
            self._stack.callback(self._progress.close)
            for note in resumption.notes:
                self._progress.warn(note)
            hosts.gather(lambda: self._open_outputs(resumption))
            self._drops, self._stack = Drops(used=learner.steps_done > 0), self._stack.pop_all()
        if 0 < learner.steps_done < self.total_steps and not self.stopped:
            self._progress.say(f"Going on from step {learner.steps_done}.")
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def warn(self, text: str) -> None:
        self._progress.warn(text)

    def _open_outputs(self, resumption: Resumption) -> None:
        if self.folder and hosts.is_first():
            has_settings = resumption.keeps_records and (self.folder / "settings.json").exists()
            self._log = RunLog(
                self.folder,
                self._learner.steps_done,
                None if has_settings else self._learner._settings(),
            )
            self._stack.push(self._report)
            self._stack.callback(self._log.close)
        self._callbacks[:0] = self._built_in_callbacks(resumption.state)

    def _built_in_callbacks(self, saved: dict[str, Any]) -> list[Callback]:
        config, learner, say = self._config, self._learner, self._progress.say
        found: list[Callback] = [Advisor(say)]
        if config.keep_best or config.patience:
            self._best = Best(config, self.folder, say, saved.get("best"), self._yardstick)
            if self._best.has_started_again:
                self._best.set_earlier_aside(learner.steps_done)
                self.evaluated_at = -1
            self.stopped = self._best.spent
            found.append(self._best)
        if config.wandb_project and hosts.is_first():
            logger = WeightsAndBiases(
                config.wandb_project, saved.get("wandb_id"), self.folder, learner._settings()
            )
            self._wandb_id = logger.run_id
            self._stack.push(logger.close)
            found.append(logger)
        if config.profile and self.folder and hosts.is_first():
            found.append(
                profiler := Profiler(learner.steps_done, self.total_steps, self.folder, say)
            )
            self._stack.callback(profiler.close)
        return found

    def _notify(self, event: str, metrics: Metrics, write: Callable[[RunLog], None]) -> None:
        """The first host logs, and every host runs the callbacks. Any of them may stop the run, or fail it."""

        def answers() -> list[Any]:
            if self._log:
                write(self._log)
            return [
                getattr(callback, event)(self._learner, dict(metrics))
                for callback in self._callbacks
            ]

        self.stopped |= any(map(any, hosts.gather(answers)))

    @contextlib.contextmanager
    def saving_on_failure(
        self, can_save: Callable[[BaseException], bool] = lambda error: True
    ) -> Iterator[None]:
        """For work in which a row, a reward or a callback may fail while the weights are those of the last step.

        It also saves and stops the run when a signal has cut `interruptible` work short.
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
        """Runs a rollout or an evaluation, which a signal's save does not wait for. Use it in `saving_on_failure`.

        The resumed run does the work again. Planning a batch changes the shapes of later ones, and with them the bits
        of their results, so it is the state from before the work that is saved.
        """
        if not self._checkpoints:
            return work()
        self._state_before_work = self._learner._state()
        result = self._interrupts.abandon_on_signal(work)
        self._state_before_work = None
        return result

    def stepped(self, metrics: Metrics, metrics_buffer: MetricsBuffer) -> None:
        step = self._learner.steps_done
        self._drops.add(metrics_buffer, self._progress.say)
        self._progress.step(step, metrics)
        self._unlogged = metrics

        def write(log: RunLog) -> None:
            log.append("samples.jsonl", step, metrics_buffer.samples)
            log.append(
                "dropped.jsonl", step, [{"reason": reason} for reason in metrics_buffer.dropped]
            )

        self._notify("on_step", metrics, write)

    def evaluated(self, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        step, metrics = (
            self._learner.steps_done,
            {f"eval/{name}": value for name, value in results.items()},
        )
        self._progress.evaluation(step, metrics)
        self._unlogged = self._unlogged and self._unlogged | metrics

        def write(log: RunLog) -> None:
            # A checkpoint from before its step's evaluation has that made up for each time that it is resumed.
            if step != log.last_evaluation or (self._best and self._best.has_started_again):
                log.metrics(step, metrics, "eval.jsonl")
                log.append(
                    "samples.jsonl", step, [{**sample, "held_out": True} for sample in samples]
                )

        self._notify("on_evaluation", metrics, write)
        self.evaluated_at = step
        return metrics

    def _log_step(self) -> None:
        """A step's line waits for its evaluation, and comes before any save: no checkpoint is ahead of the logs."""
        metrics, self._unlogged = self._unlogged, {}
        if self._log and metrics:
            self._log.metrics(self._learner.steps_done, metrics)

    def end_step(self) -> None:
        if not self._checkpoints:
            return
        step, every = self._learner.steps_done, self._config.checkpoint_every

        def log_and_vote() -> tuple[bool, int]:
            self._log_step()
            due = (
                step % every == 0
                if every
                else time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
            )
            return due, self._interrupts.received

        with self.saving_on_failure():
            votes = hosts.gather(log_and_vote)
        if signal_number := max(number for _, number in votes):
            self._save_now()
            interrupts.stop(signal_number)
        first_host_is_due = votes[0][0]
        if first_host_is_due:
            self._save()

    def _save_now(self) -> None:
        """Before the run stops early."""
        with contextlib.suppress(
            UserError
        ):  # the checkpoints may lie on another disk than the logs
            self._log_step()
        if self._checkpoints and self._drops.used:
            self._save()
            self._checkpoints.wait()
            self._progress.say(
                f"Step {self._learner.steps_done} is saved. The same command goes on from there."
            )

    def _save(self) -> None:
        assert self._checkpoints and self._job
        own = {
            "best": self._best and self._best.state,
            "wandb_id": self._wandb_id,
            "evaluated_at": self.evaluated_at,
        }
        state = (self._state_before_work or self._learner._state()) | {
            "used_rows": self._learner._used_rows()
        }
        self._checkpoints.save(
            self._learner.steps_done, self._learner._arrays(), state | self._job.state() | own
        )
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self._drops.require_use()
        model, tokenizer = self._learner.model, self._learner.tokenizer
        if self._drops.count:
            listed = " dropped.jsonl lists them." if self._log else ""
            self._progress.say(f"{self._drops.count} rows were dropped.{listed}")
        if self._checkpoints:
            self._save()
            self._checkpoints.wait()
        if self._learner.steps_done == self._first_step:
            remedy = "patience" if self.stopped else "max_steps or num_epochs"
            self.warn(
                f"Nothing was trained: this job had ended at step {self._first_step}. Raise {remedy} to go on."
            )
        if self.folder:
            if model.source.lora:
                export(model, tokenizer, self.folder / "adapter", merge=False)
            exported = export(model, tokenizer, self.folder / "model")
            which = (
                "Its model" if self._learner.steps_done == self._first_step else "The trained model"
            )
            self._progress.say(f"{which} is in {exported}")
        for callback in self._callbacks:
            callback.on_end(self._learner)

    def _report(self, failure: type[BaseException] | None, *_: Any) -> None:
        """A run that stops early gets one too. A report that fails is no reason to fail, or to hide why a run did."""
        assert self.folder
        try:
            write_report([self.folder], self.folder / "report.html")
        except (OSError, UserError) as error:
            if not failure:
                self._progress.say(f"The report was not written: {error}")
