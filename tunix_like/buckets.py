"""Reaches Google Cloud Storage, where a path starts with `gs://`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from etils import epath

from tunix_like.errors import UserError, require

PREFIX = "gs://"

# A path of either kind. Only the methods that both have may be used on it.
AnyPath: TypeAlias = Path | epath.Path


def is_remote(location: object) -> bool:
    return str(location).startswith(PREFIX)


def as_path(location: str | os.PathLike[str]) -> AnyPath:
    return epath.Path(location) if is_remote(location) else Path(location).expanduser()


def absolute(location: str | os.PathLike[str]) -> AnyPath:
    path = as_path(location)
    return path.resolve() if isinstance(path, Path) else path


@contextlib.contextmanager
def opened(location: object, action: str = "read") -> Iterator[tuple[Any, str]]:
    """Gives fsspec's file system and the location's path in it, and explains what goes wrong."""
    import fsspec

    try:
        # With this option it is the object that epath and Orbax use. They then forget their
        # listings too, which lack whatever others have written since.
        bucket, path = fsspec.url_to_fs(str(location), finalize_on_close=True)
        bucket.invalidate_cache()
        yield bucket, path
    except (UserError, FileNotFoundError):
        raise
    except Exception as error:  # gcsfs, aiohttp and google-auth each have errors of their own.
        raise UserError(f"{location} can't be {action}: {error}") from error


def check(location: object) -> None:
    """Refuses a location in a bucket that is missing or closed to the user. Others pass."""
    if is_remote(location):
        with opened(location) as (bucket, path):
            try:
                bucket.info(path)
            except FileNotFoundError:
                name = path.partition("/")[0]
                require(bucket.exists(name), f"There is no bucket {PREFIX}{name}.")


def files(folder: object, depth: int | None = None) -> dict[str, dict[str, Any]]:
    """Returns the details of each file in a folder, such as its "size", by its path within it."""
    found: dict[str, dict[str, Any]] = {}
    # A bucket has no empty folders, so a missing one is just that.
    with opened(folder) as (bucket, path), contextlib.suppress(FileNotFoundError):
        for _, _, members in bucket.walk(path, maxdepth=depth, detail=True, on_error="raise"):
            found |= {details["name"]: details for details in members.values()}
    # The cloud console stands for a folder by an empty object whose name ends in a slash.
    return {
        name.removeprefix(f"{path}/"): details
        for name, details in found.items()
        if name != path and not name.endswith("/")
    }


def matching(names: Sequence[str] | Mapping[str, Any], patterns: Sequence[str]) -> list[str]:
    """Returns the relative paths that match any of the globs, each from its start."""
    return [
        name
        for name in names
        if any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)
    ]


def download(folder: object, names: Sequence[str], target: Path) -> None:
    """Copies some of a folder's files, by their paths within it, to a local folder."""
    if names:
        with opened(folder) as (bucket, path):
            bucket.get([f"{path}/{name}" for name in names], [str(target / n) for n in names])


def upload(source: Path, names: Sequence[str], folder: object) -> None:
    """Copies some of a local folder's files to a bucket. Each arrives whole, or not at all."""
    if names:
        with opened(folder, "written") as (bucket, path):
            bucket.put([str(source / name) for name in names], [f"{path}/{n}" for n in names])


def write(file: object, content: bytes) -> None:
    """Writes an object, which a bucket shows only once it is whole."""
    with opened(file, "written") as (bucket, path):
        bucket.pipe_file(path, content)


def delete(folder: object, names: Sequence[str]) -> None:
    with opened(folder, "written") as (bucket, path):
        for name in names:
            bucket.rm_file(f"{path}/{name}")


def local_files(folder: Path) -> list[str]:
    """Returns the path of each file within a local folder."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
