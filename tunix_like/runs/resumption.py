"""Opens a run's folder, and restores the state that its latest checkpoint holds."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epath
from jaxtyping import PyTree

from tunix_like import interrupts
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.runs import format_1, run_folder
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.endless_stream import Stream
from tunix_like.runs.job import Change, Job, refuse, summary
from tunix_like.runs.train_state import TrainState

if TYPE_CHECKING:
    from tunix_like.runs.checkpoints import Checkpoints


@dataclass
class Resumption:
    """What opening the folder gave.

    Attributes:
        saved: The JSON state of the checkpoint that the run goes on from.
        notes: What to tell the user.
        keeps_records: Changed settings go unrecorded, because no step will be taken with them.
    """

    checkpoints: "Checkpoints | None" = None
    saved: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    keeps_records: bool = False


def resume(
    state: TrainState,
    job: Job,
    config: TrainingConfig,
    settings: ResolvedSettings,
    recipe: str | None,
    stack: contextlib.ExitStack,
) -> Resumption:
    """A refused folder stays as it was. One that is taken is locked until `stack` closes."""
    from tunix_like.runs import checkpoints  # Orbax takes a second to import.

    output = run_folder.output_folder(config)
    folder = run_folder.checkpoint_folder(config)
    assert folder and state.stream
    hosts.on_first(lambda: bool(stack.enter_context(run_folder.lock(output, folder, recipe))))
    not_shared = f"Every host must see {folder}. Give a shared or gs:// checkpoint_dir."
    hosts.gather(lambda: require(folder.exists(), not_shared))

    latest = checkpoints.find_latest(folder)
    is_format_1 = latest.state.get("format_version") == 1
    saved = latest.state
    stream = state.stream
    changes: list[Change] = []
    if not latest.step:
        notes = hosts.on_first(lambda: _start_afresh(state.step, job, config, output, folder))
    else:
        if is_format_1:
            saved, stream = format_1.upgraded(saved, output, folder, stream)
        else:
            stream = stream.reopened(saved["used_rows"])
        changes = job.changes(saved) + _changes_of_data(job, settings, saved, stream)
        refuse(changes, config)
        if output:
            hosts.on_first(lambda: run_folder.require_same_run(output, folder, job.settings))
        notes = [f"Going on although {summary(changes)}."] if changes else []
    keeps_records = bool(changes) and latest.step >= stream.last_step(settings, latest.step)

    def take_over_folder() -> list[str]:
        if not keeps_records:
            # A checkpoint in format 1 does not hold its job, so job.json must go on describing it.
            described = format_1.read_job(output, folder) if is_format_1 else job.settings
            run_folder.record(output, folder, described, recipe)
        return [
            f"Checkpoint {step} is damaged ({file}), so the run goes back to step {latest.step}. "
            f"It was moved to {checkpoints.set_aside(folder, step)}"
            for step, file in latest.damaged.items()
        ]

    notes += hosts.on_first(take_over_folder)
    manager = stack.enter_context(checkpoints.Checkpoints(folder))
    if latest.step > state.step:
        arrays = state.arrays()
        if any(change.name == "optimizer" for change in changes):
            notes += _leave_out_other_optimizers(state, arrays, saved)
        with interrupts.deferred():
            state.restore(manager.restore(arrays), saved, stream)
    return Resumption(manager, latest.state, notes, keeps_records)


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
    step: int, job: Job, config: TrainingConfig, output: Path | None, folder: epath.Path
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
