"""Several processes that run one job, joined by `jax.distributed`.

Every host runs the same loop on the same batches, so all agree on each shape and decision. Work on the host itself,
such as reading and scoring, is shared out, and its results are exchanged.
"""

import contextvars
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np
from jax._src import clusters
from jax._src.clusters import cloud_tpu_cluster
from jax.experimental import multihost_utils

from tunix_like.errors import UserError, explaining_device_failures, require
from tunix_like.shapes import bucket

Item = TypeVar("Item")
Result = TypeVar("Result")

_in_background: contextvars.ContextVar[Future[Any] | None] = contextvars.ContextVar(
    "in background", default=None
)

SECONDS_TO_FIND_COORDINATOR = 300


def initialize(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the job's other processes, before any other use of JAX. On TPU VMs and under Slurm, `load` does it."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    require(
        all(given) or not any(given), "Give coordinator, num_processes and process_id together."
    )
    if jax.distributed.is_initialized():
        return
    # JAX's own call can't be tried blindly: it fails on a lone machine, and in Colab.
    if any(given) or (
        clusters.SlurmCluster.is_env_present() and clusters.SlurmCluster.get_process_count() > 1
    ):
        jax.distributed.initialize(
            coordinator, num_processes, process_id, local_device_ids=_slurm_gpus()
        )
    elif clusters.GkeTpuCluster.is_env_present():
        _join_listed_tpu_hosts()
    elif _tpu_vm_count() > 1:
        jax.distributed.initialize()


def _slurm_gpus() -> list[int] | None:
    """The visible GPUs that this Slurm task should use. To JAX, an empty list means all, and None its own choice.

    That choice is one GPU for each task, however many the task was given.
    """
    launched_by_srun = (
        clusters.SlurmCluster.is_env_present() and not clusters.OmpiCluster.is_env_present()
    )
    if not launched_by_srun or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks_per_node = _slurm_tasks_per_node()
    if max(tasks_per_node) == 1:
        return []

    is_uniform = len(set(tasks_per_node)) == 1
    tasks = tasks_per_node[0 if is_uniform else int(os.environ["SLURM_NODEID"])]
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", tasks))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else on_node
    # With --gpus-per-task or --gpu-bind, a task sees only GPUs that are its own.
    if visible < max(tasks, on_node) or os.environ.get("SLURM_GPUS_PER_TASK") == str(visible):
        return []

    # Every process needs the same number of devices.
    share = visible // tasks if is_uniform and visible % tasks == 0 else 1
    first = int(os.environ["SLURM_LOCALID"]) * share
    return list(range(first, first + share))


def _slurm_tasks_per_node() -> list[int]:
    """The number of tasks on each node. Slurm writes [4, 4, 4, 2] as "4(x3),2"."""
    if (
        "SLURM_STEP_TASKS_PER_NODE" not in os.environ
    ):  # a container may be given only some of the variables
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        return [math.ceil(clusters.SlurmCluster.get_process_count() / node_count)] * node_count
    counts = []
    for tasks, nodes in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"]
    ):
        counts += [int(tasks)] * int(nodes or 1)
    return counts


def _join_listed_tpu_hosts() -> None:
    """Joins the TPU hosts that the environment lists, as it does on GKE and in Colab.

    JAX asks the metadata server for each variable that is not set, even under TPU_SKIP_MDS_QUERY.
    """
    workers = clusters.GkeTpuCluster._get_worker_list_in_slice()
    slices = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
    if len(workers) * slices == 1:
        return
    if "TPU_SKIP_MDS_QUERY" not in os.environ:
        jax.distributed.initialize()
        return

    require(
        os.environ.get("TPU_WORKER_ID", "").isdigit(),
        f"This job has {len(workers) * slices} TPU hosts, but TPU_WORKER_ID does not say which one this is. "
        "Set it, or give coordinator, num_processes and process_id.",
    )
    slice_id = int(os.environ.get("MEGASCALE_SLICE_ID") or 0)
    process_id = slice_id * len(workers) + int(os.environ["TPU_WORKER_ID"])
    coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS")
    if not coordinator:
        first_host = (os.environ.get("MEGASCALE_COORDINATOR_ADDRESS") or workers[0]).partition(":")[
            0
        ]
        # A pod's name resolves only once the pod is up.
        clusters.GkeTpuCluster.wait_for_coordinator(first_host, SECONDS_TO_FIND_COORDINATOR)
        coordinator = f"{first_host}:{os.environ.get('JAX_COORDINATOR_PORT') or cloud_tpu_cluster.coordinator_port}"
    jax.distributed.initialize(coordinator, len(workers) * slices, process_id)


def _tpu_vm_count() -> int:
    """The number of TPU VMs in this job, by the metadata server. Only a TPU VM without TPU_SKIP_MDS_QUERY asks it."""
    try:
        present = clusters.GceTpuCluster.is_env_present()
    except OSError:  # a container that can't reach the server
        return 1
    return clusters.GceTpuCluster.get_process_count() if present else 1


def count() -> int:
    return jax.process_count()


def several() -> bool:
    return count() > 1


def is_first() -> bool:
    return jax.process_index() == 0


def launch_in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs work that launches programs on a thread of its own.

    Hosts must launch their programs in one order, so the caller's next exchange waits for the work to end.
    """
    worker = ThreadPoolExecutor(1, "launch")
    future = worker.submit(work)
    worker.shutdown(wait=False)
    _in_background.set(future)
    return future


def wait_for_earlier_programs() -> None:
    """Waits for what this thread launched in the background. Its result, or its failure, stays in its future."""
    if future := _in_background.get():
        wait([future])
        _in_background.set(None)


def gather(compute: Callable[[], Result]) -> list[Result]:
    """Every host's result, on every host. If one host fails, all do, so that none is left waiting."""
    if not several():
        return [compute()]
    failure: BaseException | None = None
    try:
        payload = cloudpickle.dumps((None, compute()))
    except (Exception, SystemExit) as error:
        failure, payload = (
            error,
            cloudpickle.dumps((f"Host {jax.process_index()} failed: {error}", None)),
        )
    wait_for_earlier_programs()
    with explaining_device_failures():
        size = bucket(
            int(multihost_utils.process_allgather(np.int32(len(payload))).max()), least=1024
        )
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


def _shares(items: Sequence[Item]) -> list[Sequence[Item]]:
    """A consecutive share for each host. The last ones may be smaller or empty."""
    size = math.ceil(len(items) / count())
    return [items[i * size : (i + 1) * size] for i in range(count())]


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    return _shares(items)[jax.process_index()]


def in_shares(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
) -> list[tuple[Sequence[Item], Result]]:
    """Each host works on a consecutive share of `items`. Gives each share that is not empty, with its result."""
    shares, own = _shares(items), own_share(items)
    results: list[Any] = gather(lambda: work(own) if len(own) else None)
    return [(share, result) for share, result in zip(shares, results, strict=True) if len(share)]


def map_batches(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """A result for each item, on every host. Each host gives `work` its whole share at once."""
    return [result for _, results in in_shares(items, work) for result in results]


def map_shared(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return map_batches(lambda share: [work(item) for item in share], items)
