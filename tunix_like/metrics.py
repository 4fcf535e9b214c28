"""Collects values over a step or an evaluation."""

import collections
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tunix_like import profiling
from tunix_like.errors import require

Metrics = dict[str, float]


class MetricsBuffer:
    """What a step or an evaluation found: values by name, each with the function that reduces them to one number."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._reducers: dict[str, Callable[[np.ndarray], Any]] = {}
        self.samples: list[dict[str, Any]] = []
        self.dropped: list[str] = []  # a place and a reason for each row that was dropped
        self.rows_used = 0

    def add(self, name: str, values: Any, reducer: Callable[[np.ndarray], Any] = np.mean) -> None:
        known, values = self._values[name], np.atleast_1d(values)
        require(
            not known or known[0].ndim == values.ndim,
            f"The metric name {name!r} is in use. Choose another.",
        )
        known.append(values)
        self._reducers[name] = reducer

    def add_all(self, metrics: Metrics, weight: float = 1, prefix: str = "") -> None:
        """Means, each over `weight` things."""
        for name, value in metrics.items():
            self.add(
                prefix + name,
                [[value, weight]],
                _latest if name == "skipped_steps" else _weighted_mean,
            )

    def largest(self, name: str) -> float:
        """Of the values that were added under `name`, or 0."""
        return max(
            (float(values.max(initial=0)) for values in self._values.get(name, [])), default=0
        )

    def phase(self, name: str) -> AbstractContextManager[None]:
        return profiling.phase(name, lambda seconds: self.add(f"seconds/{name}", seconds, np.sum))

    def reduce(self) -> Metrics:
        """A name without any value is left out."""
        joined = {name: np.concatenate(pieces) for name, pieces in self._values.items()}
        return {
            name: float(self._reducers[name](values))
            for name, values in joined.items()
            if len(values)
        }


def _latest(pairs: np.ndarray) -> float:
    return pairs[-1, 0]


def _weighted_mean(pairs: np.ndarray) -> float:
    return pairs[0, 0] if len(pairs) == 1 else np.average(pairs[:, 0], weights=pairs[:, 1])
