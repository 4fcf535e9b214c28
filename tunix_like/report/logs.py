"""Reads what a run's folder holds. The run may still be going, or may have been killed."""

import heapq
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunix_like.config.checks import listed
from tunix_like.errors import UserError, require

Record = dict[str, Any]
Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SAMPLES_SHOWN = 2
# "Early" and "late" are this share of the steps.
ENDS = 0.1


@dataclass(frozen=True)
class Logs:
    folder: Path
    steps: list[Record]
    evaluations: list[Record]
    settings: Record

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Logs":
        path = Path(folder).expanduser().resolve()
        require(
            (path / "settings.json").is_file(),
            f"{folder} is not a run's folder: it has no settings.json.",
        )
        steps, evaluations = (
            list(_records(path / name)) for name in ("metrics.jsonl", "eval.jsonl")
        )
        return cls(
            path,
            steps,
            evaluations,
            _parse(
                (path / "settings.json").read_bytes(),
                path / "settings.json",
                "A rerun of the job writes it again.",
            ),
        )

    def phases(self) -> dict[str, float]:
        """Mean seconds a step. The first steps compile, so those of a run's second half are taken."""
        steps = self.steps[len(self.steps) // 2 :]
        names = {name: None for step in steps for name in step if name.startswith("seconds/")}
        return {
            name.removeprefix("seconds/"): sum(step.get(name, 0) for step in steps) / len(steps)
            for name in names
        }

    def samples(self) -> dict[str, list[Record]]:
        """The best and the worst of the logged training samples, early and late."""
        last = self.steps[-1]["step"] if self.steps else 0
        span = max(int(ENDS * last), 1)
        found: dict[str, list[Record]] = {}
        for sample in _records(self.folder / "samples.jsonl"):
            if sample.get("reward") is not None and not sample.get("held_out"):
                for when in ["early"] * (sample["step"] <= span) + ["late"] * (
                    sample["step"] > last - span
                ):
                    for which, pick in {"Best": heapq.nlargest, "Worst": heapq.nsmallest}.items():
                        known = [*found.get(title := f"{which}, {when}", []), sample]
                        found[title] = pick(SAMPLES_SHOWN, known, key=lambda one: one["reward"])
        return found


def read_all(folders: Folders) -> list[Logs]:
    require(given := listed(folders), "Give at least one run's folder.")
    return [Logs.read(folder) for folder in given]


def names(runs: list[Logs]) -> list[str]:
    """The shortest paths that tell the runs apart."""
    common = os.path.commonpath([run.folder.parent for run in runs])
    return [str(run.folder.relative_to(common)) for run in runs]


def _records(path: Path) -> Iterator[Record]:
    if path.is_file():
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.endswith(b"\n") and line.strip():
                    yield _parse(line, f"{path}, line {number}", "Delete that line.")


def _parse(text: bytes, place: str | Path, remedy: str) -> Record:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{place} is damaged. {remedy}") from error
