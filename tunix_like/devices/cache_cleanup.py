"""Removes torn and old entries from the folder of the compilation cache, once for each process.

JAX's own size limit (`jax_compilation_cache_max_size`) is too slow to be the default. Under a file
lock, it opens a file for every entry on each write, which took 170 ms with 5,000 entries. One
listing at startup costs less than one such write, and nothing has to wait for it.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import compilation_cache as jax_cache
from jax._src import lru_cache

ENTRY_SUFFIX = lru_cache._CACHE_SUFFIX
# With JAX's own size limit, each entry has a second file that holds the time of its last use.
TIMESTAMP_SUFFIX = lru_cache._ATIME_SUFFIX
# JAX compresses entries with zstd if that is installed, and otherwise with zlib. Several Python
# environments may share the folder, so it may hold both. These are their first bytes.
COMPRESSION_BY_FIRST_BYTE = {b"\x78": "zlib", b"\x28": "zstd"}
# A file's times may be this much coarser than the clock.
FILE_TIME_SLACK_SECONDS = 2


class _Entry(NamedTuple):
    path: Path
    size: int
    written_at: float
    used_at: float  # most file systems update the time of a read at least once a day


def clean(folder: Path, max_bytes: int | None) -> None:
    """Removes the least recently used entries until `max_bytes` are left, and any torn ones.

    Other processes may be using the folder, and a removed entry only costs them a compilation.
    A folder that is missing or read-only is left as it is.
    """
    with contextlib.suppress(OSError):
        listed_at = time.time()
        entries = _list_entries(folder)
        if jax.config.values["jax_compilation_cache_max_size"] != -1:
            _add_missing_timestamps(entries)
        if max_bytes is not None:
            _evict(entries, max_bytes)
        _remove_torn_entries(folder, entries, listed_at)


def _remove_torn_entries(folder: Path, entries: list[_Entry], listed_at: float) -> None:
    """Checks the entries that were written since the last check.

    JAX warns of a torn entry and compiles the program again, but never replaces the entry.
    """
    compression = COMPRESSION_BY_FIRST_BYTE.get(jax_cache.compress_executable(b"")[:1])
    marker = folder / f".checked-{compression}"
    last_check = marker.stat().st_mtime if marker.exists() else 0.0
    this_check = listed_at - FILE_TIME_SLACK_SECONDS
    new_entries = [entry for entry in entries if entry.written_at >= last_check]
    # The newest come first, since the job is about to read those.
    for entry in sorted(new_entries, key=lambda entry: entry.written_at, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            if _is_torn(entry.path.read_bytes(), compression):
                _remove(entry)
    marker.touch()
    os.utime(marker, (this_check, this_check))


def _is_torn(content: bytes, our_compression: str | None) -> bool:
    compression = COMPRESSION_BY_FIRST_BYTE.get(content[:1])
    if compression and compression != our_compression:
        return False  # the environment that wrote it will check it
    try:
        return not jax_cache.decompress_executable(content)
    except Exception:  # each compression library has its own exception class
        return True


def _evict(entries: list[_Entry], max_bytes: int) -> None:
    total_bytes = sum(entry.size for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.used_at):
        if total_bytes <= max_bytes:
            return
        _remove(entry)
        total_bytes -= entry.size


def _add_missing_timestamps(entries: list[_Entry]) -> None:
    """With its own size limit, JAX fails every write if any entry has no timestamp file."""
    for entry in entries:
        _timestamp_file(entry).touch()  # JAX reads an empty one as the oldest possible time


def _list_entries(folder: Path) -> list[_Entry]:
    entries = []
    for path in folder.glob(f"*{ENTRY_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            used_at = max(stat.st_atime, stat.st_mtime)
            entries.append(_Entry(path, stat.st_size, stat.st_mtime, used_at))
    return entries


def _remove(entry: _Entry) -> None:
    entry.path.unlink(missing_ok=True)
    _timestamp_file(entry).unlink(missing_ok=True)


def _timestamp_file(entry: _Entry) -> Path:
    return entry.path.with_name(entry.path.name.removesuffix(ENTRY_SUFFIX) + TIMESTAMP_SUFFIX)
