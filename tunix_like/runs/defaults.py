"""Chooses the batch size, the epochs and the rate's schedule, where the user left them unset.

A model learns by the number of its updates, so a small data set gets small batches and several
epochs. docs/supervised.md has the experiments behind the numbers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunix_like.config.training import Schedule, TrainingConfig
from tunix_like.errors import require

# Values by the name of their setting.
Choices = dict[str, Any]

# RL and `step` use these. So did every run before its job recorded what was "chosen".
FIXED: Choices = {"batch_size": 32, "num_epochs": 1, "schedule": "constant", "warmup_steps": 0}

# The batch is the largest of these sizes at which an epoch has enough steps, or else the smallest.
# The epochs are as many as come nearest to that number of steps.
BATCH_SIZES = (8, 16, 32)
ENOUGH_STEPS = 200
MOST_EPOCHS = 5
MOST_EVALUATIONS = 20
WARMUP_RATIO = 0.05
LONGEST_WARMUP = 100


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings of `TrainingConfig` that shape a run, each as given or else as chosen."""

    batch_size: int
    num_epochs: int
    max_steps: int | None
    schedule: Schedule
    warmup_steps: int
    eval_every: int | None

    @classmethod
    def of(cls, config: TrainingConfig, chosen: Mapping[str, Any]) -> "ResolvedSettings":
        values: Choices = FIXED | {"eval_every": None} | dict(chosen)
        if config.warmup_ratio and config.max_steps and "warmup_steps" not in chosen:
            values["warmup_steps"] = math.ceil(config.warmup_ratio * config.max_steps)
        given = {name: getattr(config, name) for name in values}
        values |= {name: value for name, value in given.items() if value is not None}
        return cls(max_steps=config.max_steps, **values)

    def rate_factor(self, step: int, total_steps: int | None, restart: int = 0) -> float:
        """Returns the share of the peak rate for the step that follows `step` finished ones.

        The decay begins after the warm-up, or begins again at the step `restart`.
        """
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.schedule == "constant":
            return 1.0
        require(
            total_steps,
            f"The {self.schedule} schedule needs max_steps when you call step() yourself.",
        )
        start = max(self.warmup_steps, restart)
        progress = min((step - start) / max((total_steps or 0) - start, 1), 1)
        if self.schedule == "linear":
            return 1 - progress
        return (1 + math.cos(math.pi * progress)) / 2


def choose(
    config: TrainingConfig,
    row_count: int | None,
    follows_data: bool,
    earlier_job: Mapping[str, Any] | None,
) -> Choices:
    """Returns a value for each setting that the user left to the run.

    Args:
        row_count: The size of the data, or None if it is endless.
        follows_data: If false, only a `warmup_ratio` is turned into steps.
        earlier_job: The job that the run's folder holds. What it had is kept.
    """
    kept = {} if earlier_job is None else _kept(earlier_job, config)
    chosen: Choices = {}

    def offer(name: str, value: object) -> ResolvedSettings:
        if getattr(config, name) is None:
            chosen[name] = kept.get(name, value)
        return ResolvedSettings.of(config, chosen)

    settings = ResolvedSettings.of(config, chosen)
    if follows_data and row_count:
        fitting = [size for size in BATCH_SIZES if row_count >= size * ENOUGH_STEPS]
        settings = offer("batch_size", max(fitting, default=BATCH_SIZES[0]))
        if not config.max_steps:
            steps_per_epoch = row_count / settings.batch_size
            epochs = min(max(round(ENOUGH_STEPS / steps_per_epoch), 1), MOST_EPOCHS)
            settings = offer("num_epochs", epochs)
            if settings.num_epochs > 1:  # This shows whether the later epochs overfit.
                epochs_between = math.ceil(settings.num_epochs / MOST_EVALUATIONS)
                offer("eval_every", math.ceil(epochs_between * steps_per_epoch))

    rows_in_all = settings.num_epochs * (row_count or 0)
    steps = config.max_steps or math.ceil(rows_in_all / settings.batch_size)
    if config.warmup_ratio is not None:
        offer("warmup_steps", math.ceil(config.warmup_ratio * steps))
    if follows_data and not config.has_own_optimizer:
        offer("schedule", "linear")
        if config.warmup_ratio is None:
            offer("warmup_steps", min(round(WARMUP_RATIO * steps), LONGEST_WARMUP))
    return chosen


def _kept(job: Mapping[str, Any], config: TrainingConfig) -> Choices:
    kept = {name: job.get(name, value) for name, value in FIXED.items()}
    if job.get("max_steps") and "chosen" in job:  # Its epochs were never decided.
        del kept["num_epochs"]
    if job.get("warmup_ratio") != config.warmup_ratio:
        del kept["warmup_steps"]
    return kept


def describe(
    settings: ResolvedSettings, unset: list[str], row_count: int | None, peak_rate: float | None
) -> str:
    """Returns the line that a run opens with. There is no `peak_rate` under a user's optimizer."""
    count = settings.max_steps or settings.num_epochs
    length = f"{count:,} {'step' if settings.max_steps else 'epoch'}{'s' if count > 1 else ''}"
    data = f" on {row_count:,} rows" if row_count else ""
    text = f"Training{data} for {length}, in batches of {settings.batch_size}."
    if peak_rate is not None:
        text += f" The learning rate is {peak_rate:.3g}"
        if settings.warmup_steps:
            text += f" after a warm-up to step {settings.warmup_steps}"
        if settings.schedule != "constant":
            text += f", with a {settings.schedule} decay"
        text += "."
    if unset:
        text += f" These were unset, and were chosen for you: {', '.join(unset)}."
    return text
