"""Coordinates the processes of a job that runs on several hosts, joined by `jax.distributed`.

Every host runs the same loop on the same batches, so all agree on each shape and decision. Work on
the host itself, such as reading and scoring, is shared out, and its results are exchanged. All
hosts must call `gather`, and the functions built on it, together and in the same order.
"""

import contextvars
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar, cast

import cloudpickle
import jax
import numpy as np
from jax.experimental import multihost_utils

from tunix_like.devices import launchers
from tunix_like.errors import UserError, explaining_device_failures, require
from tunix_like.shapes import bucket

Item = TypeVar("Item")
Result = TypeVar("Result")

_background_work: contextvars.ContextVar[Future[Any] | None] = contextvars.ContextVar(
    "in background", default=None
)


def initialize(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the job's other processes. Call it before any other use of JAX.

    On TPU VMs and under Slurm it needs no arguments, and `load` calls it for you.

    Args:
        coordinator: The first process's address, as "host:port".
        num_processes: The number of processes in the job.
        process_id: The index of this process, from 0.
    """
    is_given = [value is not None for value in (coordinator, num_processes, process_id)]
    require(
        all(is_given) or not any(is_given),
        "Give coordinator, num_processes and process_id together.",
    )
    if jax.distributed.is_initialized():
        return
    if all(is_given):
        gpu_ids = launchers.slurm_gpu_ids()
        jax.distributed.initialize(coordinator, num_processes, process_id, local_device_ids=gpu_ids)
    else:
        launchers.join_detected_processes()


def count() -> int:
    """Returns the number of hosts."""
    return jax.process_count()


def is_multi_host() -> bool:
    """Returns whether the job has more than one host."""
    return count() > 1


def is_first() -> bool:
    """Returns whether this is the first host, which writes the job's files and logs."""
    return jax.process_index() == 0


def launch_in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs work that launches programs on a thread of its own.

    Hosts must launch their programs in one order, so the caller's next `gather` waits for the work.
    """
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="launch")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    _background_work.set(future)
    return future


def wait_for_background_work() -> None:
    """Waits for this thread's background work. Its result, or its error, stays in its future."""
    future = _background_work.get()
    if future:
        wait([future])
        _background_work.set(None)


def gather(compute: Callable[[], Result]) -> list[Result]:
    """Calls `compute` on every host, and returns all of the results on every host.

    If it fails on one host, all hosts raise, so that none is left waiting.
    """
    if not is_multi_host():
        return [compute()]

    # Each host sends a pair of an error message and a result.
    local_error: BaseException | None = None
    try:
        payload = cloudpickle.dumps((None, compute()))
    except (Exception, SystemExit) as error:
        local_error = error
        payload = cloudpickle.dumps((f"Host {jax.process_index()} failed: {error}", None))
    payloads = _all_gather_bytes(payload)
    if local_error:
        raise local_error

    results = []
    for payload in payloads:
        error_message, result = cloudpickle.loads(payload)
        if error_message:
            raise UserError(error_message)
        results.append(result)
    return results


def _all_gather_bytes(payload: bytes) -> list[bytes]:
    """Returns every host's payload, padded at its end, where unpickling ignores it."""
    wait_for_background_work()
    with explaining_device_failures():
        lengths = multihost_utils.process_allgather(np.int32(len(payload)))
        padded_length = bucket(int(lengths.max()), least=1024)  # each new length compiles again
        padded = np.frombuffer(payload.ljust(padded_length), np.uint8)
        payloads = multihost_utils.process_allgather(padded)
    return [array.tobytes() for array in payloads]


def on_first(compute: Callable[[], Result]) -> Result:
    """Calls `compute` on the first host alone, and returns its result on every host."""
    results = gather(lambda: compute() if is_first() else None)
    return cast(Result, results[0])


def _shares(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Cuts `items` into a consecutive share for each host. The last may be smaller or empty."""
    size = math.ceil(len(items) / count())
    return [items[host * size : (host + 1) * size] for host in range(count())]


def local_share(items: Sequence[Item]) -> Sequence[Item]:
    """Returns the share of `items` that `in_shares` gives to this host."""
    return _shares(items)[jax.process_index()]


def in_shares(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
) -> list[tuple[Sequence[Item], Result]]:
    """Has each host call `work` on a consecutive share of `items`.

    Returns, on every host, each share that is not empty, with its result.
    """
    local_items = local_share(items)
    results = gather(lambda: work(local_items) if len(local_items) > 0 else None)
    return [
        (share, cast(Result, result))
        for share, result in zip(_shares(items), results, strict=True)
        if len(share) > 0
    ]


def map_batches(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """Returns a result for each item, on every host. Each host gives `work` its share at once."""
    results = []
    for _, share_results in in_shares(items, work):
        results.extend(share_results)
    return results


def map_items(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns `work(item)` for each item, on every host. Each host computes its own share."""
    return map_batches(lambda share: [work(item) for item in share], items)
