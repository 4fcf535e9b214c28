"""The `Callback` class that users extend, and the built-in ones that `TrainingConfig` turns on."""

import contextlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tunix_like import profiling
from tunix_like.buckets import AnyPath
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.metrics import Metrics
from tunix_like.models.hf.export import export, is_adapter_alone
from tunix_like.runs import run_folder
from tunix_like.runs.run_folder import JsonObject

# A function that shows a line to the user.
Say = Callable[[str], None]
# Any kind of learner. Their classes are in a package that this one may not import.
Learner: TypeAlias = Any

STEPS_BEFORE_PROFILE = 2
STEPS_PROFILED = 3
# This file in `best/` says which evaluation the model there comes from.
BEST_RECORD = "evaluation.json"


class Callback:
    """Watches a training run. Override the methods that you need.

    If `on_step` or `on_evaluation` returns True, the run ends after the current step, with its
    checkpoint and export. On several hosts, callbacks run on every host.
    """

    def on_step(self, learner: Learner, metrics: Metrics) -> bool | None:
        """Is called after each update, with that step's metrics."""

    def on_evaluation(self, learner: Learner, metrics: Metrics) -> bool | None:
        """Is called after each evaluation, also the one before training.

        The names of the metrics start with "eval/".
        """

    def on_end(self, learner: Learner) -> None:
        """Is called once, after the trained model is exported."""


class _Criterion(NamedTuple):
    """The metric by which evaluations are compared."""

    name: str
    lower_is_better: bool


def _criterion(best_metric: str | None, results: Metrics) -> _Criterion:
    """Parses the setting `best_metric`, such as "+bleu", "-kl" or "loss"."""
    if not best_metric:
        best_metric = "reward" if "reward" in results else "loss"
    name = best_metric.lstrip("+-").removeprefix("eval/")
    require(
        name in results, f"best_metric is {name!r}, but an evaluation gives: {', '.join(results)}."
    )
    if best_metric.startswith("-") or best_metric in ("loss", "eval/loss"):
        return _Criterion(name, lower_is_better=True)
    require(
        best_metric.startswith("+") or name.startswith(("reward", "accuracy")),
        f"Say which way is better: best_metric is +{name} for higher, or -{name} for lower.",
    )
    return _Criterion(name, lower_is_better=False)


class Best(Callback):
    """Keeps the model with the best evaluation (`keep_best`), and stops early (`patience`).

    Args:
        config: The run's settings.
        folder: The run's output folder, if it has one.
        say: Shows a line to the user.
        saved: The `state` of this callback in the checkpoint that the run resumes from.
        yardstick: A digest of the held-out rows and the rewards. The saved best score is
            discarded if it was measured with others.

    Attributes:
        state: What a checkpoint stores. "score" is the best score so far, negated if lower is
            better. "found" describes that evaluation in words. "misses" counts the evaluations
            since. "asked" and "yardstick" record how the score was measured.
        was_reset: True if a saved best score was discarded.
    """

    def __init__(
        self,
        config: TrainingConfig,
        folder: AnyPath | None,
        say: Say,
        saved: JsonObject | None,
        yardstick: int | None,
    ) -> None:
        self._config = config
        self._say = say
        self._best_folder = folder / "best" if folder and config.keep_best else None

        measure = {"asked": [config.best_metric, config.keep_best], "yardstick": yardstick}
        # An older checkpoint may not record the measure, and is then trusted.
        self.was_reset = saved is not None and any(
            saved.get(name, value) != value for name, value in measure.items()
        )
        if not saved or self.was_reset:
            saved = {"score": None, "misses": 0}
        self.state: JsonObject = saved | measure

    def set_earlier_aside(self, step: int) -> None:
        """Renames the folder of the model that was best by the earlier measure, to keep it."""
        message = (
            "The held-out rows or their measure have changed, "
            "so the best evaluation is sought afresh."
        )
        if self._best_folder and hosts.is_first() and self._best_folder.exists():
            moved_to = run_folder.set_best_aside(self._best_folder.parent, step)
            message += f" The earlier best is in {moved_to}"
        self._say(message)

    @property
    def spent(self) -> bool:
        """True once `patience` evaluations in a row have not improved on the best one."""
        return self.state["misses"] >= (self._config.patience or math.inf)

    def on_evaluation(self, learner: Learner, metrics: Metrics) -> bool:
        results = {name.removeprefix("eval/"): value for name, value in metrics.items()}
        criterion = _criterion(self._config.best_metric, results)
        value = results[criterion.name]
        score = -value if criterion.lower_is_better else value
        best_score = self.state["score"]

        if math.isfinite(score) and (best_score is None or score > best_score):
            description = f"step {learner.steps_done}, with {criterion.name} {value:.4g}"
            self._export_best(learner, description)
            self.state = self.state | {"score": score, "found": description, "misses": 0}
        else:
            self.state = self.state | {"misses": self.state["misses"] + 1}
        return self.spent

    def on_end(self, learner: Learner) -> None:
        if self.spent:
            misses = self.state["misses"]
            self._say(f"Stopped early: {misses} evaluations in a row did not improve.")
        if "found" in self.state:
            self._say(f"The best evaluation was at {self.state['found']}.{self._where_it_is()}")

    def _export_best(self, learner: Learner, description: str) -> None:
        if not self._best_folder:
            return
        has_adapter = learner.trainer.trains_only_adapters and is_adapter_alone(learner.model)
        export(learner.trainer.model, learner.tokenizer, self._best_folder, merge=not has_adapter)
        record_file = self._best_folder / BEST_RECORD
        hosts.on_first(
            lambda: run_folder.write_atomically(record_file, json.dumps({"found": description}))
        )

    def _where_it_is(self) -> str:
        """Returns a sentence on where the best model is.

        After a restart, `best/` may be gone, or hold a later model than the checkpoint knew of.
        """
        if not self._best_folder:
            return ""
        if not self._best_folder.exists():
            return f" That model is no longer in {self._best_folder}"
        record = run_folder.read_record(self._best_folder / BEST_RECORD)
        on_disk = record.get("found", self.state["found"])
        if on_disk != self.state["found"]:
            return f" {self._best_folder} holds the model of {on_disk}."
        return f" That model is in {self._best_folder}"


class Profiler(Callback):
    """Profiles a few steps, and writes profile.txt and trace.json to the run's folder.

    The first steps compile, so they are skipped if the run is long enough.
    """

    def __init__(self, steps_done: int, total_steps: int, folder: Path, say: Say) -> None:
        self._folder = folder
        self._say = say
        self._start_after = min(steps_done + STEPS_BEFORE_PROFILE, total_steps - 1)
        self._start_after = max(self._start_after, steps_done)
        self._stop_after = min(self._start_after + STEPS_PROFILED, total_steps)
        self._steps_done = steps_done
        self._stack = contextlib.ExitStack()
        self._profile: profiling.Profile | None = None
        if steps_done == self._start_after and steps_done < total_steps:
            self._start()

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        self._steps_done = learner.steps_done
        if self._steps_done == self._start_after:
            self._start()
        if self._steps_done == self._stop_after:
            self.close()

    def close(self) -> None:
        """Stops profiling, and writes the results if at least one step was profiled."""
        self._stack.close()
        if self._profile and self._steps_done > self._start_after:
            trace_file = self._folder / "trace.json"
            self._profile.export_trace(trace_file)
            title = f"Steps {self._start_after + 1} to {self._steps_done}:"
            text = f"{title}\n{self._profile.summary()}\n"
            (self._folder / "profile.txt").write_text(text)
            self._say(f"{text}The trace is in {trace_file}")
        self._profile = None

    def _start(self) -> None:
        self._profile = self._stack.enter_context(profiling.profile())


class WeightsAndBiases(Callback):
    """Sends metrics and settings to Weights & Biases, but no prompts or completions.

    A resumed job passes the `run_id` from its checkpoint, and so continues the same W&B run.
    """

    def __init__(
        self, project: str, run_id: str | None, folder: Path | None, settings: JsonObject
    ) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("wandb_project needs the wandb extra: pip install wandb") from error
        try:
            is_online = wandb.setup().settings.mode == "online"
            self._run = wandb.init(
                project=project,
                id=run_id,
                resume="allow" if run_id and is_online else None,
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
        # W&B's own step counter cannot go back to the step of a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": learner.steps_done})

    def on_evaluation(self, learner: Learner, metrics: Metrics) -> None:
        self.on_step(learner, metrics)

    def close(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Ends the W&B run. It takes the arguments of `__exit__`, to mark a run that failed."""
        self._run.finish(exit_code=1 if error_type else 0)
