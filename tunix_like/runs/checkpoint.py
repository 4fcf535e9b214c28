"""Finds and reads single checkpoints.

Each is a folder named after its step. It holds the arrays, a JSON object with the rest of the run's
state, the tokenizer, and checksums of its files.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from tunix_like import buckets, log_filters
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.runs import checksums, run_folder
from tunix_like.runs.run_folder import STATE_FILE, JsonObject

FORMAT_VERSION = 2
DAMAGED_FOLDER = "damaged"
MAX_REASON_LENGTH = 200


class Damaged(UserError):
    """A file of a checkpoint is not as it was written."""

    def __init__(self, path: epath.Path, file: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {file} is not as it was written.")
        self.file = file


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that is complete and undamaged. All hosts must open and read it together.

    Attributes:
        state: Everything that it holds besides arrays and the tokenizer.
    """

    path: epath.Path
    state: JsonObject

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "Checkpoint":
        """Opens the checkpoint that a user has named."""
        path = epath.Path(buckets.absolute(location))
        if not hosts.on_first(lambda: run_folder.is_checkpoint(path) and _is_complete(path)):
            raise UserError(f"{location} is no checkpoint. {run_folder.checkpoints_near(path)}")
        return cls._verified(path)

    @classmethod
    def _verified(cls, path: epath.Path) -> "Checkpoint":
        if damaged_files := checksums.damaged_files(path):
            raise Damaged(path, damaged_files[0])
        try:
            state = json.loads((path / STATE_FILE).read_bytes())
        except (ValueError, FileNotFoundError) as error:
            raise Damaged(path, STATE_FILE) from error
        version = state["format_version"]
        require(
            version <= FORMAT_VERSION,
            f"{path} was written by a newer release (format {version}). Upgrade to read it.",
        )
        return cls(path, state)

    @property
    def step(self) -> int:
        return self.state["step"]

    def tokenizer_files(self) -> dict[str, str]:
        """Returns the text of the tokenizer's files by name. An older release stored none."""
        return run_folder.read_record(self.path / "tokenizer/metadata")

    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each stored array, by its name."""
        with self._reader() as reader:
            arrays = reader.metadata(self.path / "arrays").item_metadata.tree
        return {name: tuple(array.shape) for name, array in arrays.items()}

    def read(self, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        """Returns arrays by name, in the targets' types and shardings, whatever saved them."""
        restore_args = ocp.checkpoint_utils.construct_restore_args(targets)
        request = ocp.args.PyTreeRestore(targets, restore_args, partial_restore=True)
        with self._reader() as reader:
            return reader.restore(self.path / "arrays", args=request)

    def restore(self, arrays: dict[str, PyTree]) -> dict[str, PyTree]:
        """Returns the stored values of `arrays`, which are deleted first, to make room."""
        flat_arrays = flatten(arrays)
        targets = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in flat_arrays.items()
        }
        for array in flat_arrays.values():
            array.delete()
        restored = self.read(targets)
        return jax.tree.unflatten(jax.tree.structure(arrays), [restored[name] for name in targets])

    @contextlib.contextmanager
    def _reader(self) -> Iterator[ocp.Checkpointer]:
        try:
            with quiet_orbax(), ocp.PyTreeCheckpointer() as reader:
                yield reader
        except Exception as error:  # Orbax has no exception class of its own.
            raise UserError(
                f"The checkpoint {self.path} can't be restored ({describe(error)}). "
                "Move it away to go on from the one before."
            ) from error


def find_latest(folder: epath.Path) -> tuple[Checkpoint | None, dict[int, str]]:
    """Finds the checkpoint to resume from, and changes nothing. All hosts must call it together.

    Returns:
        The latest undamaged checkpoint, if the folder has any, and the steps of any later ones,
        each with the name of one damaged file.
    """

    def complete_steps() -> list[int]:
        return [int(path.name) for path in run_folder.step_folders(folder) if _is_complete(path)]

    damaged: dict[int, str] = {}
    for step in hosts.on_first(complete_steps):
        try:
            return Checkpoint._verified(folder / str(step)), damaged
        except Damaged as error:
            damaged[step] = error.file
    if damaged:
        step = max(damaged)
        raise UserError(
            f"No checkpoint in {folder} is whole: {step}/{damaged[step]} is damaged. "
            "Put back a copy of it, or start afresh in another folder."
        )
    return None, damaged


def _is_complete(path: epath.Path) -> bool:
    with quiet_orbax():
        return ocp.utils.is_checkpoint_finalized(path)


def set_aside(folder: epath.Path, step: int) -> epath.Path:
    """Moves a damaged checkpoint to where Orbax neither reads nor deletes it."""
    target = folder / DAMAGED_FOLDER / str(step)
    target.parent.mkdir(exist_ok=True)
    target.rmtree(missing_ok=True)
    return (folder / str(step)).rename(target)


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Hides Orbax's log within the block, with a filter that is removed afterwards.

    Orbax logs routine events as warnings, and we report its failures ourselves. It logs through
    absl, whose other users are still heard.
    """
    with log_filters.filtered("absl", lambda record: "/orbax/" not in record.pathname):
        yield


def describe(error: BaseException) -> str:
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
        reason += f", caused by {describe(error.__cause__)}"
    return reason


def flatten(arrays: PyTree) -> dict[str, jax.Array]:
    """Returns the leaves by their names in a checkpoint, which are their paths joined by colons."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): array
        for path, array in jax.tree.leaves_with_path(arrays)
    }
