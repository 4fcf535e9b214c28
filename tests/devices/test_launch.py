"""JAX's own detection runs on fake environments.

Its network calls are mocks, so nothing is sent or listened for.
"""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src import distributed
from jax._src.clusters import cloud_tpu_cluster, cluster

import tunix_like as tl
from tunix_like.devices import hosts, startup

pytestmark = pytest.mark.smoke

LAUNCHER_VARIABLES = (
    "SLURM_",
    "TPU_",
    "MEGASCALE_",
    "OMPI_",
    "KUBERNETES_",
    "CUDA_",
    "JAX_COORD",
    "JAX_LOCAL",
)
EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture
def metadata(monkeypatch):
    """The metadata server, which refuses unless a test says otherwise."""
    server = mock.Mock(side_effect=ConnectionError("refused"))
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", server)
    return server


@pytest.fixture
def launch(monkeypatch, metadata):
    """Initializes in an environment. Returns what JAX would connect with, or None if alone."""
    for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
        monkeypatch.delenv(name)
    state, config = distributed.State(), mock.MagicMock()
    monkeypatch.setattr(distributed, "_jax", mock.MagicMock())
    monkeypatch.setattr(distributed, "config", config)
    monkeypatch.setattr(jax.distributed, "initialize", state.initialize)
    monkeypatch.setattr(cloud_tpu_cluster.BaseTpuCluster, "wait_for_coordinator", mock.Mock())

    def run(environment, *arguments, tpu=False):
        for module in (cloud_tpu_cluster, cluster):
            monkeypatch.setattr(module, "running_in_cloud_tpu_vm", tpu)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        hosts.initialize(*arguments)
        if state.client is None:
            return None
        settings = dict(call.args for call in config.update.call_args_list)
        place = state.coordinator_address, state.num_processes, state.process_id
        return SimpleNamespace(place=place, gpus=settings.get("jax_cuda_visible_devices", "all"))

    return run


def slurm(tasks, per_node, local_id=0, **more):
    """The environment of the job's last task, on the second of two nodes."""
    return {
        "SLURM_JOB_ID": 1,
        "SLURM_STEP_NODELIST": "node[01-02]",
        "SLURM_STEP_NUM_NODES": 2,
        "SLURM_NTASKS": tasks,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_PROCID": tasks - 1,
        "SLURM_NODEID": 1,
        "SLURM_LOCALID": local_id,
    } | more


SLURM_JOBS = {
    "a task a node": (slurm(2, "1(x2)", CUDA_VISIBLE_DEVICES=EIGHT_GPUS), "all"),
    "a task a node, with no GPUs listed": (slurm(2, "1(x2)"), "all"),
    "a task a GPU": (slurm(16, "8(x2)", 7, CUDA_VISIBLE_DEVICES=EIGHT_GPUS), "7"),
    "a task a GPU, with no GPUs listed": (slurm(16, "8(x2)", 7), "7"),
    "a task bound to its GPU": (slurm(16, "8(x2)", 7, CUDA_VISIBLE_DEVICES="0"), "all"),
    "a GPU a task, unbound": (
        slurm(16, "8(x2)", 7, CUDA_VISIBLE_DEVICES=EIGHT_GPUS, SLURM_GPUS_PER_TASK=1),
        "7",
    ),
    "a task given four": (
        slurm(4, "2(x2)", 1, CUDA_VISIBLE_DEVICES="0,1,2,3", SLURM_GPUS_PER_TASK=4),
        "all",
    ),
    "a task bound to four": (
        slurm(4, "2(x2)", 1, CUDA_VISIBLE_DEVICES="4,5,6,7", SLURM_GPUS_ON_NODE=8),
        "all",
    ),
    "two tasks that share eight": (
        slurm(4, "2(x2)", 1, CUDA_VISIBLE_DEVICES=EIGHT_GPUS),
        "4,5,6,7",
    ),
    "a half-filled last node": (slurm(12, "8,4", 3, CUDA_VISIBLE_DEVICES=EIGHT_GPUS), "3"),
    "a last node with one task": (slurm(9, "8,1", CUDA_VISIBLE_DEVICES=EIGHT_GPUS), "0"),
    "the user's own choice": (slurm(2, "1(x2)", JAX_LOCAL_DEVICE_IDS="2,3"), "2,3"),
}


@pytest.mark.parametrize("job", SLURM_JOBS)
def test_a_slurm_task_uses_the_gpus_that_are_its_own(launch, job):
    environment, gpus = SLURM_JOBS[job]
    joined, tasks = launch(environment), environment["SLURM_NTASKS"]
    assert joined.gpus == gpus
    assert joined.place == ("node01:61441", tasks, tasks - 1)


@pytest.mark.parametrize(("tasks", "local_id", "gpus"), [(2, 0, "all"), (16, 7, "7")])
def test_tasks_are_taken_to_be_spread_evenly_where_slurm_does_not_list_them(
    launch, tasks, local_id, gpus
):
    environment = slurm(tasks, None, local_id)
    del environment["SLURM_STEP_TASKS_PER_NODE"], environment["SLURM_NODEID"]
    assert launch(environment).gpus == gpus


def test_a_given_coordinator_under_slurm_keeps_the_nodes_gpus(launch):
    joined = launch(slurm(2, "1(x2)"), "first:1234", 2, 1)
    assert (joined.place, joined.gpus) == (("first:1234", 2, 1), "all")


def test_mpirun_inside_a_slurm_job_goes_by_its_own_ranks(launch):
    mpi = {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://first:1", "OMPI_COMM_WORLD_LOCAL_RANK": 3}
    assert launch(slurm(2, "1(x2)") | mpi, "first:1234", 16, 11).gpus == "3"


@pytest.mark.parametrize("environment", [{}, slurm(1, "1")], ids=["no launcher", "one Slurm task"])
def test_a_lone_process_joins_nothing(launch, metadata, environment):
    assert launch(environment) is None
    metadata.assert_not_called()


@pytest.mark.parametrize(
    "environment",
    [
        {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_SKIP_MDS_QUERY": 1},
        {"TPU_WORKER_HOSTNAMES": "localhost"},
        {"TPU_PROCESS_ADDRESSES": "local", "TPU_SKIP_MDS_QUERY": 1},
        {"TPU_SKIP_MDS_QUERY": 1},
    ],
    ids=str,
)
def test_loading_on_one_tpu_host_does_not_ask_the_metadata_server(
    launch, metadata, folder, environment
):
    assert launch(environment, tpu=True) is None
    startup.prepare.cache_clear()
    tl.load(folder, mesh={"fsdp": 1})
    metadata.assert_not_called()


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1}, ("a:8482", 2, 1)),
        (
            {"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_WORKER_ID": 0, "JAX_COORDINATOR_PORT": 7},
            ("a:7", 2, 0),
        ),
        (
            {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1, "JAX_COORDINATOR_ADDRESS": "c:9"},
            ("c:9", 2, 1),
        ),
        (
            {
                "TPU_WORKER_HOSTNAMES": "e,f",
                "TPU_WORKER_ID": 1,
                "MEGASCALE_NUM_SLICES": 3,
                "MEGASCALE_SLICE_ID": 2,
                "MEGASCALE_COORDINATOR_ADDRESS": "a:8080",
            },
            ("a:8482", 6, 5),
        ),
    ],
)
def test_listed_tpu_hosts_join_without_the_metadata_server(launch, metadata, environment, place):
    assert launch(environment | {"TPU_SKIP_MDS_QUERY": "true"}, tpu=True).place == place
    metadata.assert_not_called()


def test_a_listed_tpu_host_must_know_its_place(launch):
    with pytest.raises(tl.UserError, match="2 TPU hosts, but TPU_WORKER_ID"):
        launch({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": 1}, tpu=True)


def test_tpu_vms_find_each_other_by_their_metadata(launch, metadata):
    attributes = {"agent-worker-number": "1", "worker-network-endpoints": "a,b", "tpu-env": ""}
    metadata.side_effect = lambda key: (attributes[key], 200)
    assert launch({}, tpu=True).place == ("a:8482", 2, 1)


def test_a_tpu_vm_that_cannot_reach_its_metadata_runs_alone(launch, metadata):
    assert launch({}, tpu=True) is None
    metadata.assert_called_once()
