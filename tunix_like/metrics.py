"""Collects the metrics of one training step or one evaluation, and reduces each to a number."""

import collections
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from tunix_like import profiling
from tunix_like.errors import require

Metrics = dict[str, float]
Reducer = Callable[[np.ndarray], SupportsFloat]


class MetricsBuffer:
    """Holds the values of each metric, with the function that reduces them to one number.

    Attributes:
        samples: The rollouts to write to samples.jsonl.
        dropped: For each row that was dropped, where it is in the data and why it was dropped.
        rows_used: The number of rows that were not dropped.
    """

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._reducers: dict[str, Reducer] = {}
        self.samples: list[dict[str, Any]] = []
        self.dropped: list[str] = []
        self.rows_used = 0

    def add(self, name: str, values: ArrayLike, reducer: Reducer = np.mean) -> None:
        """Adds one value or several. `reducer` will get all the metric's values, concatenated."""
        array = np.atleast_1d(values)
        earlier = self._values[name]
        require(
            not earlier or earlier[0].ndim == array.ndim,
            f"The metric name {name!r} is in use. Choose another.",
        )
        earlier.append(array)
        self._reducers[name] = reducer

    def add_means(self, metrics: Metrics, weight: float = 1, prefix: str = "") -> None:
        """Adds metrics that are means over `weight` items each. They reduce to a weighted mean."""
        for name, value in metrics.items():
            is_running_total = name == "skipped_steps"
            reducer = _latest if is_running_total else _weighted_mean
            self.add(prefix + name, [[value, weight]], reducer)

    def largest(self, name: str) -> float:
        """Returns the largest value that was added under `name`, or 0 if there is none."""
        maxima = [float(array.max(initial=0)) for array in self._values.get(name, [])]
        return max(maxima, default=0)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Times a `with` block, and adds its duration to the metric "seconds/<name>"."""
        return profiling.phase(name, lambda seconds: self.add(f"seconds/{name}", seconds, np.sum))

    def reduce(self) -> Metrics:
        """Returns one number for each metric. A metric without any value is left out."""
        metrics = {}
        for name, arrays in self._values.items():
            values = np.concatenate(arrays)
            if len(values):
                metrics[name] = float(self._reducers[name](values))
        return metrics


def _latest(weighted_values: np.ndarray) -> float:
    """Returns the last value of an [N, 2] array of values and weights."""
    values, _ = weighted_values.T
    return values[-1]


def _weighted_mean(weighted_values: np.ndarray) -> float:
    """Returns the weighted mean of an [N, 2] array of values and weights."""
    values, weights = weighted_values.T
    if len(values) == 1:  # its weight may be 0
        return values[0]
    return np.average(values, weights=weights)
