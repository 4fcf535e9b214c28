"""Collects values over a step or an evaluation, and writes them to a run's folder."""

import collections
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Metrics = dict[str, float]


class Tally:
    """Values by name, each with the function that reduces all of them to one number."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._reducers: dict[str, Callable[[np.ndarray], Any]] = {}

    def add(self, name: str, values: Any, reducer: Callable[[np.ndarray], Any] = np.mean) -> None:
        self._values[name].append(np.atleast_1d(values))
        self._reducers[name] = reducer

    def reduce(self) -> Metrics:
        """A name without any value is left out."""
        joined = {name: np.concatenate(pieces) for name, pieces in self._values.items()}
        return {name: float(self._reducers[name](values)) for name, values in joined.items() if len(values)}


class RunLog:
    """metrics.jsonl, samples.jsonl and TensorBoard events. Every line is on disk when its call returns."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and only a run with a folder needs it

        self.folder = folder
        self._events = SummaryWriter(str(folder / "tensorboard"))

    def metrics(self, step: int, metrics: Metrics, file: str = "metrics.jsonl") -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value) and name != "step"}
        self._append(file, [{"step": step} | {name: finite.get(name) for name in metrics if name != "step"}])
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append("samples.jsonl", [{"step": step, **sample} for sample in samples])

    def close(self) -> None:
        self._events.close()

    def _append(self, file: str, records: list[dict[str, Any]]) -> None:
        if records:
            with (self.folder / file).open("a", encoding="utf-8") as lines:
                lines.writelines(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
