"""Reads the logs in a run's folder. The run may still be going, or may have been killed."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from tunix_like import buckets
from tunix_like.buckets import AnyPath
from tunix_like.config.checks import listed
from tunix_like.errors import UserError, require

Record = dict[str, Any]  # a JSON object, such as one line of a log
Folder = str | os.PathLike[str]
Folders = Folder | Sequence[Folder]

LINE_REMEDY = "Delete that line."


@dataclass(frozen=True)
class Logs:
    """What one run has logged.

    Attributes:
        folder: The run's folder, as an absolute path.
        steps: The lines of metrics.jsonl.
        evaluations: The lines of eval.jsonl.
        settings: The content of settings.json, with the rate and the model that the run had.
    """

    folder: AnyPath
    steps: list[Record]
    evaluations: list[Record]
    settings: Record

    @classmethod
    def read(cls, folder: Folder) -> Self:
        path = buckets.absolute(folder)
        buckets.check(path)
        settings_file = path / "settings.json"
        require(
            settings_file.is_file(), f"{folder} is not a run's folder: it has no settings.json."
        )
        steps = list(_read_records(path / "metrics.jsonl", only_numbers=True))
        evaluations = list(_read_records(path / "eval.jsonl", only_numbers=True))
        remedy = "A rerun of the job writes it again."
        settings = _parse(settings_file.read_bytes(), str(settings_file), remedy)
        if settings.get("learning_rate") is None:
            settings["learning_rate"] = _peak_rate(steps, settings.get("warmup_steps"))
        settings["model"] = _starting_model(path, settings.get("model"))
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
                    totals[phase] = totals.get(phase, 0) + (seconds or 0)
        return {phase: total / len(steps) for phase, total in totals.items()}

    def latest_metrics(self) -> Record:
        """Returns the metrics of the last step and of the last evaluation, without the timings."""
        latest: Record = {}
        for records in (self.steps, self.evaluations):
            if records:
                latest |= records[-1]
        return {name: value for name, value in latest.items() if not name.startswith("seconds/")}

    def samples(self) -> Iterator[Record]:
        """Yields the lines of samples.jsonl, which may be too many to hold."""
        return _read_records(self.folder / "samples.jsonl")


def _peak_rate(steps: list[Record], warmup_steps: object) -> float | None:
    """Returns the rate of a run whose settings leave it to the learner, from what it logged."""
    logged = [step for step in steps if step.get("learning_rate") is not None]
    if not logged:
        return None
    highest = max(logged, key=lambda step: step["learning_rate"])
    if isinstance(warmup_steps, int) and highest["step"] < warmup_steps:  # It is still rising.
        return highest["learning_rate"] * warmup_steps / highest["step"]
    return highest["learning_rate"]


def _starting_model(folder: AnyPath, in_settings: str | None) -> str | None:
    """Returns the model that the run began with. Old settings name an adapter's base instead."""
    try:
        in_command = yaml.safe_load((folder / "config.yaml").read_bytes())["model"]
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return in_settings
    # The settings have a folder's whole path, which says more.
    is_same = str(in_settings).endswith(os.path.normpath(str(in_command)).lstrip("./~"))
    return in_settings if is_same else str(in_command)


def read_all(folders: Folders) -> list[Logs]:
    """Reads the logs of one run or several."""
    folder_list = listed(folders)
    require(folder_list, "Give at least one run's folder.")
    return [Logs.read(folder) for folder in folder_list]


def short_names(runs: list[Logs]) -> list[str]:
    """Returns the runs' paths without the parent folder that they all share."""
    paths = [Path("/", str(run.folder).removeprefix(buckets.PREFIX)) for run in runs]
    shared_parent = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared_parent)) for path in paths]


def _read_records(path: AnyPath, only_numbers: bool = False) -> Iterator[Record]:
    """Yields the lines of a JSON Lines file, but for a last one that is still being written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with io.TextIOWrapper(path.open("rb"), encoding, errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            location = f"{path}, line {number}"
            try:
                record = _parse(line, location, LINE_REMEDY)
            except UserError:
                if line.endswith("\n"):
                    raise
                return
            require(record.get("step") is not None, f"{location} has no step. {LINE_REMEDY}")
            for name in record if only_numbers else ["step", "reward"]:
                value = record.get(name)
                if value is not None and not isinstance(value, int | float):
                    raise UserError(f"{location}: {name!r:.60} is not a number. {LINE_REMEDY}")
            yield record


def _parse(text: str | bytes, location: str, remedy: str) -> Record:
    try:
        record = json.loads(text, parse_constant=lambda _: None)  # NaN stands for no value.
    except (ValueError, RecursionError):
        record = None
    require(isinstance(record, dict), f"{location} is damaged. {remedy}")
    return record
