"""Replaces the model in a folder, so that no failure, Ctrl-C or kill leaves a mix of two models.

The new files are written to a hidden staging folder inside the target. Renaming that folder to
`COMMITTED` commits the export. Before that, the earlier model is untouched. After it, whoever opens
the target next finishes moving the files into place.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunix_like.buckets import AnyPath
from tunix_like.errors import UserError, require
from tunix_like.models import history

STAGING_PREFIX = ".export-"
STAGING_PATTERN = STAGING_PREFIX + "?" * 8  # `mkdtemp` adds eight characters
COMMITTED = ".export-whole"
# No program loads a folder without its config, so that file leaves first and arrives last.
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
    history.FILE,
)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write a model to.

    If the block succeeds, that model replaces the one in `folder`. Other files there are kept.
    """
    require(folder.is_dir() or not folder.exists(), f"Can't export to {folder}: it is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    finish_interrupted(folder)
    _remove_abandoned_exports(folder)
    refuse_to_replace_user_files(folder)
    staging = Path(tempfile.mkdtemp(dir=folder, prefix=STAGING_PREFIX))
    try:
        with _locked(staging, wait=True):
            new_model = staging / "new"
            new_model.mkdir()
            yield new_model
            if _matching_files(folder, WEIGHT_FILES):
                _flush_to_disk(new_model)  # or a power cut could take both models
            try:
                staging.rename(folder / COMMITTED)
                _install(folder)
            except (KeyboardInterrupt, SystemExit):
                _install(folder)  # finish the move before leaving
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def finish_interrupted(folder: Path) -> None:
    """Completes an export that was killed after its commit, or waits for one that is installing."""
    try:
        with contextlib.suppress(FileNotFoundError), _locked(folder / COMMITTED, wait=True):
            _install(folder)
    except OSError as error:
        raise UserError(
            f"The export to {folder} was interrupted, and can't be finished: {error}"
        ) from error


def _remove_abandoned_exports(folder: Path) -> None:
    """Deletes the staging folders of killed exports. A running export holds the lock on its own."""
    for staging in folder.glob(STAGING_PATTERN):
        try:
            with _locked(staging, wait=False):
                shutil.rmtree(staging)
        except BlockingIOError as error:
            raise UserError(
                f"Another export is writing to {folder}. Wait for it, or choose another folder."
            ) from error


def refuse_to_replace_user_files(folder: AnyPath) -> None:
    """Raises if the folder has a config.json or the like, but no model or tokenizer to own it."""
    config = folder / "config.json"
    has_model_config = config.is_file() and b'"model_type"' in config.read_bytes()
    if has_model_config or _matching_files(folder, (*WEIGHT_FILES, "adapter_config.json")):
        return
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    user_files = _matching_files(folder, CONFIGS if has_tokenizer else MODEL_FILES)
    if user_files:
        raise UserError(
            f"{user_files[0]} belongs to no model, and the export would replace it. "
            "Move it, or export elsewhere."
        )


def _install(folder: Path) -> None:
    """Moves the committed files into place. It may be stopped at any point and run again.

    Each stage ends by renaming a subfolder of `COMMITTED`, which tells a later run to skip it:

    1. The old model's files move into "leaving", which is then renamed to "left".
    2. The new files move out of "new", which is then renamed to "moved".
    3. `COMMITTED` is deleted. That comes last, since deleting a large file is slow.
    """
    committed = folder / COMMITTED
    new_model = committed / "new"
    if new_model.is_dir():
        if not (committed / "left").is_dir():
            leaving = committed / "leaving"
            leaving.mkdir(exist_ok=True)
            for path in _matching_files(folder, MODEL_FILES):
                path.replace(leaving / path.name)
            leaving.rename(committed / "left")

        configs_last = sorted(_all_files(new_model), key=lambda path: path.name in CONFIGS)
        for path in configs_last:
            destination = folder / path.relative_to(new_model)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
        new_model.rename(committed / "moved")
    if committed.exists():
        shutil.rmtree(committed)


def _matching_files(folder: AnyPath, patterns: tuple[str, ...]) -> list[Any]:
    """Returns the files that match any of the patterns, in the patterns' order."""
    files = []
    for pattern in patterns:
        files += [path for path in sorted(folder.glob(pattern)) if not path.is_dir()]
    return files


def _all_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _flush_to_disk(folder: Path) -> None:
    for path in _all_files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    """Holds a lock that follows the folder through a rename, and that ends with the process.

    Without `wait`, it raises `BlockingIOError` if the lock is taken.
    """
    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
