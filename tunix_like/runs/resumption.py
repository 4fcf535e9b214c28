"""Opens a run's folder, and brings the learner to where the latest checkpoint there left off."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from etils import epath

from tunix_like import interrupts
from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import Order, row_at
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.runs import run_folder
from tunix_like.runs.job import Change, Job, crc, refuse, summary
from tunix_like.runs.row_stream import RowStream
from tunix_like.training.trainer import Trainer

if TYPE_CHECKING:
    from tunix_like.runs.checkpoints import Checkpoints

ROWS_DIGESTED_IN_FORMAT_1 = 8


class Resumable(Protocol):
    name: str
    model: Decoder
    tokenizer: Tokenizer
    training_config: TrainingConfig
    trainers: dict[str, Trainer]
    steps_done: int

    def _planned_steps(self) -> int: ...

    def _settings(self) -> dict[str, Any]: ...

    def _arrays(self) -> dict[str, Any]: ...

    def _state(self) -> dict[str, Any]: ...

    def _used_rows(self) -> dict[str, Any]: ...

    def _restore(
        self, arrays: dict[str, Any], state: dict[str, Any], stream: RowStream
    ) -> None: ...


@dataclass
class Resumption:
    checkpoints: "Checkpoints | None" = None
    state: dict[str, Any] = field(
        default_factory=dict
    )  # of the checkpoint that the run goes on from
    notes: list[str] = field(default_factory=list)  # for the user
    keeps_records: bool = (
        False  # whether changed settings go unrecorded, because no step will be taken with them
    )


def resume(
    learner: Resumable, job: Job, order: Order, recipe: str | None, stack: contextlib.ExitStack
) -> Resumption:
    """A folder that is refused is left as it was. One that is taken stays locked until `stack` closes."""
    from tunix_like.runs import checkpoints  # Orbax takes a second to import

    config = learner.training_config
    output, folder = run_folder.output_folder(config), run_folder.checkpoint_folder(config)
    assert folder
    hosts.on_first(lambda: bool(stack.enter_context(run_folder.lock(output, folder, recipe))))
    hosts.gather(
        lambda: require(
            folder.exists(), f"Every host must see {folder}. Give a shared or gs:// checkpoint_dir."
        )
    )

    latest, keeps_records = checkpoints.find_latest(folder), False
    if latest.step:
        state, stream = _upgraded(latest.state, output, folder, order)
        changes = job.changes(state) + _changes_of_data(job, config, state, stream)
        refuse(changes, config)
        if output:
            hosts.on_first(lambda: run_folder.require_same_run(output, folder, job.settings))
        notes = [f"Going on although {summary(changes)}."] if changes else []
        keeps_records = bool(changes) and latest.step >= _last_step(config, state, stream)
    else:
        notes = hosts.on_first(lambda: _start_afresh(learner, job, output, folder))

    def take_over() -> list[str]:
        # A checkpoint in format 1 does not hold its job, so job.json must go on describing that one.
        describes = (
            _job_of_format_1(output, folder)
            if latest.state.get("format_version") == 1
            else job.settings
        )
        if not keeps_records:
            run_folder.record(output, folder, describes, recipe)
        return [
            f"Checkpoint {step} is damaged ({file}), so the run goes back to step {latest.step}. "
            f"It was moved to {checkpoints.set_aside(folder, step)}"
            for step, file in latest.damaged.items()
        ]

    notes += hosts.on_first(take_over)
    saved = stack.enter_context(checkpoints.Checkpoints(folder))
    if latest.step > learner.steps_done:
        arrays = learner._arrays()
        if any(change.name == "optimizer" for change in changes):
            notes += _leave_out_other_optimizers(learner, arrays, state)
        with interrupts.held():
            learner._restore(saved.restore(arrays), state, stream)
    return Resumption(saved, latest.state, notes, keeps_records)


def _last_step(config: TrainingConfig, state: dict[str, Any], stream: RowStream) -> int:
    """The step at which the resumed run would end."""
    rows = config.num_epochs * stream.rows_per_epoch
    return config.max_steps or state["step"] + stream.steps_until(rows, config.batch_size)


def _changes_of_data(
    job: Job, config: TrainingConfig, state: dict[str, Any], stream: RowStream
) -> list[Change]:
    changes, step = [Change("rows", stream.change)] if stream.change else [], state["step"]
    if [config.max_steps, config.num_epochs] in state.get("earlier_stages", []):
        return changes  # the script calls `train` again, and had got to a later call
    if config.max_steps and step > config.max_steps:
        changes.append(
            Change("length", f"it has taken {step} steps, and max_steps is {config.max_steps}")
        )
    if not config.max_steps and stream.used_count > config.num_epochs * stream.rows_per_epoch:
        epochs = stream.used_count / stream.rows_per_epoch
        changes.append(
            Change(
                "length",
                f"it has trained for {epochs:.3g} epochs, and num_epochs is {config.num_epochs}",
            )
        )
    planned, last = state.get("total_steps"), _last_step(config, state, stream)
    # Deleting a few bad rows may move the end by a step.
    if planned and job.has_decayed(step) and abs(last - planned) > max(1, planned // 100):
        changes.append(
            Change(
                "length",
                f"the {config.schedule} schedule ended at step {planned}, and ends at {last}",
            )
        )
    return changes


def _start_afresh(
    learner: Resumable, job: Job, output: Path | None, folder: epath.Path
) -> list[str]:
    """Checks the folder of a run that has no checkpoint. Returns what to tell the user."""
    if not output:
        return []
    run_folder.require_no_model(output, folder)
    if not (
        output / "metrics.jsonl"
    ).exists():  # a job that failed before its first step has left nothing to protect
        return []
    earlier = run_folder.read_record(output / run_folder.JOB_FILE)
    comparable = {name: value for name, value in earlier.items() if name in job.settings}
    refuse(job.changes({"job": comparable, "step": 0}), learner.training_config)
    note = f"{folder} has no checkpoint, so the run starts again from step {learner.steps_done}, with new logs."
    if (output / "best").exists() and not learner.training_config.keep_best:
        note += f" The earlier best is in {run_folder.set_best_aside(output, learner.steps_done)}"
    return [note]


def _leave_out_other_optimizers(
    learner: Resumable, arrays: dict[str, Any], state: dict[str, Any]
) -> list[str]:
    """Takes out of `arrays` each optimizer state that the checkpoint holds another kind of."""
    notes = []
    for name, trainer in learner.trainers.items():
        if state["trainers"][name].get("optimizer_layout") != trainer.optimizer_layout:
            del arrays[name]["optimizer"]
            notes.append(
                f"The {name}'s optimizer keeps another kind of state, which starts afresh."
            )
    return notes


def _upgraded(
    state: dict[str, Any], output: Path | None, folder: epath.Path, order: Order
) -> tuple[dict[str, Any], RowStream]:
    """A checkpoint's state in the current format, and the rows that are left after it."""
    if state["format_version"] > 1:
        return state, RowStream(order, state["used_rows"])

    # Format 1 keeps the job in job.json alone, and knows the data by the number of its rows and the first few.
    def read_job() -> dict[str, Any]:
        settings = run_folder.read_record(output / "settings.json") if output else {}
        length = {name: settings[name] for name in ("max_steps", "num_epochs") if name in settings}
        return length | _job_of_format_1(output, folder)

    job, size = hosts.on_first(read_job), len(order.rows)
    stream = RowStream.after(order, state["data_position"])
    first_rows = crc([row_at(order.rows, i) for i in range(min(size, ROWS_DIGESTED_IN_FORMAT_1))])
    if (earlier_size := job.pop("rows", size)) != size:
        stream.change = f"the data had {earlier_size} rows and has {size}"
    if job.pop("first rows", first_rows) != first_rows:
        stream.change = stream.change or "the first rows of the data have changed"
    return state | {"job": job}, stream


def _job_of_format_1(output: Path | None, folder: epath.Path) -> dict[str, Any]:
    records = [
        run_folder.read_record(place / run_folder.JOB_FILE)
        for place in filter(None, (folder, output))
    ]
    require(
        any(records),
        f"{folder / run_folder.JOB_FILE} is missing or damaged. Put back a copy of it.",
    )
    return next(filter(None, records))
