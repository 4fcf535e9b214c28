"""What a training run shows and leaves behind: progress, logs, checkpoints and the export."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, Self

from etils import epath

from tunix_like import hosts
from tunix_like.config.training import TrainingConfig
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.export import export
from tunix_like.models.folder import Tokenizer
from tunix_like.training import interrupts, run_folder
from tunix_like.training.metrics import Metrics, RunLog, Tally
from tunix_like.training.progress import Progress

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

    def _arrays(self) -> dict[str, Any]: ...

    def _state(self) -> dict[str, Any]: ...

    def _restore(self, arrays: dict[str, Any], state: dict[str, Any]) -> None: ...


class Run:
    """Entering it claims the folder, and resumes the learner from the latest checkpoint there."""

    def __init__(self, learner: Resumable, job: dict[str, Any], total: Callable[[], int], recipe: str | None) -> None:
        self._learner, self._job, self._total, self._recipe = learner, job, total, recipe
        self._config, self._stack, self._interrupts = (
            learner.training_config,
            contextlib.ExitStack(),
            interrupts.Interrupts(),
        )
        self.folder = Path(self._config.output_dir).expanduser().resolve() if self._config.output_dir else None
        self._log: RunLog | None = None
        self._checkpoints: Any = None
        self._dropped, self._first_drop, self._saved_at = 0, "", time.monotonic()

    def __enter__(self) -> Self:
        learner = self._learner
        with contextlib.ExitStack() as stack:
            if self._config.checkpoint_dir or self.folder:
                self._resume(stack)
                stack.enter_context(self._interrupts)
            if self.folder and hosts.is_first():
                self._log = stack.enter_context(contextlib.closing(RunLog(self.folder, learner.steps_done)))
            visible = self._config.progress and hosts.is_first()
            self._progress = stack.enter_context(Progress(learner.name, learner.steps_done, self._total(), visible))
            self._used, self._stack = learner.steps_done > 0, stack.pop_all()
        if learner.steps_done:
            self._progress.say(f"Going on from step {learner.steps_done}.")
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _resume(self, stack: contextlib.ExitStack) -> None:
        from tunix_like.training.checkpoints import Checkpoints  # Orbax takes a second to import

        given = self._config.checkpoint_dir or f"{self.folder}/checkpoints"
        place = epath.Path(given if "://" in given else Path(given).expanduser().resolve())
        hosts.on_first(lambda: bool(stack.enter_context(run_folder.claim(self.folder, place, self._job, self._recipe))))
        hosts.gather(
            lambda: require(place.exists(), f"Every host must see {place}. Give a shared or gs:// checkpoint_dir.")
        )
        saved = self._checkpoints = stack.enter_context(contextlib.closing(Checkpoints(place)))
        if saved.latest > self._learner.steps_done:
            state = saved.state()
            self._learner._restore(saved.restore(self._learner._arrays()), state)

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

    def evaluated(self, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        step, metrics = self._learner.steps_done, {f"eval/{name}": value for name, value in results.items()}
        self._progress.evaluation(step, metrics)
        if self._log:
            self._log.metrics(step, metrics, "eval.jsonl")
            self._log.append("samples.jsonl", step, [{**sample, "held_out": True} for sample in samples])
        return metrics

    def end_step(self, metrics: Metrics) -> None:
        """Logs the step, then saves it if that is due. So no checkpoint is ever ahead of the logs."""
        step, every = self._learner.steps_done, self._config.checkpoint_every
        if self._log:
            self._log.metrics(step, metrics)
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
        if self._checkpoints and self._used:
            self._save()
            self._checkpoints.wait()
            self._progress.say(f"Step {self._learner.steps_done} is saved. The same command goes on from there.")

    def _save(self) -> None:
        self._checkpoints.save(self._learner.steps_done, self._learner._arrays(), self._learner._state())
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        self._require_use()
        model, tokenizer = self._learner.model, self._learner.tokenizer
        if self._dropped:
            self._progress.say(
                f"{self._dropped} rows were dropped." + (" dropped.jsonl lists them." if self._log else "")
            )
        if self._checkpoints:
            self._save()
            self._checkpoints.wait()
        if self.folder:
            if model.source.lora:
                export(model, tokenizer, self.folder / "adapter", merge=False)
            self._progress.say(f"The trained model is in {export(model, tokenizer, self.folder / 'model')}")

    def _require_use(self) -> None:
        require(self._used or not self._dropped, f"No row is left to use. {self._first_drop}")
