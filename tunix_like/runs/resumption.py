"""Opens a run's folder, and restores the state that its latest checkpoint holds.

A run that has none yet may begin from a checkpoint of another run, which is called branching.
"""

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from etils import epath
from jaxtyping import PyTree

from tunix_like import buckets, interrupts
from tunix_like.buckets import AnyPath
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.runs import format_1, run_folder
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.endless_stream import Stream
from tunix_like.runs.job import Change, Job, refuse, summary
from tunix_like.runs.train_state import TrainState

if TYPE_CHECKING:
    from tunix_like.runs.checkpoint import Checkpoint
    from tunix_like.runs.checkpoint_writer import CheckpointWriter

CHECKPOINTS_KEPT = 2


@dataclass
class Resumption:
    """What opening the folder gave.

    Attributes:
        saved: The JSON state of the checkpoint that the run goes on from.
        notes: What to tell the user.
        keeps_records: Changed settings go unrecorded, because no step will be taken with them.
        keep_checkpoints: The number of checkpoints that stay, or 0 for all.
        parent_folder: If the run has just branched, the folder with the logs of its past.
    """

    checkpoints: "CheckpointWriter | None" = None
    saved: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    keeps_records: bool = False
    keep_checkpoints: int = CHECKPOINTS_KEPT
    parent_folder: epath.Path | None = None


def resume(
    state: TrainState,
    job: Job,
    config: TrainingConfig,
    settings: ResolvedSettings,
    recipe: str | None,
    stack: contextlib.ExitStack,
) -> Resumption:
    """A refused folder stays as it was. One that is taken is locked until `stack` closes."""
    from tunix_like.runs import checkpoint  # Orbax takes a second to import.
    from tunix_like.runs.checkpoint_writer import CheckpointWriter

    output = run_folder.output_folder(config)
    folder = run_folder.checkpoint_folder(config)
    assert folder and state.stream
    _require_folder_of_its_own(config, folder)
    hosts.on_first(lambda: bool(stack.enter_context(run_folder.lock(output, folder, recipe))))
    not_shared = f"Every host must see {folder}. Give a shared folder, or one at gs://."
    hosts.gather(lambda: require(buckets.is_remote(folder) or folder.exists(), not_shared))

    latest, damaged = checkpoint.find_latest(folder)
    parent = None
    if config.branch_from and not latest:
        parent = checkpoint.Checkpoint.open(config.branch_from)
        require(not state.step, "branch_from needs a learner that has taken no step.")
    origin = latest or parent
    saved, stream = _state_and_stream(origin, output if latest else None, state.stream)
    step = saved.get("step", 0)
    changes = job.changes(saved) + _changes_of_data(job, settings, saved, stream) if origin else []
    if latest:
        refuse(changes, config)
        if output:
            hosts.on_first(lambda: run_folder.require_same_run(output, folder, job.settings))
        notes = [f"Going on although {summary(changes)}."] if changes else []
    else:
        notes = hosts.on_first(lambda: _start_afresh(state.step, job, config, output, folder))
    if parent:
        notes = [_check_branch(parent, changes, stream.last_step(settings, step))]
    has_ended = latest is not None and step >= stream.last_step(settings, step)
    is_recorded = output is None or hosts.on_first((output / run_folder.JOB_FILE).exists)
    keeps_records = has_ended and (bool(changes) or is_recorded)

    def take_over_folder() -> list[str]:
        if not keeps_records:
            # A checkpoint in format 1 does not hold its job, so job.json must go on describing it.
            is_format_1 = latest and latest.state["format_version"] == 1
            described = format_1.read_job(output, folder) if is_format_1 else job.settings
            run_folder.record(output, folder, described, recipe)
        return [
            f"Checkpoint {later} is damaged ({file}), so the run goes back to step {step}. "
            f"It was moved to {checkpoint.set_aside(folder, later)}"
            for later, file in damaged.items()
        ]

    notes += hosts.on_first(take_over_folder)
    keep = config.keep_checkpoints
    if keep is None:  # A rerun without the setting must not delete what the run was told to keep.
        keep = saved.get("keep_checkpoints", CHECKPOINTS_KEPT)
    writer = stack.enter_context(CheckpointWriter(folder, keep))
    if origin and step > state.step:
        arrays = state.arrays()
        if any(change.name.startswith("optimizer") for change in changes):
            notes += _leave_out_other_optimizers(state, arrays, saved)
        with interrupts.deferred():
            state.restore(origin.restore(arrays), saved, stream)
    if not parent:
        return Resumption(writer, saved, notes, keeps_records, keep)
    own_past = {name: value for name, value in saved.items() if name not in ("best", "wandb_id")}
    if config.keep_best or config.patience:  # The branch's best is sought from its first model on.
        own_past["evaluated_at"] = -1
    parent_folder = run_folder.output_beside(parent.path.parent)
    return Resumption(writer, own_past, notes, False, keep, parent_folder)


def _state_and_stream(
    origin: "Checkpoint | None", output: AnyPath | None, stream: Stream
) -> tuple[dict[str, Any], Stream]:
    """Returns a checkpoint's state in the current format, and the rows that it has not used."""
    if origin is None:
        return {}, stream
    if origin.state["format_version"] == 1:
        return format_1.upgraded(origin.state, output, origin.path.parent, stream)
    return origin.state, stream.reopened(origin.state["used_rows"])


def _require_folder_of_its_own(config: TrainingConfig, folder: epath.Path) -> None:
    if config.branch_from:
        setting = "checkpoint_dir" if config.checkpoint_dir else "output_dir"
        require(
            str(buckets.absolute(config.branch_from).parent) != str(folder),
            f"A branch is a new run, and leaves the old one as it is. Give another {setting}.",
        )


def _check_branch(parent: "Checkpoint", changes: list[Change], last_step: int) -> str:
    """Refuses a branch that the checkpoint's arrays don't fit. Returns what to tell the user."""
    changes = [change for change in changes if change.name != "branch_from"]
    fixed = [change for change in changes if not change.can_be_allowed]
    if any(change.name.startswith("lora.") for change in fixed):  # Adapters count as weights too.
        fixed = [change for change in fixed if change.name.startswith("lora.")]
    require(
        not fixed,
        f"This job can't branch from {parent.path}: {summary(fixed)}. Give the model and the "
        "settings that its run had. To start anew from its weights alone, give it as the model.",
    )
    require(
        last_step > parent.step,
        f"{parent.path} is at step {parent.step}, where this job has ended. "
        "Raise max_steps or num_epochs.",
    )
    differences = f" Here, {summary(changes)}." if changes else ""
    return f"Branching from {parent.path}.{differences}"


def _changes_of_data(
    job: Job, settings: ResolvedSettings, saved: dict[str, Any], stream: Stream
) -> list[Change]:
    """Returns how the rows, or the length of the run, differ from the checkpoint's."""
    changes = [Change("rows", stream.change)] if stream.change else []
    if [settings.max_steps, settings.num_epochs] in saved.get("earlier_stages", []):
        return changes  # The script calls `train` several times, and had got to a later call.

    step = saved["step"]
    lengths = []
    if settings.max_steps and step > settings.max_steps:
        lengths.append(f"it has taken {step} steps, and max_steps is {settings.max_steps}")
    end = stream.end(settings)
    if end is not None and stream.used_count > end:
        epochs = stream.used_count / end * settings.num_epochs
        lengths.append(
            f"it has trained for {epochs:.3g} epochs, and num_epochs is {settings.num_epochs}"
        )
    old_end = saved.get("total_steps")
    new_end = stream.last_step(settings, step)
    # Deleting a few bad rows may move the end by a step.
    if old_end and job.has_decayed(step) and abs(new_end - old_end) > max(1, old_end // 100):
        lengths.append(
            f"the {settings.schedule} schedule ended at step {old_end}, and ends at {new_end}"
        )
    return changes + [Change("length", text) for text in lengths]


def _start_afresh(
    step: int, job: Job, config: TrainingConfig, output: AnyPath | None, folder: epath.Path
) -> list[str]:
    """Checks the folder of a run that has no checkpoint. Returns what to tell the user."""
    if not output:
        return []
    run_folder.require_no_model(output, folder)
    if not (output / "metrics.jsonl").exists():  # A job without a step has nothing to protect.
        return []
    earlier = run_folder.read_record(output / run_folder.JOB_FILE)
    comparable = {name: value for name, value in earlier.items() if name in job.settings}
    refuse(job.changes({"job": comparable, "step": 0}), config)
    note = f"{folder} has no checkpoint, so the run starts again from step {step}, with new logs."
    if (output / "best").exists() and not config.keep_best:
        note += f" The earlier best is in {run_folder.set_best_aside(output, step)}"
    return [note]


def _leave_out_other_optimizers(
    state: TrainState, arrays: dict[str, PyTree], saved: dict[str, Any]
) -> list[str]:
    """Takes out of `arrays` each optimizer state of which the checkpoint holds another kind."""
    notes = []
    for name, trainer in state.trainers.items():
        if saved["trainers"][name].get("optimizer_layout") != trainer.optimizer_layout:
            del arrays[name]["optimizer"]
            notes.append(
                f"The {name}'s optimizer keeps another kind of state, which starts afresh."
            )
    return notes
