"""Lists and fetches the user's files, which are on this machine's disk or in a `gs://` bucket."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from tunix_like import buckets
from tunix_like.errors import UserError


class FileVersion(NamedTuple):
    """A file's size and modification time, which show whether it has been written to."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        """Returns the version of the file with this path or descriptor."""
        status = os.stat(file)  # noqa: PTH116  (`Path.stat` takes no descriptor)
        return cls(status.st_size, status.st_mtime_ns)


def changed_in_use(name: str) -> UserError:
    return UserError(f"{name} changed while it was in use.")


class Disk:
    """The files of this machine."""

    def tidy(self, location: str) -> str:
        """Returns a location as messages show it."""
        return str(Path(location).expanduser())

    def absolute(self, location: str) -> str:
        return str(Path(location).absolute())

    def is_file(self, location: str) -> bool:
        return Path(location).is_file()

    def is_folder(self, location: str) -> bool:
        return Path(location).is_dir()

    def matches(self, folder: str, pattern: str) -> list[str]:
        """Returns the files that match a glob, as paths within `folder`."""
        # `Path.glob` does not follow links to folders.
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
        return [name for name in names if not Path(folder, name).is_dir()]

    def version(self, location: str) -> Hashable:
        """Returns a value that changes when the file does."""
        return FileVersion.of(Path(location))

    @contextlib.contextmanager
    def fetched(self, location: str) -> Iterator[Path]:
        """Gives a path at which the file can be read while the block lasts."""
        yield Path(location)


class Bucket:
    """The objects of Google Cloud Storage. It has the methods of `Disk`."""

    def tidy(self, location: str) -> str:
        return location.rstrip("/")

    def absolute(self, location: str) -> str:
        return location

    def is_file(self, location: str) -> bool:
        return self._kind(location) == "file"

    def is_folder(self, location: str) -> bool:
        return self._kind(location) == "directory"

    def matches(self, folder: str, pattern: str) -> list[str]:
        with buckets.opened(folder) as (bucket, path):
            found = bucket.glob(f"{path}/{pattern}", detail=True)
        files = [name for name, details in found.items() if details["type"] == "file"]
        # The cloud console stands for a folder by an empty object whose name ends in a slash.
        return [name.removeprefix(f"{path}/") for name in files if not name.endswith("/")]

    def version(self, location: str) -> Hashable:
        with buckets.opened(location) as (bucket, path):
            return bucket.ukey(path)

    @contextlib.contextmanager
    def fetched(self, location: str) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile() as copy:
            with buckets.opened(location) as (bucket, path):
                bucket.get_file(path, copy.name)
            yield Path(copy.name)

    def _kind(self, location: str) -> str | None:
        # `isfile` and `isdir` would answer False to a user who only lacks permission.
        with buckets.opened(location) as (bucket, path):
            try:
                return bucket.info(path)["type"]
            except FileNotFoundError:
                return None


def storage_of(location: str) -> Disk | Bucket:
    return Bucket() if buckets.is_remote(location) else Disk()
