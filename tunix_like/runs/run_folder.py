"""Makes sure that a folder holds one run, and that one process at a time works on it."""

import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from tunix_like.config.training import TrainingConfig
from tunix_like.errors import UserError, require

JOB_FILE = "job.json"
STATE_FILE = "state/metadata"  # within a checkpoint
EXPORTS = ("model", "adapter")
OUTPUTS = (
    *(
        "metrics.jsonl",
        "samples.jsonl",
        "eval.jsonl",
        "dropped.jsonl",
        "settings.json",
        "report.html",
        "trace.json",
    ),
    *EXPORTS,
    *("best", "profile.txt"),
)


def output_folder(config: TrainingConfig) -> Path | None:
    return Path(config.output_dir).expanduser().resolve() if config.output_dir else None


def checkpoint_folder(config: TrainingConfig) -> epath.Path | None:
    """Where a run with these settings saves, if it does."""
    given = config.checkpoint_dir or (config.output_dir and f"{config.output_dir}/checkpoints")
    if not given:
        return None
    return epath.Path(given if "://" in given else Path(given).expanduser().resolve())


def stored_job(config: TrainingConfig) -> dict[str, Any] | None:
    """What identifies the job whose checkpoints a run with these settings would go on from, if there is one."""
    folder = checkpoint_folder(config)
    if folder is None or not folder.exists():
        return None
    steps = sorted(
        (path for path in folder.iterdir() if path.name.isdigit()), key=lambda path: -int(path.name)
    )
    if not steps:
        return None
    records = [
        read_record(folder / JOB_FILE),
        *(read_record(step / STATE_FILE).get("job") for step in steps),
    ]
    return next(filter(None, records), {})


def read_record(file: Path | epath.Path) -> dict[str, Any]:
    """The content of a JSON file, which is empty if the file is missing or damaged."""
    try:
        record = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def lock(output: Path | None, checkpoints: epath.Path, recipe: str | None) -> contextlib.ExitStack:
    """Refuses folders that hold other files of a run's names. The lock lasts until the stack or the process ends."""
    _require_nothing_foreign(output, checkpoints, recipe)
    local_folders = {output, None if "://" in str(checkpoints) else Path(checkpoints)}
    checkpoints.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for folder in filter(None, local_folders):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(
                    f"{output or checkpoints} is in use by a job that is still running."
                ) from error
        return stack.pop_all()


def _require_nothing_foreign(
    output: Path | None, checkpoints: epath.Path, recipe: str | None
) -> None:
    entries = list(checkpoints.iterdir()) if checkpoints.exists() else []
    are_ours = (checkpoints / JOB_FILE).exists() or any(
        "job" in read_record(path / STATE_FILE) for path in entries if path.name.isdigit()
    )
    taken = (
        []
        if are_ours or all(path.name.startswith(JOB_FILE) for path in entries)
        else [str(checkpoints)]
    )
    holds_ours = are_ours and str(checkpoints.parent) == str(output)
    if output and not holds_ours and "learner" not in read_record(output / JOB_FILE):
        taken += [name for name in (*OUTPUTS, JOB_FILE) if (output / name).exists()]
        given_recipe = output / "config.yaml"
        if recipe and given_recipe.is_file() and given_recipe.read_bytes() != recipe.encode():
            taken.append(given_recipe.name)
    require(
        not taken,
        f"{output or checkpoints} already holds {', '.join(taken)} of another job. Choose another folder.",
    )


def require_same_run(output: Path, checkpoints: epath.Path, job: Mapping[str, Any]) -> None:
    """Refuses to put the logs and the export of these checkpoints over those of another run."""
    own, theirs = read_record(output / JOB_FILE), read_record(checkpoints / JOB_FILE)
    require(
        not (own and theirs and (output / "metrics.jsonl").exists()) or own in (theirs, job),
        f"{output} holds the results of another job than the checkpoints in {checkpoints}. Give another output_dir.",
    )


def require_no_model(output: Path, checkpoints: epath.Path) -> None:
    """For a run that starts from step 0."""
    exports = [name for name in EXPORTS if (output / name).exists()]
    require(
        not exports,
        f"{output} holds a trained model, but {checkpoints} has no checkpoint to go on from. To train another job "
        f"or the same one afresh, give another output_dir, or move {' and '.join(exports)} away.",
    )


def record(
    output: Path | None, checkpoints: epath.Path, job: Mapping[str, Any], recipe: str | None
) -> None:
    for folder in filter(None, (output, checkpoints)):
        _replace(folder / JOB_FILE, json.dumps(job, indent=2))
    if output and recipe:
        _replace(output / "config.yaml", recipe)


def _replace(file: Path | epath.Path, text: str) -> None:
    """A full disk or a kill leaves the file as it was."""
    partial = file.with_name(f"{file.name}.partial")
    try:
        partial.write_bytes(text.encode())
        partial.replace(file)
    except OSError as error:
        raise UserError(
            f"{file} can't be written: {error.strerror}. Put that right, and run the same command again."
        ) from error


def set_best_aside(output: Path, step: int) -> Path:
    names = (output / f"best-until-{step}{f'-{i}' if i else ''}" for i in itertools.count())
    return (output / "best").rename(next(name for name in names if not name.exists()))
