"""What a training run shows and leaves behind: progress, logs, checkpoints, the export and the report."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from etils import epath

from tunix_like import hosts
from tunix_like.config.training import TrainingConfig
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.export import export
from tunix_like.models.folder import Tokenizer
from tunix_like.report.page import write_report
from tunix_like.training import interrupts, run_folder
from tunix_like.training.advice import Advisor
from tunix_like.training.callbacks import Best, Callback, Profiler, WeightsAndBiases
from tunix_like.training.metrics import Metrics, RunLog, Tally
from tunix_like.training.progress import Progress

Closable = TypeVar("Closable")

SECONDS_BETWEEN_CHECKPOINTS = 300
DROPS_SHOWN = 3
# A run in which this many rows were dropped before any was used is not going to find one.
MOST_DROPS_BEFORE_USE = 10_000


class Resumable(Protocol):
    name: str
    model: Decoder
    tokenizer: Tokenizer
    training_config: TrainingConfig
    steps_done: int

    def _settings(self) -> dict[str, Any]: ...

    def _arrays(self) -> dict[str, Any]: ...

    def _state(self) -> dict[str, Any]: ...

    def _restore(self, arrays: dict[str, Any], state: dict[str, Any]) -> None: ...


class Run:
    """Entering it claims the folder, and resumes the learner from the latest checkpoint there."""

    def __init__(
        self,
        learner: Resumable,
        job: dict[str, Any],
        total: Callable[[], int],
        recipe: str | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._learner, self._job, self._total, self._recipe = learner, job, total, recipe
        self._config, self._callbacks = learner.training_config, list(callbacks)
        self._stack, self._interrupts = contextlib.ExitStack(), interrupts.Interrupts()
        self.folder = Path(self._config.output_dir).expanduser().resolve() if self._config.output_dir else None
        self.stopped = False  # by a callback
        self._log: RunLog | None = None
        self._checkpoints: Any = None
        self._unlogged: Metrics = {}
        self._best: Best | None = None
        self._wandb_id: str | None = None
        self._dropped, self._first_drop, self._saved_at = 0, "", time.monotonic()

    def __enter__(self) -> Self:
        learner = self._learner
        with self._stack:
            saved = self._resume() if self._config.checkpoint_dir or self.folder else {}
            if self.folder and hosts.is_first():
                self._log = self._closing(RunLog(self.folder, learner.steps_done, learner._settings()))
                self._stack.push(self._report)
            visible = self._config.progress and hosts.is_first()
            self._progress = self._closing(Progress(learner.name, learner.steps_done, self._total(), visible))
            self._callbacks[:0] = self._built_in_callbacks(saved)
            self._used, self._stack = learner.steps_done > 0, self._stack.pop_all()
        if learner.steps_done:
            self._progress.say(f"Going on from step {learner.steps_done}.")
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _closing(self, resource: Closable) -> Closable:
        self._stack.callback(resource.close)  # type: ignore[attr-defined]
        return resource

    def _resume(self) -> dict[str, Any]:
        """The state in the checkpoint that the learner now goes on from, if there is one."""
        from tunix_like.training.checkpoints import Checkpoints  # Orbax takes a second to import

        given, stack = self._config.checkpoint_dir or f"{self.folder}/checkpoints", self._stack
        place = epath.Path(given if "://" in given else Path(given).expanduser().resolve())
        hosts.on_first(lambda: bool(stack.enter_context(run_folder.claim(self.folder, place, self._job, self._recipe))))
        hosts.gather(
            lambda: require(place.exists(), f"Every host must see {place}. Give a shared or gs:// checkpoint_dir.")
        )
        saved = self._checkpoints = self._closing(Checkpoints(place))
        state = saved.state() if saved.latest else {}
        if saved.latest > self._learner.steps_done:
            self._learner._restore(saved.restore(self._learner._arrays()), state)
        stack.enter_context(self._interrupts)
        return state

    def _built_in_callbacks(self, saved: dict[str, Any]) -> list[Callback]:
        config, learner, say = self._config, self._learner, self._progress.say
        found: list[Callback] = [Advisor(say)]
        if config.keep_best or config.patience:
            self._best = Best(config, self.folder, say)
            self._best.state = saved.get("best") or self._best.state
            self.stopped = self._best.spent
            found.append(self._best)
        if config.wandb_project and hosts.is_first():
            logger = WeightsAndBiases(config.wandb_project, saved.get("wandb_id"), self.folder, learner._settings())
            self._wandb_id = logger.run_id
            found.append(self._closing(logger))
        if config.profile and self.folder and hosts.is_first():
            found.append(self._closing(Profiler(learner.steps_done, self._total(), self.folder, say)))
        return found

    def _notify(self, event: str, metrics: Metrics) -> None:
        """Every host runs the callbacks, and any of them may stop the run."""

        def wants_to_stop() -> bool:
            answers = [getattr(callback, event)(self._learner, dict(metrics)) for callback in self._callbacks]
            return any(answers)

        try:
            self.stopped |= any(hosts.gather(wants_to_stop))
        except Exception:
            self.save_now()
            raise

    def stepped(self, metrics: Metrics, tally: Tally) -> None:
        step = self._learner.steps_done
        for reason in tally.dropped[: max(DROPS_SHOWN - self._dropped, 0)]:
            self._progress.say(f"Dropped {reason}")
        self._first_drop = self._first_drop or next(iter(tally.dropped), "")
        self._dropped += len(tally.dropped)
        self._used |= bool(tally.rows_used)
        if self._dropped >= MOST_DROPS_BEFORE_USE:
            self._require_use()
        self._progress.step(step, metrics)
        if self._log:
            self._log.append("samples.jsonl", step, tally.samples)
            self._log.append("dropped.jsonl", step, [{"reason": reason} for reason in tally.dropped])
        self._unlogged = metrics
        self._notify("on_step", metrics)

    def evaluated(self, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        step, metrics = self._learner.steps_done, {f"eval/{name}": value for name, value in results.items()}
        self._progress.evaluation(step, metrics)
        if self._log:
            self._log.metrics(step, metrics, "eval.jsonl")
            self._log.append("samples.jsonl", step, [{**sample, "held_out": True} for sample in samples])
        self._unlogged = self._unlogged and self._unlogged | metrics
        self._notify("on_evaluation", metrics)
        return metrics

    def _log_step(self) -> None:
        """A step's line waits for its evaluation, and comes before any save: no checkpoint is ahead of the logs."""
        if self._log and self._unlogged:
            self._log.metrics(self._learner.steps_done, self._unlogged)
        self._unlogged = {}

    def end_step(self) -> None:
        self._log_step()
        step, every = self._learner.steps_done, self._config.checkpoint_every
        if self._checkpoints:
            due = step % every == 0 if every else time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
            votes = hosts.gather(lambda: (due, self._interrupts.received))
            if signal_number := max(number for _, number in votes):
                self.save_now()
                interrupts.stop(signal_number)
            if votes[0][0]:
                self._save()

    def save_now(self) -> None:
        """Before the run stops early."""
        self._log_step()
        if self._checkpoints and self._used:
            self._save()
            self._checkpoints.wait()
            self._progress.say(f"Step {self._learner.steps_done} is saved. The same command goes on from there.")

    def _save(self) -> None:
        own = {"best": self._best and self._best.state, "wandb_id": self._wandb_id}
        self._checkpoints.save(self._learner.steps_done, self._learner._arrays(), self._learner._state() | own)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self._require_use()
        model, tokenizer = self._learner.model, self._learner.tokenizer
        if self._dropped:
            listed = " dropped.jsonl lists them." if self._log else ""
            self._progress.say(f"{self._dropped} rows were dropped.{listed}")
        if self._checkpoints:
            self._save()
            self._checkpoints.wait()
        if self.folder:
            if model.source.lora:
                export(model, tokenizer, self.folder / "adapter", merge=False)
            self._progress.say(f"The trained model is in {export(model, tokenizer, self.folder / 'model')}")
        for callback in self._callbacks:
            callback.on_end(self._learner)

    def _report(self, failure: type[BaseException] | None, *_: Any) -> None:
        """A run that stops early gets its report too, unless writing it would hide the reason."""
        assert self.folder
        with contextlib.suppress(Exception) if failure else contextlib.nullcontext():
            write_report([self.folder], self.folder / "report.html")

    def _require_use(self) -> None:
        require(self._used or not self._dropped, f"No row is left to use. {self._first_drop}")
