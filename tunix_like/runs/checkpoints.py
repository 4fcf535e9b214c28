"""Saves and restores a run with Orbax. A save is asynchronous, and counts only once it is complete.

Each checkpoint is a folder named after its step. It holds the arrays, a JSON object with the rest
of the run's state, and checksums of its files.
"""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from tunix_like import log_filters
from tunix_like.devices import hosts
from tunix_like.errors import HostLost, UserError, require
from tunix_like.runs import checksums, run_folder
from tunix_like.runs.run_folder import STATE_FILE, JsonObject

FORMAT_VERSION = 2
CHECKPOINTS_KEPT = 2
DAMAGED_FOLDER = "damaged"
# By default Orbax gives up after 20 minutes, and a large model on slow storage needs longer.
SAVE_TIMEOUT_SECONDS = 24 * 60 * 60
MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class Latest:
    """The latest undamaged checkpoint in a folder.

    Attributes:
        step: Its step, or 0 if the folder has no checkpoint.
        state: Everything that it holds besides arrays.
        damaged: The steps of any later checkpoints, each with the name of one damaged file.
    """

    step: int
    state: JsonObject
    damaged: dict[int, str]


def find_latest(folder: epath.Path) -> Latest:
    """Finds the checkpoint to resume from, and changes nothing. All hosts must call it together."""
    damaged: dict[int, str] = {}
    for step in hosts.on_first(lambda: _complete_steps(folder)):
        checkpoint = folder / str(step)
        damaged_files = checksums.damaged_files(checkpoint)
        if damaged_files:
            damaged[step] = damaged_files[0]
            continue
        try:
            state = json.loads((checkpoint / STATE_FILE).read_bytes())
        except (ValueError, FileNotFoundError):
            damaged[step] = STATE_FILE
            continue
        version = state["format_version"]
        require(
            version <= FORMAT_VERSION,
            f"{folder} was written by a newer release (format {version}). Upgrade to read it.",
        )
        return Latest(step, state, damaged)

    if damaged:
        step = max(damaged)
        raise UserError(
            f"No checkpoint in {folder} is whole: {step}/{damaged[step]} is damaged. "
            "Put back a copy of it, or start afresh in another folder."
        )
    return Latest(step=0, state={}, damaged={})


def _complete_steps(folder: epath.Path) -> list[int]:
    """Returns the steps whose save was finished, the latest first."""
    with _quiet_orbax():
        paths = run_folder.step_folders(folder)
        return [int(path.name) for path in paths if ocp.utils.is_checkpoint_finalized(path)]


def set_aside(folder: epath.Path, step: int) -> epath.Path:
    """Moves a damaged checkpoint to where Orbax neither reads nor deletes it."""
    target = folder / DAMAGED_FOLDER / str(step)
    target.parent.mkdir(exist_ok=True)
    target.rmtree(missing_ok=True)
    return (folder / str(step)).rename(target)


class Checkpoints:
    """Writes and reads the checkpoints in one folder. Close it, or use it in a `with` block.

    Attributes:
        latest: The step of the latest checkpoint, which may still be being written, or 0.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        with contextlib.ExitStack() as stack:
            stack.enter_context(_quiet_orbax())
            self._manager = _checkpoint_manager(folder)
            self.latest: int = self._manager.latest_step() or 0
            self._while_open = stack.pop_all()
        self._checksum_thread = ThreadPoolExecutor(1, "checksums")
        self._pending_save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, HostLost):  # a save cannot be finished without all hosts
            self._while_open.close()
        else:
            self.close()

    def save(self, step: int, arrays: dict[str, PyTree], state: JsonObject) -> None:
        """Starts a save. Returns once the arrays are on the host, so training may donate them."""
        if step <= self.latest:
            return
        self.wait()
        with self._explaining_failed_save():
            contents = ocp.args.Composite(
                arrays=ocp.args.PyTreeSave(_flatten(arrays)),
                state=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **state}),
            )
            self._manager.save(step, args=contents, force=True)
        self.latest = step
        self._pending_save = self._checksum_thread.submit(self._finish_save, step)

    def _finish_save(self, step: int) -> None:
        # The checksums come after the commit, for which a preempted machine may have only seconds.
        self._manager.wait_until_finished()
        if hosts.is_first():
            checksums.write(self.folder / str(step))

    def restore(self, arrays: dict[str, PyTree]) -> dict[str, PyTree]:
        """Returns the latest checkpoint's arrays, sharded like `arrays`, whatever mesh saved them.

        `arrays` are deleted first, to make room. Stored arrays that are not among them are not
        read.
        """
        flat_arrays = _flatten(arrays)
        targets = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in flat_arrays.items()
        }
        for array in flat_arrays.values():
            array.delete()
        restore_args = ocp.checkpoint_utils.construct_restore_args(targets)
        request = ocp.args.Composite(
            arrays=ocp.args.PyTreeRestore(targets, restore_args, partial_restore=True)
        )
        try:
            restored = self._manager.restore(self.latest, args=request)["arrays"]
        except Exception as error:  # Orbax has no exception class of its own
            raise UserError(
                f"The checkpoint {self.folder / str(self.latest)} can't be restored "
                f"({_describe(error)}). Move it away to go on from the one before."
            ) from error
        leaves = [restored[name] for name in flat_arrays]
        return jax.tree.unflatten(jax.tree.structure(arrays), leaves)

    def wait(self) -> None:
        """Waits for the save that is under way, and raises `UserError` if it failed."""
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save:
            with self._explaining_failed_save():
                pending_save.result()

    def close(self) -> None:
        """Finishes the save that is under way, and releases Orbax's threads."""
        with self._while_open:
            try:
                self.wait()
            finally:
                self._checksum_thread.shutdown(wait=False)
            with self._explaining_failed_save():
                self._manager.close()

    @contextlib.contextmanager
    def _explaining_failed_save(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore have no exception classes of their own
            reason = _describe(error)
            message = f"A checkpoint could not be written to {self.folder}: {reason}."
            if self._manager.latest_step():
                message += " The one before it is intact."
            disk_is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
            remedy = "Make room" if disk_is_full else "Put that right"
            raise UserError(f"{message} {remedy}, and run the same command again.") from error


def _checkpoint_manager(folder: epath.Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=CHECKPOINTS_KEPT,
        cleanup_tmp_directories=True,
        async_options=ocp.AsyncOptions(timeout_secs=SAVE_TIMEOUT_SECONDS),
    )
    handlers = ocp.handlers.create_default_handler_registry(
        # Trained floats hardly compress, and trying takes longer than writing them.
        arrays=ocp.PyTreeCheckpointHandler(use_compression=False),
        state=ocp.JsonCheckpointHandler(),
    )
    return ocp.CheckpointManager(folder, options=options, handler_registry=handlers)


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Hides Orbax's log within the block, with a filter that is removed afterwards.

    Orbax logs routine events as warnings, and we report its failures ourselves. It logs through
    absl, whose other users are still heard.
    """
    with log_filters.filtered("absl", lambda record: "/orbax/" not in record.pathname):
        yield


def _describe(error: BaseException) -> str:
    """Returns a short account of an error, followed by its causes."""
    # TensorStore ends its messages with fields for debugging, such as [source locations='...'].
    message = re.split(r" \[[\w ]+='", str(error))[0].strip().rstrip(".")
    reason = type(error).__name__
    if message:
        reason += f": {message}"
    if len(reason) > MAX_REASON_LENGTH:
        # The middle holds paths, and the end holds the operating system's own words.
        half = MAX_REASON_LENGTH // 2
        reason = f"{reason[:half]} ... {reason[-half:]}"
    if error.__cause__:
        reason += f", caused by {_describe(error.__cause__)}"
    return reason


def _flatten(arrays: PyTree) -> dict[str, jax.Array]:
    """Returns the leaves by their names in a checkpoint, which are their paths joined by colons."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): array
        for path, array in jax.tree.leaves_with_path(arrays)
    }
