"""Makes a user's file ready for a parser, by downloading and decompressing it where needed."""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tunix_like.data.readers.storage import storage_of
from tunix_like.errors import UserError, require

ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# Each module is imported only when it is needed, since some builds of Python lack bz2 or lzma.
DECOMPRESSORS = {
    ".gz": "gzip",
    ".zst": ZSTD_MODULE,
    ".zstd": ZSTD_MODULE,
    ".bz2": "bz2",
    ".xz": "lzma",
}
# A compressed file may grow to this many bytes, or by this factor if that is more.
ALWAYS_UNPACKED_BYTES = 256 * 2**20
MAX_EXPANSION = 200
CHUNK_BYTES = 2**20
LFS_POINTER = b"version https://git-lfs."


@dataclass(frozen=True)
class LocalFile:
    """A file on this machine that is not compressed.

    Attributes:
        path: Where its bytes are.
        name: What messages call it, which is how the user named it.
        is_temporary: Whether it is a copy, which is deleted once it has been parsed.
    """

    path: Path
    name: str
    is_temporary: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return format_suffix(self.name)


def format_suffix(name: str) -> str:
    """Returns the suffix that tells a file's format, such as ".csv" for "A.CSV.gz"."""
    return _without_compression(name).suffix.lower()


def without_suffixes(name: str) -> str:
    """Returns "data/a" for "data/a.csv.gz"."""
    return str(_without_compression(name).with_suffix(""))


def _without_compression(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


@contextlib.contextmanager
def local_file(location: str, name: str) -> Iterator[LocalFile]:
    """Gives the content of the file at `location`, for as long as the block lasts."""
    with storage_of(location).fetched(location) as path:
        with path.open("rb") as file:
            require(
                file.read(len(LFS_POINTER)) != LFS_POINTER,
                f"{name} is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`.",
            )
        compression = PurePosixPath(name).suffix.lower()
        if compression not in DECOMPRESSORS:
            yield LocalFile(path, name, is_temporary=path != Path(location))
            return
        with tempfile.NamedTemporaryFile() as unpacked:
            for chunk in _unpacked_chunks(path, name, compression):
                unpacked.write(chunk)
            unpacked.flush()
            yield LocalFile(Path(unpacked.name), name, is_temporary=True)


def _unpacked_chunks(path: Path, name: str, compression: str) -> Iterator[bytes]:
    """Yields a compressed file's content, and refuses one that would fill the disk."""
    bytes_left = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size)
    with importlib.import_module(DECOMPRESSORS[compression]).open(path) as file:
        while bytes_left >= 0:
            try:
                chunk = file.read(CHUNK_BYTES)
            except Exception as error:  # Each of the modules has errors of its own.
                raise UserError(
                    f"{name} can't be unpacked as {compression} ({error}). Is the file whole?"
                ) from error
            if not chunk:
                return
            bytes_left -= len(chunk)
            yield chunk
    raise UserError(
        f"{name} unpacks to more than the limit, which is {ALWAYS_UNPACKED_BYTES // 2**20} MiB or "
        f"{MAX_EXPANSION} times its own size. If it is meant to, unpack it yourself."
    )
