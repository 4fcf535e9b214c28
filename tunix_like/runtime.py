"""What the library asks of the machine: its memory, and a cache of compiled programs."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, lru_cache
from jax.sharding import Mesh

from tunix_like import hosts
from tunix_like.errors import require

# The rest is left to fragmentation and to the compiler's scratch space.
USABLE_SHARE = 0.85


@functools.cache
def prepare() -> None:
    """Sets up the process, once, before the first model loads."""
    hosts.initialize()
    _enable_compilation_cache()
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()


def _keep_freed_memory() -> None:
    """XLA's CPU back end has no pool of its own. Left alone, malloc returns each large buffer to the kernel, and a
    fifth of a step goes to faulting the pages in again."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
    for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
        ctypes.CDLL(None).mallopt(option, value)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunix_like"


class WholeEntries(lru_cache.LRUCache):
    """JAX writes an entry in place and never replaces it, so a kill or a full disk would leave it torn for good."""

    def put(self, key: str, value: bytes) -> None:
        if self.eviction_enabled:
            return super().put(key, value)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.path) as scratch:
            lru_cache.LRUCache(scratch, max_size=-1).put(key, value)
            for entry in Path(scratch).iterdir():
                entry.replace(Path(self.path) / entry.name)


def _enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless JAX's cache was already pointed somewhere."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.LRUCache = WholeEntries  # type: ignore[misc]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        # A layer's program compiles in less than JAX's threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def device_bytes(tree: Any) -> int:
    """The bytes that one device holds of a tree of arrays."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _host_bytes() -> int:
    """A container may be allowed less than the machine has."""
    total, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    return min(total, int(text)) if limit.is_file() and (text := limit.read_text().strip()).isdigit() else total


def spare_bytes(mesh: Mesh) -> int:
    """The memory that each device of the mesh has free, as all hosts agree. CPU devices share their host's."""

    def local() -> int:
        if all(found := [device.memory_stats() for device in mesh.local_devices]):
            return min(int(USABLE_SHARE * stats["bytes_limit"]) - stats["bytes_in_use"] for stats in found)
        return int(USABLE_SHARE * _host_bytes() - sum(x.nbytes for x in jax.live_arrays())) // len(mesh.local_devices)

    return min(hosts.gather(local))


def require_room(mesh: Mesh, needs: dict[str, float], advice: str) -> None:
    """`needs` are bytes on each device, by what they are for."""
    spare = spare_bytes(mesh)
    listed = ", ".join(f"{size / 2**30:.2f} GiB for {name}" for name, size in needs.items() if size)
    require(sum(needs.values()) <= spare, f"Each device needs {listed}, but has {spare / 2**30:.2f} GiB free. {advice}")
