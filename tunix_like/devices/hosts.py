"""Several processes that run one job, joined by `jax.distributed`.

Every host runs the same loop on the same batches, so all agree on each shape and decision. Work on the host itself,
such as reading and scoring, is shared out, and its results are exchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np
from jax._src import clusters
from jax.experimental import multihost_utils

from tunix_like.errors import UserError, require
from tunix_like.shapes import bucket

Item = TypeVar("Item")
Result = TypeVar("Result")


def initialize(coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the job's other processes, before any other use of JAX. On TPU VMs and under Slurm, `load` does it."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    require(all(given) or not any(given), "Give coordinator, num_processes and process_id together.")
    if jax.distributed.is_initialized():
        return
    # JAX's own detectors. Its public call can't be tried blindly: it fails on a lone machine, and in Colab.
    detectors = clusters.SlurmCluster, clusters.GkeTpuCluster, clusters.GceTpuCluster
    if any(given) or any(cluster.is_env_present() and cluster.get_process_count() > 1 for cluster in detectors):
        jax.distributed.initialize(coordinator, num_processes, process_id)


def several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    return jax.process_index() == 0


def gather(compute: Callable[[], Result]) -> list[Result]:
    """Every host's result, on every host. If one host fails, all do, so that none is left waiting."""
    if not several():
        return [compute()]
    failure: Exception | None = None
    try:
        payload = cloudpickle.dumps((None, compute()))
    except Exception as error:
        failure, payload = error, cloudpickle.dumps((f"Host {jax.process_index()} failed: {error}", None))
    size = bucket(int(multihost_utils.process_allgather(np.int32(len(payload))).max()), least=1024)
    payloads = multihost_utils.process_allgather(np.frombuffer(payload.ljust(size), np.uint8))
    if failure:
        raise failure
    outcomes = [cloudpickle.loads(row.tobytes()) for row in payloads]
    for message, _ in outcomes:
        if message:
            raise UserError(message)
    return [result for _, result in outcomes]


def on_first(compute: Callable[[], Result]) -> Result:
    """Runs on the first host alone. The others wait for its result."""
    results: list[Any] = gather(lambda: compute() if is_first() else None)
    return results[0]


def in_shares(items: Sequence[Item], work: Callable[[Sequence[Item]], Result]) -> list[tuple[Sequence[Item], Result]]:
    """Each host works on a consecutive share of `items`. Gives each share that is not empty, with its result."""
    size = -(-len(items) // jax.process_count())
    shares = [items[i * size : (i + 1) * size] for i in range(jax.process_count())]
    results: list[Any] = gather(lambda: work(own) if len(own := shares[jax.process_index()]) else None)
    return [(share, result) for share, result in zip(shares, results, strict=True) if len(share)]


def map_shared(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [
        result for _, results in in_shares(items, lambda share: [work(item) for item in share]) for result in results
    ]
