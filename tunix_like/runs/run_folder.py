"""Makes sure that a folder holds only one run, and that only one process at a time works on it.

A run has up to two folders. `output` takes its logs and exports, and `checkpoints` is by default
inside that. Each has a job.json that says which job it belongs to. A `recipe` is the YAML text of
a command's flags, which is kept as config.yaml.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from tunix_like import buckets
from tunix_like.buckets import AnyPath
from tunix_like.config.training import TrainingConfig
from tunix_like.errors import UserError, require

JsonObject = dict[str, Any]

JOB_FILE = "job.json"
RECIPE_FILE = "config.yaml"
STATE_FILE = "state/metadata"  # within a checkpoint
STEPS_LISTED = 10
EXPORTS = ("model", "adapter")
# What a run may overwrite in its output folder.
OUTPUTS = (
    "metrics.jsonl",
    "samples.jsonl",
    "eval.jsonl",
    "dropped.jsonl",
    "settings.json",
    "report.html",
    "trace.json",
    *EXPORTS,
    "best",
    "profile.txt",
    JOB_FILE,
)


def output_folder(config: TrainingConfig) -> AnyPath | None:
    """Returns the absolute path of the run's output folder, or None if it has none."""
    return buckets.absolute(config.output_dir) if config.output_dir else None


def checkpoint_folder(config: TrainingConfig) -> epath.Path | None:
    """Returns the absolute path of the run's checkpoints, or None if it saves none."""
    if config.checkpoint_dir:
        return epath.Path(buckets.absolute(config.checkpoint_dir))
    output = output_folder(config)
    return epath.Path(buckets.absolute(output / "checkpoints")) if output else None


def output_beside(checkpoints: epath.Path) -> epath.Path | None:
    """Returns the run's output folder, if that is the one which holds these checkpoints."""
    job = read_record(checkpoints / JOB_FILE)
    return checkpoints.parent if job and job == read_record(checkpoints.parent / JOB_FILE) else None


def step_folders(checkpoints: epath.Path) -> list[epath.Path]:
    """Returns the folder of each checkpoint, the latest first."""
    if not checkpoints.is_dir():
        return []
    folders = [path for path in checkpoints.iterdir() if path.name.isdigit()]
    return sorted(folders, key=lambda path: int(path.name), reverse=True)


def is_checkpoint(path: epath.Path) -> bool:
    buckets.check(path)
    return (path / "_CHECKPOINT_METADATA").exists() and (path / "state").is_dir()


def names_a_checkpoint(name: str | os.PathLike[str]) -> bool:
    """Returns whether a model's name is that of a checkpoint, or a near miss of one."""
    path = epath.Path(buckets.absolute(name))
    if is_checkpoint(path):
        return True
    if (path / "config.json").exists() or (path / "adapter_config.json").exists():
        return False
    nearby = [path, path.parent] if path.name.isdigit() else [path]
    return any("learner" in read_record(folder / JOB_FILE) for folder in nearby)


def checkpoints_near(path: epath.Path) -> str:
    """Returns a sentence that lists the checkpoints which a wrong path may have meant."""
    for folder in (path / "checkpoints", path, path.parent):
        if steps := [step.name for step in step_folders(folder)]:
            more = " and earlier ones" if len(steps) > STEPS_LISTED else ""
            return (
                f"Name one such as {folder / steps[0]}. The steps there are "
                f"{', '.join(steps[:STEPS_LISTED])}{more}; --keep_checkpoints says how many stay."
            )
    return "Name a step's folder, such as out/checkpoints/300."


def stored_job(config: TrainingConfig) -> JsonObject | None:
    """Returns the record of the job whose checkpoints a run with these settings would resume.

    The result is None if there are no checkpoints, and empty if they don't record their job.
    """
    checkpoints = checkpoint_folder(config)
    if checkpoints is None:
        return None
    buckets.check(checkpoints)
    steps = step_folders(checkpoints)
    if not steps and config.branch_from:
        parent = epath.Path(buckets.absolute(config.branch_from))
        buckets.check(parent)
        job = read_record(parent / STATE_FILE).get("job")
        return job or read_record(parent.parent / JOB_FILE) or None
    if not steps:
        return None
    job = read_record(checkpoints / JOB_FILE)
    if job:
        return job
    for step in steps:
        state = read_record(step / STATE_FILE)
        if state.get("job"):
            return state["job"]
    return {}


def begun_job(config: TrainingConfig) -> JsonObject | None:
    """Returns the record of the job that has taken steps in these folders, saved or not."""
    job = stored_job(config)
    output = output_folder(config)
    if job is None and output and (output / "metrics.jsonl").exists():
        return read_record(output / JOB_FILE)
    return job


def read_record(file: AnyPath) -> JsonObject:
    """Returns the JSON object in a file, or an empty one if the file is missing or damaged."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_atomically(file: AnyPath, text: str) -> None:
    """Writes under another name and then renames, so a full disk or a kill leaves the old file."""
    if buckets.is_remote(file):
        buckets.write(file, text.encode())
        return
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(text.encode())
    partial.replace(file)


def lock(
    output: AnyPath | None, checkpoints: epath.Path, recipe: str | None
) -> contextlib.ExitStack:
    """Creates the run's folders and locks them, until the returned stack or the process ends.

    Raises:
        UserError: Another process holds the lock, or the run would overwrite files that no run of
            ours wrote.
    """
    _require_nothing_foreign(output, checkpoints, recipe)
    # The two may be the same folder. One in a bucket needs no making, and has no lock.
    folders = [checkpoints, output] if output else [checkpoints]
    local_folders = {Path(folder) for folder in folders if not buckets.is_remote(folder)}

    with contextlib.ExitStack() as stack:
        for folder in local_folders:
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
    output: AnyPath | None, checkpoints: epath.Path, recipe: str | None
) -> None:
    """Refuses folders in which the run would overwrite files that no run of ours wrote."""
    foreign = []
    checkpoints_are_ours = _holds_our_checkpoints(checkpoints)
    if not checkpoints_are_ours and not _is_unused(checkpoints):
        foreign.append(str(checkpoints))
    if output:
        contains_our_checkpoints = checkpoints_are_ours and str(checkpoints.parent) == str(output)
        if not contains_our_checkpoints and "learner" not in read_record(output / JOB_FILE):
            foreign += _names_in_the_way(output, recipe)
    require(
        not foreign,
        f"{output or checkpoints} already holds {', '.join(foreign)} of another job. "
        "Choose another folder.",
    )


def _holds_our_checkpoints(checkpoints: epath.Path) -> bool:
    if not checkpoints.exists():
        return False
    if (checkpoints / JOB_FILE).exists():
        return True
    return any("job" in read_record(step / STATE_FILE) for step in step_folders(checkpoints))


def _is_unused(checkpoints: epath.Path) -> bool:
    """Returns whether the folder is missing or empty, but for a half-written job.json."""
    if not checkpoints.exists():
        return True
    return all(path.name.startswith(JOB_FILE) for path in checkpoints.iterdir())


def _names_in_the_way(output: AnyPath, recipe: str | None) -> list[str]:
    """Returns the names of the files and folders in `output` that a run would overwrite."""
    names = [name for name in OUTPUTS if (output / name).exists()]
    recipe_file = output / RECIPE_FILE
    if recipe and recipe_file.is_file() and recipe_file.read_bytes() != recipe.encode():
        names.append(RECIPE_FILE)
    return names


def require_same_run(output: AnyPath, checkpoints: epath.Path, job: Mapping[str, object]) -> None:
    """Refuses to write the logs and the export of these checkpoints over those of another run."""
    job_of_output = read_record(output / JOB_FILE)
    job_of_checkpoints = read_record(checkpoints / JOB_FILE)
    has_results = (output / "metrics.jsonl").exists()
    if has_results and job_of_output and job_of_checkpoints:
        require(
            job_of_output in (job_of_checkpoints, job),
            f"{output} holds the results of another job than the checkpoints in {checkpoints}. "
            "Give another output_dir.",
        )


def require_no_model(output: AnyPath, checkpoints: epath.Path) -> None:
    """Refuses to let a run that starts from step 0 overwrite a trained model."""
    exports = [name for name in EXPORTS if (output / name).exists()]
    require(
        not exports,
        f"{output} holds a trained model, but {checkpoints} has no checkpoint to go on from. "
        "To train another job or the same one afresh, give another output_dir, "
        f"or move {' and '.join(exports)} away.",
    )


def record(
    output: AnyPath | None, checkpoints: epath.Path, job: Mapping[str, object], recipe: str | None
) -> None:
    """Writes job.json to both folders, and the recipe to the output folder."""
    job_text = json.dumps(job, indent=2)
    if output:
        _write_or_explain(output / JOB_FILE, job_text)
    _write_or_explain(checkpoints / JOB_FILE, job_text)
    if output and recipe:
        _write_or_explain(output / RECIPE_FILE, recipe)


def _write_or_explain(file: AnyPath, text: str) -> None:
    try:
        write_atomically(file, text)
    except OSError as error:
        raise UserError(
            f"{file} can't be written: {error.strerror}. "
            "Put that right, and run the same command again."
        ) from error


def set_best_aside(output: AnyPath, step: int) -> AnyPath:
    """Renames `best/` to a name that is not taken, such as `best-until-300/`, and returns that."""
    target = output / f"best-until-{step}"
    attempt = 0
    while target.exists():
        attempt += 1
        target = output / f"best-until-{step}-{attempt}"
    return (output / "best").rename(target)
