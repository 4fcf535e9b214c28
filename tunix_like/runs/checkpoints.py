"""Saves and restores a run with Orbax. A save is asynchronous, and counts only once it is complete."""

import contextlib
import errno
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from etils import epath

from tunix_like.devices import hosts
from tunix_like.errors import HostLost, UserError, require
from tunix_like.runs import checksums
from tunix_like.runs.run_folder import STATE_FILE

FORMAT_VERSION = 2
KEPT = 2
DAMAGED_FOLDER = "damaged"
# Orbax gives a save up after 20 minutes, which a large model on slow storage needs more than.
SECONDS_TO_SAVE = 24 * 60 * 60
LONGEST_REASON = 200


@dataclass(frozen=True)
class Latest:
    """The latest checkpoint in a folder that is whole."""

    step: int  # 0 if there is none
    state: dict[str, Any]
    damaged: dict[int, str]  # the later ones, each with a file that is damaged


def find_latest(folder: epath.Path) -> Latest:
    """Reads the folder, and changes nothing in it. All hosts call it together."""
    damaged: dict[int, str] = {}
    for step in hosts.on_first(lambda: _complete_steps(folder)):
        if files := checksums.damaged_files(folder / str(step)):
            damaged[step] = files[0]
            continue
        try:
            state = json.loads((folder / str(step) / STATE_FILE).read_bytes())
        except (ValueError, FileNotFoundError):
            damaged[step] = STATE_FILE
            continue
        require(
            state["format_version"] <= FORMAT_VERSION,
            f"{folder} was written by a newer release (format {state['format_version']}). Upgrade to read it.",
        )
        return Latest(step, state, damaged)
    if damaged:
        step, file = next(iter(damaged.items()))
        raise UserError(
            f"No checkpoint in {folder} is whole: {step}/{file} is damaged. "
            "Put back a copy of it, or start afresh in another folder."
        )
    return Latest(0, {}, {})


def _complete_steps(folder: epath.Path) -> list[int]:
    """The latest comes first."""
    steps = [
        path
        for path in folder.iterdir()
        if path.name.isdigit() and ocp.utils.is_checkpoint_finalized(path)
    ]
    return sorted((int(path.name) for path in steps), reverse=True)


def set_aside(folder: epath.Path, step: int) -> epath.Path:
    """Moves a damaged checkpoint to where Orbax neither reads nor deletes it."""
    target = folder / DAMAGED_FOLDER / str(step)
    target.parent.mkdir(exist_ok=True)
    target.rmtree(missing_ok=True)
    return (folder / str(step)).rename(target)


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        _quieten_orbax()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEPT,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=SECONDS_TO_SAVE),
        )
        handlers = ocp.handlers.create_default_handler_registry(
            # Trained floats hardly compress, and trying takes longer than writing them.
            arrays=ocp.PyTreeCheckpointHandler(use_compression=False),
            state=ocp.JsonCheckpointHandler(),
        )
        self._manager = ocp.CheckpointManager(folder, options=options, handler_registry=handlers)
        self.latest: int = self._manager.latest_step() or 0
        self._finisher = ThreadPoolExecutor(1, "checksums")
        self._finishing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any
    ) -> None:
        if not isinstance(error, HostLost):  # a save can't be finished without all hosts
            self.close()

    def save(self, step: int, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, so that training may donate them."""
        if step <= self.latest:
            return
        self.wait()
        state = {"format_version": FORMAT_VERSION, **state}
        with self._explaining():
            args = ocp.args.Composite(
                arrays=ocp.args.PyTreeSave(_flat(arrays)), state=ocp.args.JsonSave(state)
            )
            self._manager.save(step, args=args, force=True)
        self.latest = step
        self._finishing = self._finisher.submit(self._finish, step)

    def _finish(self, step: int) -> None:
        """The checksums follow the commit, which a preempted machine may have only seconds for."""
        self._manager.wait_until_finished()
        if hosts.is_first():
            checksums.write(self.folder / str(step))

    def restore(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The latest arrays, laid out as `arrays` are, whatever mesh saved them. `arrays` are deleted to make room.

        Arrays of the checkpoint that are not among those are left unread.
        """
        flat = _flat(arrays)
        wanted = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
            for name, x in flat.items()
        }
        for x in flat.values():
            x.delete()
        layout = ocp.checkpoint_utils.construct_restore_args(wanted)
        request = ocp.args.Composite(
            arrays=ocp.args.PyTreeRestore(wanted, layout, partial_restore=True)
        )
        try:
            found = self._manager.restore(self.latest, args=request)["arrays"]
        except Exception as error:  # Orbax raises plain ones
            raise UserError(
                f"The checkpoint {self.folder / str(self.latest)} can't be restored ({_reason(error)}). "
                "Move it away to go on from the one before."
            ) from error
        return jax.tree.unflatten(jax.tree.structure(arrays), [found[name] for name in flat])

    def wait(self) -> None:
        finishing, self._finishing = self._finishing, None
        if finishing:
            with self._explaining():
                finishing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._finisher.shutdown(wait=False)
        with self._explaining():
            self._manager.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise plain ones
            reason = _reason(error)
            is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
            intact = " The one before it is intact." if self._manager.latest_step() else ""
            advice = "Make room" if is_full else "Put that right"
            raise UserError(
                f"A checkpoint could not be written to {self.folder}: {reason}.{intact} "
                f"{advice}, and run the same command again."
            ) from error


@functools.cache
def _quieten_orbax() -> None:
    """Orbax reports routine things as warnings, and a failed save once for each write that was still under way."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_a_failed_write)
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if not (unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"):
            report(unraisable)

    sys.unraisablehook = report_others


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """After a failed save, asyncio would log a traceback for each array's write, and bury our own error."""
    return ".orbax-checkpoint-tmp" not in record.getMessage()


def _reason(error: BaseException) -> str:
    """What went wrong, followed by its causes."""
    # TensorStore ends its messages with fields for debugging, such as [source locations='...'].
    message = re.split(r" \[[\w ]+='", str(error))[0].strip().rstrip(".")
    reason = f"{type(error).__name__}: {message}" if message else type(error).__name__
    if (
        len(reason) > LONGEST_REASON
    ):  # paths stand in the middle, and the system's own words at the end
        reason = f"{reason[: LONGEST_REASON // 2]} ... {reason[-LONGEST_REASON // 2 :]}"
    return f"{reason}, caused by {_reason(error.__cause__)}" if error.__cause__ else reason


def _flat(arrays: Any) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): x
        for path, x in jax.tree.leaves_with_path(arrays)
    }
