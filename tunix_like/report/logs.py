"""Reads the logs in a run's folder. The run may still be going, or may have been killed."""

import heapq
import json
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tunix_like.config.checks import listed
from tunix_like.errors import UserError, require

Record = dict[str, Any]  # a JSON object, such as one line of a log
Folder = str | os.PathLike[str]
Folders = Folder | Sequence[Folder]

SAMPLES_PER_GROUP = 2
# A run's "early" and "late" periods are each this share of its steps.
PERIOD_SHARE = 0.1


@dataclass(frozen=True)
class Logs:
    """What one run has logged.

    Attributes:
        folder: The run's folder, as an absolute path.
        steps: The lines of metrics.jsonl.
        evaluations: The lines of eval.jsonl.
        settings: The content of settings.json.
    """

    folder: Path
    steps: list[Record]
    evaluations: list[Record]
    settings: Record

    @classmethod
    def read(cls, folder: Folder) -> Self:
        path = Path(folder).expanduser().resolve()
        settings_file = path / "settings.json"
        require(
            settings_file.is_file(), f"{folder} is not a run's folder: it has no settings.json."
        )
        steps = list(_read_records(path / "metrics.jsonl"))
        evaluations = list(_read_records(path / "eval.jsonl"))
        remedy = "A rerun of the job writes it again."
        settings = _parse(settings_file.read_bytes(), str(settings_file), remedy)
        return cls(path, steps, evaluations, settings)

    def seconds_per_phase(self) -> dict[str, float]:
        """Returns the mean seconds that a step spends in each phase.

        The mean is over the second half of the run, because the first steps compile.
        """
        steps = self.steps[len(self.steps) // 2 :]
        totals: dict[str, float] = {}
        for step in steps:
            for name, seconds in step.items():
                if name.startswith("seconds/"):
                    phase = name.removeprefix("seconds/")
                    totals[phase] = totals.get(phase, 0) + seconds
        return {phase: total / len(steps) for phase, total in totals.items()}

    def latest_metrics(self) -> Record:
        """Returns the metrics of the last step and of the last evaluation, without the timings."""
        latest: Record = {}
        for records in (self.steps, self.evaluations):
            if records:
                latest |= records[-1]
        return {name: value for name, value in latest.items() if not name.startswith("seconds/")}

    def samples(self) -> dict[str, list[Record]]:
        """Returns the best and the worst training samples, under titles such as "Best, early"."""
        last_step = self.steps[-1]["step"] if self.steps else 0
        period_length = max(int(PERIOD_SHARE * last_step), 1)
        groups: dict[str, list[Record]] = {}
        # The file may be large, so only the leaders of each group are kept while it is read.
        for sample in _read_records(self.folder / "samples.jsonl"):
            if sample.get("reward") is None or sample.get("held_out"):
                continue
            if sample["step"] <= period_length:
                _keep_if_extreme(groups, sample, "early")
            if sample["step"] > last_step - period_length:
                _keep_if_extreme(groups, sample, "late")
        return groups


def _keep_if_extreme(groups: dict[str, list[Record]], sample: Record, period: str) -> None:
    """Adds a sample to the period's best or worst group, if its reward earns it a place there."""
    for label, select in (("Best", heapq.nlargest), ("Worst", heapq.nsmallest)):
        title = f"{label}, {period}"
        candidates = [*groups.get(title, []), sample]
        groups[title] = select(SAMPLES_PER_GROUP, candidates, key=operator.itemgetter("reward"))


def read_all(folders: Folders) -> list[Logs]:
    """Reads the logs of one run or several."""
    folder_list = listed(folders)
    require(folder_list, "Give at least one run's folder.")
    return [Logs.read(folder) for folder in folder_list]


def short_names(runs: list[Logs]) -> list[str]:
    """Returns the runs' paths without the parent folder that they all share."""
    shared_parent = os.path.commonpath([run.folder.parent for run in runs])
    return [str(run.folder.relative_to(shared_parent)) for run in runs]


def _read_records(path: Path) -> Iterator[Record]:
    """Yields the lines of a JSON Lines file, but for a last one that is still being written."""
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if line.endswith(b"\n") and line.strip():
                yield _parse(line, f"{path}, line {number}", "Delete that line.")


def _parse(text: bytes, location: str, remedy: str) -> Record:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{location} is damaged. {remedy}") from error
