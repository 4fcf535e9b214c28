"""Fetches a model's folder from a bucket, and replaces the model in one.

A bucket can't rename a folder. So an export is uploaded to `staging.COMMITTED` with its config
last, which commits it, and is then copied into place. Until that is done, readers use the upload.
"""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from tunix_like import buckets
from tunix_like.devices.compilation_cache import cache_folder
from tunix_like.errors import require
from tunix_like.models.hf import staging

# A model's files are in its folder, or in one below that.
DEPTH = 2


def download(url: str, patterns: list[str]) -> Path:
    """Returns the cached copy of a folder, after fetching the files that match `patterns`."""
    source = url.rstrip("/")
    cache = cache_folder() / "buckets" / _digest(source)
    buckets.check(source)
    if _is_committed(source):
        source = f"{source}/{staging.COMMITTED}"
    listing = buckets.files(source, DEPTH)
    require(listing, f"There is no model at {url}.")

    # Each version of the model has its own folder, so that two can't be mixed.
    model_files = buckets.matching(listing, staging.MODEL_FILES)
    folder = cache / _digest([(name, listing[name]["generation"]) for name in sorted(model_files)])
    if not folder.exists():
        for outdated in set(cache.glob("*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)

    missing = [name for name in buckets.matching(listing, patterns) if not (folder / name).exists()]
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as partial:
        buckets.download(source, missing, Path(partial))
        for name in missing:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(partial, name).replace(folder / name)
    return folder


@contextlib.contextmanager
def replacing(folder: epath.Path) -> Iterator[Path]:
    """Does for a bucket what `staging.replacing` does for a local folder."""
    finish_interrupted(folder)
    staging.refuse_to_replace_user_files(folder)
    with tempfile.TemporaryDirectory() as scratch:
        new_model = Path(scratch)
        yield new_model
        for names in _configs_last(buckets.local_files(new_model)):
            buckets.upload(new_model, names, folder / staging.COMMITTED)
    finish_interrupted(folder)


def finish_interrupted(folder: epath.Path) -> None:
    """Copies a committed upload into place, and deletes any upload. It may be run again."""
    upload = folder / staging.COMMITTED
    others, configs = _configs_last(list(buckets.files(upload)))
    if configs:
        old_files = buckets.matching(buckets.files(folder, DEPTH), staging.MODEL_FILES)
        for names in reversed(_configs_last(old_files)):
            buckets.delete(folder, names)
        with buckets.opened(folder, "written") as (bucket, path):
            for name in others + configs:
                bucket.cp_file(f"{path}/{staging.COMMITTED}/{name}", f"{path}/{name}")
    buckets.delete(upload, configs + others)


def _is_committed(folder: str) -> bool:
    return not buckets.files(f"{folder}/{staging.COMMITTED}").keys().isdisjoint(staging.CONFIGS)


def _configs_last(names: list[str]) -> tuple[list[str], list[str]]:
    configs = [name for name in names if name in staging.CONFIGS]
    return [name for name in names if name not in configs], configs


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
