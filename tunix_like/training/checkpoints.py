"""Saves and restores a run with Orbax. A save is asynchronous, and counts only once it is complete."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from tunix_like.errors import UserError, require

FORMAT_VERSION = 1
KEPT = 2
# Orbax gives a save up after 20 minutes, which a large model on slow storage needs more than.
SECONDS_TO_SAVE = 24 * 60 * 60


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        # Orbax reports routine things as warnings, and a failed save once more than we do.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        logging.getLogger("asyncio").addFilter(_is_not_a_failed_write)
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

    def save(self, step: int, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        """Returns once the arrays are on the host, so that training may donate them."""
        if step > self.latest:
            state = {"format_version": FORMAT_VERSION, **state}
            with self._explaining():
                args = ocp.args.Composite(arrays=ocp.args.PyTreeSave(_flat(arrays)), state=ocp.args.JsonSave(state))
                self._manager.save(step, args=args, force=True)
            self.latest = step

    def state(self) -> dict[str, Any]:
        state = self._read("state", ocp.args.JsonRestore())
        require(
            state["format_version"] <= FORMAT_VERSION,
            f"{self.folder} was written by a newer release (format {state['format_version']}). Upgrade to read it.",
        )
        return state

    def restore(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """The latest arrays, laid out as `arrays` are, whatever mesh saved them. `arrays` are deleted to make room."""
        flat = _flat(arrays)
        wanted = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in flat.items()}
        for x in flat.values():
            x.delete()
        found = self._read(
            "arrays", ocp.args.PyTreeRestore(wanted, ocp.checkpoint_utils.construct_restore_args(wanted))
        )
        return jax.tree.unflatten(jax.tree.structure(arrays), [found[name] for name in flat])

    def _read(self, item: str, request: Any) -> Any:
        try:
            return self._manager.restore(self.latest, args=ocp.args.Composite(**{item: request}))[item]
        except Exception as error:  # Orbax raises plain ones
            raise UserError(
                f"The checkpoint {self.folder / str(self.latest)} can't be restored: {error}. "
                "Move it away to go on from the one before."
            ) from error

    def wait(self) -> None:
        with self._explaining():
            self._manager.wait_until_finished()

    def close(self) -> None:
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


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """After a failed save, asyncio would log a traceback for each array's write, and bury our own error."""
    return ".orbax-checkpoint-tmp" not in record.getMessage()


def _reason(error: BaseException) -> str:
    """What went wrong, followed by its causes."""
    # TensorStore ends its messages with fields for debugging, such as [source locations='...'].
    message = re.split(r" \[[\w ]+='", str(error))[0].strip().rstrip(".")
    reason = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return f"{reason}, caused by {_reason(error.__cause__)}" if error.__cause__ else reason


def _flat(arrays: Any) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in jax.tree.leaves_with_path(arrays)}
