"""Code that watches a run: the class that users extend, and the ones that `TrainingConfig` turns on."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunix_like import profiling
from tunix_like.config.training import TrainingConfig
from tunix_like.errors import UserError, require
from tunix_like.models.export import export
from tunix_like.training.metrics import Metrics

Say = Callable[[str], None]

STEPS_BEFORE_PROFILE, STEPS_PROFILED = 2, 3


class Callback:
    """Override what you need. Returning True ends the run after this step, with its checkpoint and export."""

    def on_step(self, learner: Any, metrics: Metrics) -> bool | None:
        """After each update."""

    def on_evaluation(self, learner: Any, metrics: Metrics) -> bool | None:
        """After each evaluation, the one before training included. Names start with "eval/"."""

    def on_end(self, learner: Any) -> None:
        """After the export."""


class Best(Callback):
    """Keeps the model with the best held-out result, and stops a run that no longer improves on it."""

    def __init__(self, config: TrainingConfig, folder: Path | None, say: Say) -> None:
        self._config, self._folder, self._say = config, folder, say
        self.state: dict[str, Any] = {"value": None, "step": 0, "misses": 0}  # a checkpoint holds it

    @property
    def spent(self) -> bool:
        return self.state["misses"] >= (self._config.patience or math.inf)

    def on_evaluation(self, learner: Any, metrics: Metrics) -> bool:
        named = {name.removeprefix("eval/"): value for name, value in metrics.items()}
        name = (self._config.best_metric or ("reward" if "reward" in named else "loss")).removeprefix("eval/")
        require(name in named, f"best_metric is {name!r}, but an evaluation gives: {', '.join(named)}.")
        value, best, sign = named[name], self.state["value"], -1 if "loss" in name else 1
        if math.isfinite(value) and (best is None or sign * value > sign * best):
            self.state = {"value": value, "step": learner.steps_done, "misses": 0}
            if self._config.keep_best and self._folder:
                export(learner.model, learner.tokenizer, self._folder / "best", merge=not learner.model.source.lora)
        else:
            self.state = self.state | {"misses": self.state["misses"] + 1}
        return self.spent

    def on_end(self, learner: Any) -> None:
        if self.spent:
            self._say(f"Stopped early: {self.state['misses']} evaluations in a row did not improve.")
        kept = f" That model is in {self._folder}/best" if self._config.keep_best else ""
        self._say(f"The best evaluation was at step {self.state['step']}.{kept}")


class Profiler(Callback):
    """Profiles a few steps, after those that compile if the run is long enough."""

    def __init__(self, done: int, total: int, folder: Path, say: Say) -> None:
        self._last = min(done + STEPS_BEFORE_PROFILE + STEPS_PROFILED, total)
        self._after = max(min(done + STEPS_BEFORE_PROFILE, total - 1), done)
        self._folder, self._say, self._stack = folder, say, contextlib.ExitStack()
        self._start_at(done)

    def _start_at(self, step: int) -> None:
        if step == self._after < self._last:
            self._profile = self._stack.enter_context(profiling.profile())

    def on_step(self, learner: Any, metrics: Metrics) -> None:
        self._start_at(learner.steps_done)
        if learner.steps_done == self._last:
            self.close()
            self._profile.export_trace(path := self._folder / "trace.json")
            self._say(f"Steps {self._after + 1} to {self._last}:\n{self._profile.summary()}\nThe trace is in {path}")

    def close(self) -> None:
        self._stack.close()


class WeightsAndBiases(Callback):
    """Logs metrics and settings, and no text. A resumed job goes on in the same W&B run."""

    def __init__(self, project: str, run_id: str | None, folder: Path | None, settings: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("wandb_project needs the wandb extra: pip install wandb") from error
        quiet = wandb.Settings(silent=True, console="off")
        resume = "allow" if run_id and wandb.setup().settings.mode != "offline" else None
        try:
            self._run = wandb.init(
                project=project,
                id=run_id,
                resume=resume,  # type: ignore[arg-type, unused-ignore]
                name=folder.name if folder else None,
                dir=folder,
                config=settings,
                settings=quiet,
                reinit="create_new",
            )
        except wandb.Error as error:
            raise UserError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        self.run_id: str = self._run.id
        self._run.define_metric("*", step_metric="step")  # W&B's own counter can't go back to a checkpoint

    def on_step(self, learner: Any, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": learner.steps_done})

    on_evaluation = on_step

    def close(self) -> None:
        self._run.finish()
