"""Reads what Slurm, GKE or a TPU VM says about a job's processes, and joins them.

`jax.distributed.initialize` can't be tried blindly: it fails on a lone machine, and in Colab.
"""

import math
import os
import re

import jax
from jax._src import clusters
from jax._src.clusters import cloud_tpu_cluster

from tunix_like.errors import require

SECONDS_TO_FIND_COORDINATOR = 300


def join_detected_processes() -> None:
    """Initializes `jax.distributed` if the environment shows that the job has several processes."""
    slurm = clusters.SlurmCluster
    if slurm.is_env_present() and slurm.get_process_count() > 1:
        jax.distributed.initialize(local_device_ids=slurm_gpu_ids())
    elif clusters.GkeTpuCluster.is_env_present():
        _join_listed_tpu_hosts()
    elif _tpu_vm_count() > 1:
        jax.distributed.initialize()


def slurm_gpu_ids() -> list[int] | None:
    """Returns the `local_device_ids` of this Slurm task, among the GPUs that it can see.

    To JAX, an empty list means all of them, and None leaves the choice to it. Its own choice is one
    GPU for each task, however many the task was given.
    """
    if not clusters.SlurmCluster.is_env_present() or clusters.OmpiCluster.is_env_present():
        return None  # srun did not launch this process
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks_per_node = _slurm_tasks_per_node()
    if max(tasks_per_node) == 1:
        return []

    nodes_are_alike = len(set(tasks_per_node)) == 1
    node_index = 0 if nodes_are_alike else int(os.environ["SLURM_NODEID"])
    local_tasks = tasks_per_node[node_index]
    gpus_on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", local_tasks))
    listed_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible_gpus = len(listed_gpus.split(",")) if listed_gpus else gpus_on_node

    # With --gpus-per-task or --gpu-bind, a task sees only GPUs that are its own.
    sees_part_of_node = visible_gpus < max(local_tasks, gpus_on_node)
    if sees_part_of_node or os.environ.get("SLURM_GPUS_PER_TASK") == str(visible_gpus):
        return []

    # Every process needs the same number of devices.
    divides_evenly = nodes_are_alike and visible_gpus % local_tasks == 0
    gpus_per_task = visible_gpus // local_tasks if divides_evenly else 1
    first_gpu = int(os.environ["SLURM_LOCALID"]) * gpus_per_task
    return list(range(first_gpu, first_gpu + gpus_per_task))


def _slurm_tasks_per_node() -> list[int]:
    """Returns the number of tasks on each node. Slurm writes [4, 4, 4, 2] as "4(x3),2"."""
    listing = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    if listing is None:  # a container may be given only some of the variables
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        return [math.ceil(clusters.SlurmCluster.get_process_count() / node_count)] * node_count
    counts = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listing):
        counts += [int(tasks)] * int(repeats or 1)
    return counts


def _join_listed_tpu_hosts() -> None:
    """Joins the TPU hosts that the environment lists, as it does on GKE and in Colab."""
    hosts_in_slice = clusters.GkeTpuCluster._get_worker_list_in_slice()
    slice_count = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
    host_count = len(hosts_in_slice) * slice_count
    if host_count == 1:
        return
    if "TPU_SKIP_MDS_QUERY" not in os.environ:
        jax.distributed.initialize()
        return

    # JAX asks the metadata server for each argument that it lacks, even under TPU_SKIP_MDS_QUERY.
    require(
        os.environ.get("TPU_WORKER_ID", "").isdigit(),
        f"This job has {host_count} TPU hosts, but TPU_WORKER_ID does not say which one this is. "
        "Set it, or give coordinator, num_processes and process_id.",
    )
    slice_id = int(os.environ.get("MEGASCALE_SLICE_ID") or 0)
    process_id = slice_id * len(hosts_in_slice) + int(os.environ["TPU_WORKER_ID"])
    jax.distributed.initialize(_find_tpu_coordinator(hosts_in_slice), host_count, process_id)


def _find_tpu_coordinator(hosts_in_slice: list[str]) -> str:
    """Returns the coordinator's address: the one that the user set, or else the first host's."""
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return address
    first_address = os.environ.get("MEGASCALE_COORDINATOR_ADDRESS") or hosts_in_slice[0]
    hostname = first_address.partition(":")[0]
    # A pod's name resolves only once the pod is up.
    clusters.GkeTpuCluster.wait_for_coordinator(hostname, SECONDS_TO_FIND_COORDINATOR)
    port = os.environ.get("JAX_COORDINATOR_PORT") or cloud_tpu_cluster.coordinator_port
    return f"{hostname}:{port}"


def _tpu_vm_count() -> int:
    """Returns the number of TPU VMs in this job, or 1 on any other machine.

    Only a TPU VM without TPU_SKIP_MDS_QUERY asks the metadata server for it.
    """
    try:
        is_tpu_vm = clusters.GceTpuCluster.is_env_present()
    except OSError:  # a container that can't reach the server
        return 1
    return clusters.GceTpuCluster.get_process_count() if is_tpu_vm else 1
