"""Saves a run with Orbax. A save is asynchronous, and counts only once it is complete."""

import contextlib
import errno
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from tunix_like.devices import hosts
from tunix_like.errors import HostLost, UserError
from tunix_like.runs import checksums
from tunix_like.runs.checkpoint import FORMAT_VERSION, describe, flatten, quiet_orbax
from tunix_like.runs.run_folder import JsonObject

# By default Orbax gives up after 20 minutes, and a large model on slow storage needs longer.
SAVE_TIMEOUT_SECONDS = 24 * 60 * 60


class CheckpointWriter:
    """Writes the checkpoints of one folder. Close it, or use it in a `with` block.

    Args:
        keep: The number of latest checkpoints that stay, or 0 for all.

    Attributes:
        latest: The step of the latest checkpoint, which may still be being written, or 0.
    """

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self.folder = folder
        with contextlib.ExitStack() as stack:
            stack.enter_context(quiet_orbax())
            self._manager = _checkpoint_manager(folder, keep)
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

    def save(
        self, step: int, arrays: dict[str, PyTree], state: JsonObject, tokenizer_files: JsonObject
    ) -> None:
        """Starts a save. Returns once the arrays are on the host, so training may donate them."""
        if step <= self.latest:
            return
        self.wait()
        with self._explaining_failed_save():
            contents = ocp.args.Composite(
                arrays=ocp.args.PyTreeSave(flatten(arrays)),
                state=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **state}),
                tokenizer=ocp.args.JsonSave(tokenizer_files),
            )
            self._manager.save(step, args=contents, force=True)
        self.latest = step
        self._pending_save = self._checksum_thread.submit(self._finish_save, step)

    def _finish_save(self, step: int) -> None:
        # The checksums come after the commit, for which a preempted machine may have only seconds.
        self._manager.wait_until_finished()
        if hosts.is_first():
            checksums.write(self.folder / str(step))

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
            reason = describe(error)
            message = f"A checkpoint could not be written to {self.folder}: {reason}."
            if self._manager.latest_step():
                message += " The one before it is intact."
            disk_is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
            remedy = "Make room" if disk_is_full else "Put that right"
            raise UserError(f"{message} {remedy}, and run the same command again.") from error


def _checkpoint_manager(folder: epath.Path, keep: int) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep or None,
        cleanup_tmp_directories=True,
        async_options=ocp.AsyncOptions(timeout_secs=SAVE_TIMEOUT_SECONDS),
    )
    handlers = ocp.handlers.create_default_handler_registry(
        # Trained floats hardly compress, and trying takes longer than writing them.
        arrays=ocp.PyTreeCheckpointHandler(use_compression=False),
        state=ocp.JsonCheckpointHandler(),
        tokenizer=ocp.JsonCheckpointHandler(),
    )
    return ocp.CheckpointManager(folder, options=options, handler_registry=handlers)
