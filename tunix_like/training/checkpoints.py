"""Saves and restores a run with Orbax. A save is asynchronous, and counts only once it is complete."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from tunix_like.errors import UserError, require

FORMAT_VERSION = 1
KEPT = 2


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        # Orbax reports routine things as warnings, and a failed save once more than we do.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        options = ocp.CheckpointManagerOptions(max_to_keep=KEPT, cleanup_tmp_directories=True)
        # Trained floats hardly compress, and trying takes longer than writing them.
        handlers = {"arrays": ocp.PyTreeCheckpointHandler(use_compression=False), "state": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(folder, options=options, item_handlers=handlers)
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
        except Exception as error:  # a full disk comes as an OSError, or as a ValueError from TensorStore
            reason = str(error).partition(" [")[0]
            raise UserError(
                f"A checkpoint could not be written to {self.folder}: {reason}. The one before it is intact. "
                "Make room, and run the same command again."
            ) from error


def _flat(arrays: Any) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in jax.tree.leaves_with_path(arrays)}
