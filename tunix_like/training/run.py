"""What a training run shows and leaves behind: progress, logs, checkpoints, the export and the report."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from etils import epath

from tunix_like.config.checks import listed
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.models.decoder import Decoder
from tunix_like.models.export import export
from tunix_like.models.folder import Tokenizer
from tunix_like.report.page import write_report
from tunix_like.training import interrupts, run_folder
from tunix_like.training.advice import Advisor
from tunix_like.training.callbacks import Best, Callback, Profiler, WeightsAndBiases
from tunix_like.training.drops import Drops
from tunix_like.training.metrics import Metrics, RunLog, Tally
from tunix_like.training.progress import Progress

Result = TypeVar("Result")

SECONDS_BETWEEN_CHECKPOINTS = 300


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
        self._config, self._callbacks = learner.training_config, listed(callbacks)
        require(all(isinstance(one, Callback) for one in self._callbacks), "callbacks must be instances of Callback.")
        self._stack, self._interrupts = contextlib.ExitStack(), interrupts.Interrupts()
        self.folder = Path(self._config.output_dir).expanduser().resolve() if self._config.output_dir else None
        self.stopped = False  # by a callback
        self._log: RunLog | None = None
        self._last_logged_evaluation: int | None = None
        self._checkpoints: Any = None
        self._unlogged: Metrics = {}
        self._best: Best | None = None
        self._wandb_id: str | None = None
        self._state_before_work: dict[str, Any] | None = None
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        learner = self._learner
        with self._stack:
            saved = self._resume() if self._config.checkpoint_dir or self.folder else {}
            self.evaluated_at: int = saved.get("evaluated_at", learner.steps_done or -1)
            visible = self._config.progress and hosts.is_first()
            self._progress = Progress(learner.name, learner.steps_done, self._total(), visible)
            self._stack.callback(self._progress.close)
            if self.folder and hosts.is_first():
                self._log = RunLog(self.folder, learner.steps_done, learner._settings())
                # A checkpoint from before its step's evaluation has that made up for each time that it is resumed.
                self._last_logged_evaluation = _last_step(self.folder / "eval.jsonl")
                self._stack.callback(self._report)
                self._stack.callback(self._log.close)
            self._callbacks[:0] = self._built_in_callbacks(saved)
            self._drops, self._stack = Drops(used=learner.steps_done > 0), self._stack.pop_all()
        if learner.steps_done:
            self._progress.say(f"Going on from step {learner.steps_done}.")
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _resume(self) -> dict[str, Any]:
        """The state in the checkpoint that the learner now goes on from, if there is one."""
        from tunix_like.training.checkpoints import Checkpoints  # Orbax takes a second to import

        given, stack = self._config.checkpoint_dir or f"{self.folder}/checkpoints", self._stack
        place = epath.Path(given if "://" in given else Path(given).expanduser().resolve())
        hosts.on_first(lambda: bool(stack.enter_context(run_folder.claim(self.folder, place, self._job, self._recipe))))
        hosts.gather(
            lambda: require(place.exists(), f"Every host must see {place}. Give a shared or gs:// checkpoint_dir.")
        )
        saved = self._checkpoints = stack.enter_context(contextlib.closing(Checkpoints(place)))
        state = saved.state() if saved.latest else {}
        if saved.latest > self._learner.steps_done:
            self._learner._restore(saved.restore(self._learner._arrays()), state)
        stack.enter_context(self._interrupts)
        return state

    def _built_in_callbacks(self, saved: dict[str, Any]) -> list[Callback]:
        config, learner, say = self._config, self._learner, self._progress.say
        found: list[Callback] = [Advisor(say)]
        if config.keep_best or config.patience:
            self._best = Best(config, self.folder, say, saved.get("best"))
            self.stopped = self._best.spent
            found.append(self._best)
        if config.wandb_project and hosts.is_first():
            logger = WeightsAndBiases(config.wandb_project, saved.get("wandb_id"), self.folder, learner._settings())
            self._wandb_id = logger.run_id
            self._stack.push(logger.close)
            found.append(logger)
        if config.profile and self.folder and hosts.is_first():
            found.append(profiler := Profiler(learner.steps_done, self._total(), self.folder, say))
            self._stack.callback(profiler.close)
        return found

    def _notify(self, event: str, metrics: Metrics) -> None:
        """Every host runs the callbacks, and any of them may stop the run."""
        answers = hosts.gather(lambda: [getattr(one, event)(self._learner, dict(metrics)) for one in self._callbacks])
        self.stopped |= any(map(any, answers))

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """For work between updates, where a row, a reward or a callback may fail while the weights are whole.

        It also saves and stops the run when a signal has cut `interruptible` work short.
        """
        try:
            yield
        except interrupts.Interrupted as interruption:
            self._save_now()
            interrupts.stop(interruption.number)
        except Exception:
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

    def stepped(self, metrics: Metrics, tally: Tally) -> None:
        step = self._learner.steps_done
        self._drops.add(tally, self._progress.say)
        self._progress.step(step, metrics)
        if self._log:
            self._log.append("samples.jsonl", step, tally.samples)
            self._log.append("dropped.jsonl", step, [{"reason": reason} for reason in tally.dropped])
        self._unlogged = metrics
        self._notify("on_step", metrics)

    def evaluated(self, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        step, metrics = self._learner.steps_done, {f"eval/{name}": value for name, value in results.items()}
        self._progress.evaluation(step, metrics)
        if self._log and step != self._last_logged_evaluation:
            self._log.metrics(step, metrics, "eval.jsonl")
            self._log.append("samples.jsonl", step, [{**sample, "held_out": True} for sample in samples])
        self._unlogged = self._unlogged and self._unlogged | metrics
        self._notify("on_evaluation", metrics)
        self.evaluated_at = step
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
                self._save_now()
                interrupts.stop(signal_number)
            if votes[0][0]:
                self._save()

    def _save_now(self) -> None:
        """Before the run stops early."""
        self._log_step()
        if self._checkpoints and self._drops.used:
            self._save()
            self._checkpoints.wait()
            self._progress.say(f"Step {self._learner.steps_done} is saved. The same command goes on from there.")

    def _save(self) -> None:
        own = {"best": self._best and self._best.state, "wandb_id": self._wandb_id, "evaluated_at": self.evaluated_at}
        state = self._state_before_work or self._learner._state()
        self._checkpoints.save(self._learner.steps_done, self._learner._arrays(), state | own)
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
        if self.folder:
            if model.source.lora:
                export(model, tokenizer, self.folder / "adapter", merge=False)
            self._progress.say(f"The trained model is in {export(model, tokenizer, self.folder / 'model')}")
        for callback in self._callbacks:
            callback.on_end(self._learner)

    def _report(self) -> None:
        """A run that stops early gets one too. A report that fails is no reason to fail, or to hide why a run did."""
        assert self.folder
        try:
            write_report([self.folder], self.folder / "report.html")
        except (OSError, UserError) as error:
            self._progress.say(f"The report was not written: {error}")


def _last_step(log: Path) -> int | None:
    lines = log.read_bytes().splitlines() if log.is_file() else []
    return json.loads(lines[-1])["step"] if lines else None
