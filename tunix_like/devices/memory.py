"""How much memory the devices have free, and how much arrays take of it."""

import math
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from tunix_like.devices import hosts
from tunix_like.errors import require

# The rest is left to fragmentation and to the compiler's scratch space.
USABLE_SHARE = 0.85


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
