"""Replaces the model in a folder, so that no failure, Ctrl-C or kill leaves a mixture of two models.

The new files are written to a hidden folder inside the target. Renaming that folder to `READY` commits the export:
before that the earlier model is untouched, and after it whoever opens the folder next finishes the move.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunix_like.errors import UserError, require

PREFIX = ".export-"
READY = ".export-whole"
# No program loads a folder without its config, so that is the first file to leave and the last to arrive.
CONFIGS = ("config.json", "adapter_config.json")
WEIGHT_FILES = ("model.safetensors", "model*-of-*.safetensors", "adapter_model.safetensors")
# Left in place, any of these would be loaded with the new model, or in place of a part of it.
MODEL_FILES = (
    *CONFIGS,
    *WEIGHT_FILES,
    "model.safetensors.index.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write a model to. If the block succeeds, that model replaces the one in `folder`."""
    require(folder.is_dir() or not folder.exists(), f"Can't export to {folder}: it is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    _protect_other_files(folder)
    staging = Path(tempfile.mkdtemp(dir=folder, prefix=PREFIX))
    try:
        with _locked(staging, wait=True):
            (staging / "new").mkdir()
            yield staging / "new"
            if _matching(folder, WEIGHT_FILES):
                _flush(staging / "new")  # or a power cut could take both models
            try:
                staging.rename(folder / READY)
                _install(folder)
            except (KeyboardInterrupt, SystemExit):
                _install(folder)
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def finish_interrupted(folder: Path) -> None:
    """Completes an export that was killed while its files moved into place, or waits for one that is moving them."""
    try:
        with contextlib.suppress(FileNotFoundError), _locked(folder / READY, wait=True):
            _install(folder)
    except OSError as error:
        raise UserError(
            f"The export to {folder} was interrupted, and can't be finished: {error}"
        ) from error


def _remove_abandoned(folder: Path) -> None:
    """A running export holds the lock on its staging folder, and a killed one does not."""
    finish_interrupted(folder)
    for staging in folder.glob(PREFIX + "?" * 8):
        try:
            with _locked(staging, wait=False):
                shutil.rmtree(staging)
        except BlockingIOError as error:
            raise UserError(
                f"Another export is writing to {folder}. Wait for it, or choose another folder."
            ) from error


def _protect_other_files(folder: Path) -> None:
    """Without an earlier model or tokenizer, a config.json or vocab.json in the folder is the user's own."""
    config = folder / "config.json"
    is_model_config = config.is_file() and b'"model_type"' in config.read_bytes()
    if is_model_config or _matching(folder, (*WEIGHT_FILES, "adapter_config.json")):
        return
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    for path in _matching(folder, CONFIGS if has_tokenizer else MODEL_FILES):
        raise UserError(
            f"{path} belongs to no model, and the export would replace it. Move it, or export elsewhere."
        )


def _install(folder: Path) -> None:
    """Moves the committed files into place. It may be stopped at any point and run again."""
    ready = folder / READY
    new, leaving, left = ready / "new", ready / "leaving", ready / "left"
    if new.is_dir():
        if not left.is_dir():
            leaving.mkdir(exist_ok=True)
            # They are moved and deleted afterwards, because deleting a large file takes far longer.
            for path in _matching(folder, MODEL_FILES):
                path.replace(leaving / path.name)
            leaving.rename(left)
        for path in sorted(_files(new), key=lambda path: path.name in CONFIGS):
            target = folder / path.relative_to(new)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        new.rename(ready / "moved")
    if ready.exists():
        shutil.rmtree(ready)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [
        path for pattern in patterns for path in sorted(folder.glob(pattern)) if not path.is_dir()
    ]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _flush(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    """The lock follows the folder through a rename, and ends with the process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
