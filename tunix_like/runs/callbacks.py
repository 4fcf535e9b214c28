"""Code that watches a run: the class that users extend, and the ones that `TrainingConfig` turns on."""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunix_like import profiling
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.metrics import Metrics
from tunix_like.models.hf.export import export
from tunix_like.runs import run_folder

Say = Callable[[str], None]

STEPS_BEFORE_PROFILE, STEPS_PROFILED = 2, 3
BEST_RECORD = "evaluation.json"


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

    def __init__(
        self,
        config: TrainingConfig,
        folder: Path | None,
        say: Say,
        saved: dict[str, Any] | None,
        yardstick: int | None,
    ) -> None:
        """`saved` is a checkpoint's `state`. Its score counts only if it was measured with the same `yardstick`."""
        self._config, self._folder, self._say = config, folder, say
        measure = {"asked": [config.best_metric, config.keep_best], "yardstick": yardstick}
        is_comparable = saved is not None and all(
            saved.get(name, value) == value for name, value in measure.items()
        )
        self.has_started_again = saved is not None and not is_comparable
        self.state: dict[str, Any] = (
            saved if saved and is_comparable else {"score": None, "misses": 0}
        ) | measure

    def set_earlier_aside(self, step: int) -> None:
        """Keeps the model that was best by the earlier measure."""
        kept = ""
        if (
            self._config.keep_best
            and self._folder
            and hosts.is_first()
            and (self._folder / "best").exists()
        ):
            kept = f" The earlier best is in {run_folder.set_best_aside(self._folder, step)}"
        self._say(
            f"The held-out rows or their measure have changed, so the best evaluation is sought afresh.{kept}"
        )

    @property
    def spent(self) -> bool:
        return self.state["misses"] >= (self._config.patience or math.inf)

    def on_evaluation(self, learner: Any, metrics: Metrics) -> bool:
        named = {name.removeprefix("eval/"): value for name, value in metrics.items()}
        asked = self._config.best_metric or ("reward" if "reward" in named else "loss")
        name = asked.lstrip("+-").removeprefix("eval/")
        require(
            name in named, f"best_metric is {name!r}, but an evaluation gives: {', '.join(named)}."
        )
        lower = asked[0] == "-" or name == asked.removeprefix("eval/") == "loss"
        require(
            lower or asked[0] == "+" or name.startswith(("reward", "accuracy")),
            f"Say which way is better: best_metric is +{name} for higher, or -{name} for lower.",
        )
        score, best = -named[name] if lower else named[name], self.state["score"]
        if math.isfinite(score) and (best is None or score > best):
            found = f"step {learner.steps_done}, with {name} {named[name]:.4g}"
            if self._config.keep_best and self._folder:
                kept = self._folder / "best"
                export(learner.model, learner.tokenizer, kept, merge=not learner.model.source.lora)
                hosts.on_first(
                    lambda: (kept / BEST_RECORD).write_text(json.dumps({"found": found}))
                )
            self.state = self.state | {"score": score, "found": found, "misses": 0}
        else:
            self.state = self.state | {"misses": self.state["misses"] + 1}
        return self.spent

    def on_end(self, learner: Any) -> None:
        if self.spent:
            self._say(
                f"Stopped early: {self.state['misses']} evaluations in a row did not improve."
            )
        if "found" in self.state:
            self._say(f"The best evaluation was at {self.state['found']}.{self._whereabouts()}")

    def _whereabouts(self) -> str:
        """The folder may hold a later model than the checkpoint knew of, or have been lost while that was not."""
        if not (self._config.keep_best and self._folder):
            return ""
        kept = self._folder / "best"
        if not kept.exists():
            return f" That model is no longer in {kept}"
        found = run_folder.read_record(kept / BEST_RECORD).get("found", self.state["found"])
        return (
            f" That model is in {kept}"
            if found == self.state["found"]
            else f" {kept} holds the model of {found}."
        )


class Profiler(Callback):
    """Profiles a few steps, after those that compile if the run is long enough."""

    def __init__(self, done: int, total: int, folder: Path, say: Say) -> None:
        self._after = self._step = max(min(done + STEPS_BEFORE_PROFILE, total - 1), done)
        self._last, self._folder, self._say = min(self._after + STEPS_PROFILED, total), folder, say
        self._stack = contextlib.ExitStack()
        self._profile = (
            self._stack.enter_context(profiling.profile()) if done == self._after < total else None
        )

    def on_step(self, learner: Any, metrics: Metrics) -> None:
        self._step = learner.steps_done
        if self._step == self._after:
            self._profile = self._stack.enter_context(profiling.profile())
        if self._step == self._last:
            self.close()

    def close(self) -> None:
        self._stack.close()
        if self._profile and self._step > self._after:
            self._profile.export_trace(self._folder / "trace.json")
            text = f"Steps {self._after + 1} to {self._step}:\n{self._profile.summary()}\n"
            (self._folder / "profile.txt").write_text(text)
            self._say(f"{text}The trace is in {self._folder / 'trace.json'}")
        self._profile = None


class WeightsAndBiases(Callback):
    """Logs metrics and settings, and no text. A resumed job goes on in the same W&B run."""

    def __init__(
        self, project: str, run_id: str | None, folder: Path | None, settings: dict[str, Any]
    ) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("wandb_project needs the wandb extra: pip install wandb") from error
        try:
            online = wandb.setup().settings.mode == "online"
            self._run = wandb.init(
                project=project,
                id=run_id,
                resume="allow" if run_id and online else None,
                name=folder.name if folder else None,
                dir=folder,
                config=settings,
                settings=wandb.Settings(silent=True, console="off"),
                reinit="create_new",
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {error} WANDB_MODE=offline needs no account or network."
            ) from error
        self.run_id: str = self._run.id
        self._run.define_metric(
            "*", step_metric="step"
        )  # W&B's own counter can't go back to a checkpoint

    def on_step(self, learner: Any, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": learner.steps_done})

    on_evaluation = on_step

    def close(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._run.finish(exit_code=1 if failure else 0)
