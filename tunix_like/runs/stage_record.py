"""Keeps the model's history up to date as it trains, for the card of any export."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tunix_like.metrics import Metrics
from tunix_like.models.history import History, Stage
from tunix_like.models.language_model import LanguageModel
from tunix_like.runs.job import FREE_TO_CHANGE

# A setting's text may be a path, a prompt or a key. These hold only the names of algorithms.
PUBLIC_TEXTS = {
    *("learner", "optimizer", "schedule", "loss_fn", "divergence", "baseline", "loss_agg_mode"),
    *("advantage_estimator", "policy_loss_fn", "rewards", "rollouts", "lora.targets"),
}
PUBLIC_RESULTS = ("loss", "token_accuracy", "accuracy", "margin", "divergence", "reward")


class StageRecord:
    """The stage that one call of `train` adds to a model's history.

    Args:
        earlier: The model's history before this stage.
        held_out: The evaluations that a resumed run had recorded.
    """

    def __init__(
        self,
        model: LanguageModel,
        earlier: History,
        method: str,
        settings: Mapping[str, Any],
        held_out: Mapping[str, Metrics],
    ) -> None:
        self._model = model
        self._earlier = earlier
        self._method = method
        self._settings = {
            name: value
            for name, value in settings.items()
            if name not in FREE_TO_CHANGE and _is_public(name, value)
        }
        if "max_steps" in self._settings:  # It decides, whatever the epochs are.
            self._settings.pop("num_epochs", None)
        self.held_out = dict(held_out)

    def add_evaluation(self, step: int, results: Metrics) -> None:
        """Keeps the first evaluation and this one."""
        shown = {
            name: value
            for name, value in results.items()
            if (name in PUBLIC_RESULTS or name.startswith("rewards/")) and math.isfinite(value)
        }
        self.held_out = dict(list(self.held_out.items())[:1]) | {str(step): shown}
        self.set_step(step)

    def set_step(self, step: int) -> None:
        stage = Stage(self._method, step, self._settings, self.held_out)
        history = self._earlier.with_stage(stage) if step else self._earlier
        self._model.source = dataclasses.replace(self._model.source, history=history)


def _is_public(name: str, value: object) -> bool:
    if name in PUBLIC_TEXTS:
        return bool(value)
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float)
