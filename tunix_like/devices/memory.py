"""Measures the devices' free memory, refuses jobs that don't fit, and retries after running out."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
from jax.sharding import Mesh

from tunix_like import profiling
from tunix_like.devices import hosts, sharding, simulation
from tunix_like.devices.chips import GIB
from tunix_like.errors import OutOfMemory, UserError

Result = TypeVar("Result")

# The share of an accelerator's memory pool that plans may use. The rest is left to fragmentation.
USABLE_SHARE = 0.97
# The same for a host's memory, which also holds the program and its data.
USABLE_HOST_SHARE = 0.85
# After running out of memory, the next plan may take this share of the failed plan's estimate.
SHRINK_SHARE = 0.6

CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


def device_bytes(tree: object) -> int:
    """Returns the bytes that one device holds of a pytree of arrays."""
    return sum(simulation.shard_bytes(array) for array in jax.tree.leaves(tree))


def spare_bytes(mesh: Mesh) -> int:
    """Returns the free memory of the mesh's fullest device. All hosts must ask together."""
    sharding.require_present(mesh)
    return min(hosts.gather(lambda: _local_spare_bytes(mesh)))


def _local_spare_bytes(mesh: Mesh) -> int:
    """Returns the free memory of the fullest of this host's devices in the mesh."""
    if dry_run := simulation.current():
        return int(USABLE_SHARE * dry_run.target.pool_bytes) - dry_run.bytes_in_use(mesh)

    all_stats = [device.memory_stats() for device in mesh.local_devices]
    if all(all_stats):
        limit = min(stats["bytes_limit"] for stats in all_stats)
        in_use = max(stats["bytes_in_use"] for stats in all_stats)
        return int(USABLE_SHARE * limit) - in_use

    # CPU devices report nothing, and share their host's memory.
    device_count = len(mesh.local_devices)
    limit = int(USABLE_HOST_SHARE * _host_bytes())
    in_use = sum(array.nbytes for array in jax.live_arrays())
    return limit // device_count - in_use // device_count


def _host_bytes() -> int:
    """Returns the machine's memory, or its container's limit if that is lower."""
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if CONTAINER_LIMIT_FILE.is_file():
        limit = CONTAINER_LIMIT_FILE.read_text().strip()
        if limit.isdigit():  # without a limit, the file says "max"
            return min(machine_bytes, int(limit))
    return machine_bytes


def refuse(error: UserError) -> None:
    """Raises `error` for a job that does not fit. A dry run notes it and goes on to its peak."""
    dry_run = simulation.current()
    if not dry_run:
        raise error
    dry_run.shortfalls.append(str(error))


def require_fit(fits: object, message: str) -> None:
    """Refuses the job with `message`, unless `fits` is true."""
    if not fits:
        refuse(UserError(message))


def require_room(mesh: Mesh, needs: dict[str, float], advice: str) -> None:
    """Refuses the job unless each device has room for `needs`, which maps purposes to bytes."""
    spare = spare_bytes(mesh)
    listing = ", ".join(f"{size / GIB:.2f} GiB for {name}" for name, size in needs.items() if size)
    require_fit(
        sum(needs.values()) <= spare,
        f"Beyond what it holds, each device needs {listing}, "
        f"but has {max(spare, 0) / GIB:.2f} GiB free. {advice}",
    )


def record_plan(mesh: Mesh, further_bytes: float) -> None:
    """Tells a dry run how much more a planner expects to allocate, for its `planned_bytes`."""
    if dry_run := simulation.current():
        phase = profiling.current_phase()
        planned_bytes = dry_run.bytes_in_use(mesh) + int(further_bytes)
        dry_run.planned[phase] = max(dry_run.planned.get(phase, 0), planned_bytes)


def retrying(attempt: Callable[[], Result], shrink: Callable[[], bool], remedy: str) -> Result:
    """Repeats work that ran out of memory with a smaller plan, and says so the first time.

    Args:
        attempt: The work. It must change nothing that lasts if it fails.
        shrink: Makes the plan smaller, and returns whether it could.
        remedy: Tells the user what is being done.
    """
    while True:
        try:
            return attempt()
        except OutOfMemory as error:
            # Hosts can't agree to start again while some of them wait in a collective.
            if hosts.is_multi_host():
                raise
            message = str(error)
        # Only now is the traceback gone, and with it the arrays that its frames held.
        if not shrink():
            raise OutOfMemory(message)
        _say_once(f"The device ran out of memory. {remedy}")


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("tunix_like").warning(text)
