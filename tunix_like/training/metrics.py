"""Collects values over a step or an evaluation, and writes them to a run's folder."""

import collections
import itertools
import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from tunix_like import profiling
from tunix_like.errors import require

Metrics = dict[str, float]


class Tally:
    """What a step or an evaluation found: values by name, each with the function that reduces them to one number."""

    def __init__(self) -> None:
        self._values: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._reducers: dict[str, Callable[[np.ndarray], Any]] = {}
        self.samples: list[dict[str, Any]] = []
        self.dropped: list[str] = []  # a place and a reason for each row that was dropped
        self.rows_used = 0

    def add(self, name: str, values: Any, reducer: Callable[[np.ndarray], Any] = np.mean) -> None:
        known, values = self._values[name], np.atleast_1d(values)
        require(not known or known[0].ndim == values.ndim, f"The metric name {name!r} is in use. Choose another.")
        known.append(values)
        self._reducers[name] = reducer

    def add_all(self, metrics: Metrics, weight: float = 1, prefix: str = "") -> None:
        """Means, each over `weight` things."""
        for name, value in metrics.items():
            self.add(prefix + name, [[value, weight]], _latest if name == "skipped_steps" else _weighted_mean)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return profiling.phase(name, lambda seconds: self.add(f"seconds/{name}", seconds, np.sum))

    def reduce(self) -> Metrics:
        """A name without any value is left out."""
        joined = {name: np.concatenate(pieces) for name, pieces in self._values.items()}
        return {name: float(self._reducers[name](values)) for name, values in joined.items() if len(values)}


def _latest(pairs: np.ndarray) -> float:
    return pairs[-1, 0]


def _weighted_mean(pairs: np.ndarray) -> float:
    return pairs[0, 0] if len(pairs) == 1 else np.average(pairs[:, 0], weights=pairs[:, 1])


class RunLog:
    """Settings, metrics, samples and TensorBoard events. Every line is on disk when its call returns."""

    def __init__(self, folder: Path, steps_done: int, settings: dict[str, Any]) -> None:
        """Forgets what an interrupted run logged after `steps_done`, since those steps will be taken again."""
        from tensorboardX import SummaryWriter  # slow to import, and only a run with a folder needs it

        self.folder = folder
        (folder / "settings.json").write_text(json.dumps(settings, indent=2))
        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)
        for name in ("metrics.jsonl", "eval.jsonl", "samples.jsonl", "dropped.jsonl"):
            if (folder / name).is_file():
                _cut_after(folder / name, steps_done or -1)

    def metrics(self, step: int, metrics: Metrics, file: str = "metrics.jsonl") -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value) and name != "step"}
        self.append(file, step, [{name: finite.get(name) for name in metrics if name != "step"}])
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def append(self, file: str, step: int, records: list[dict[str, Any]]) -> None:
        if records:
            with (self.folder / file).open("a", encoding="utf-8") as lines:
                lines.writelines(
                    json.dumps({"step": step} | one, ensure_ascii=False, default=str) + "\n" for one in records
                )

    def close(self) -> None:
        self._events.close()


def _cut_after(path: Path, step: int) -> None:
    with path.open("r+b") as file:
        kept = itertools.takewhile(lambda line: line.endswith(b"\n") and json.loads(line)["step"] <= step, file)
        file.truncate(sum(map(len, kept)))
