"""How much memory the devices have free, and how much arrays take of it."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from tunix_like import profiling
from tunix_like.devices import hosts, sharding, simulation
from tunix_like.errors import OutOfMemory, UserError

Result = TypeVar("Result")

# The share of an accelerator's pool that is planned with. The rest is left to fragmentation.
USABLE_SHARE = 0.97
# A host's memory also holds the program and its data.
USABLE_HOST_SHARE = 0.85
# After running out of memory, the next plan may take this share of what the failed one was expected to.
SHRINK_SHARE = 0.6


def device_bytes(tree: Any) -> int:
    """The bytes that one device holds of a tree of arrays."""
    return sum(map(simulation.shard_bytes, jax.tree.leaves(tree)))


def _host_bytes() -> int:
    """A container may be allowed less than the machine has."""
    total, limit = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        Path("/sys/fs/cgroup/memory.max"),
    )
    return (
        min(total, int(text))
        if limit.is_file() and (text := limit.read_text().strip()).isdigit()
        else total
    )


def _limit_and_use(mesh: Mesh) -> tuple[int, int]:
    """The bytes that may be planned with on one of this host's devices, and those that its fullest one holds."""
    if dry_run := simulation.current():
        return int(USABLE_SHARE * dry_run.target.pool_bytes), dry_run.bytes_in_use(mesh)
    statistics = [device.memory_stats() for device in mesh.local_devices]
    if all(statistics):
        limit = min(one["bytes_limit"] for one in statistics)
        return int(USABLE_SHARE * limit), max(one["bytes_in_use"] for one in statistics)
    count = len(mesh.local_devices)  # CPU devices share their host's memory
    return int(USABLE_HOST_SHARE * _host_bytes()) // count, sum(
        x.nbytes for x in jax.live_arrays()
    ) // count


def spare_bytes(mesh: Mesh) -> int:
    """The memory that each device of the mesh has free, as all hosts agree."""
    sharding.require_present(mesh)
    return min(limit - used for limit, used in hosts.gather(lambda: _limit_and_use(mesh)))


def require_fit(fits: object, message: str) -> None:
    if not fits:
        refuse(UserError(message))


def refuse(error: UserError) -> None:
    """Refuses a job that does not fit. A dry run takes note of the message and goes on, to find the job's peak."""
    dry_run = simulation.current()
    if not dry_run:
        raise error
    dry_run.shortfalls.append(str(error))


def require_room(mesh: Mesh, needs: dict[str, float], advice: str) -> None:
    """`needs` are bytes on each device, by what they are for."""
    spare = spare_bytes(mesh)
    listed = ", ".join(f"{size / 2**30:.2f} GiB for {name}" for name, size in needs.items() if size)
    message = f"Beyond what it holds, each device needs {listed}, but has {max(spare, 0) / 2**30:.2f} GiB free."
    require_fit(sum(needs.values()) <= spare, f"{message} {advice}")


def record_plan(mesh: Mesh, further_bytes: float) -> None:
    """Tells a dry run how much a planner expects to allocate, which it reports beside the compiled programs' peak."""
    if dry_run := simulation.current():
        phase, planned = profiling.current_phase(), dry_run.bytes_in_use(mesh) + int(further_bytes)
        dry_run.planned[phase] = max(dry_run.planned.get(phase, 0), planned)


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
            if hosts.several():
                raise
            message = str(error)
        # Only now is the traceback gone, and with it the arrays that its frames held.
        if not shrink():
            raise OutOfMemory(message)
        _say_once(f"The device ran out of memory. {remedy}")


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("tunix_like").warning(text)
