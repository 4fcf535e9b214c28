import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import tunix_like as tl
from tunix_like.devices import topology

pytestmark = pytest.mark.smoke


@dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple[int, int, int] = (0, 0, 0)
    core_on_chip: int = 0


def tpus(slices, shape=(4, 4, 1), kind="TPU v5 lite"):
    places = itertools.product(range(slices), np.ndindex(shape))
    return [Device(i, "tpu", kind, index, coords) for i, (index, coords) in enumerate(places)]


def gpus(host_of_each):
    return [Device(i, "gpu", "NVIDIA H100", host) for i, host in enumerate(host_of_each)]


def axes_across_slices(devices, sizes):
    mesh = topology.arrange(devices, sizes)
    assert mesh.shape == sizes and set(mesh.flat) == set(devices)
    slices = np.vectorize(lambda device: device.slice_index)(mesh)
    return [
        name
        for axis, name in enumerate(["data", "fsdp", "expert", "tp"])
        if np.diff(slices, axis=axis).any()
    ]


@pytest.mark.parametrize(
    "chips", [{}, {"kind": "TPU v6 lite"}, {"kind": "TPU v4", "shape": (2, 2, 4)}], ids=str
)
@pytest.mark.parametrize(
    ("slices", "sizes", "across"),
    [
        (1, (1, 8, 1, 2), []),
        (2, (2, 4, 1, 4), ["data"]),
        (2, (4, 8, 1, 1), ["data"]),
        (2, (1, 32, 1, 1), ["fsdp"]),
        (3, (2, 6, 1, 4), ["fsdp"]),
        (4, (2, 8, 2, 2), ["data", "fsdp"]),
        (2, (1, 1, 4, 8), ["expert"]),
    ],
)
def test_the_network_between_tpu_slices_goes_to_the_outermost_axes(chips, slices, sizes, across):
    assert axes_across_slices(tpus(slices, **chips), sizes) == across


@pytest.mark.parametrize(
    "hosts", [[0] * 8 + [1] * 8, [0, 1] * 8], ids=["in blocks", "dealt in turn"]
)
@pytest.mark.parametrize(
    ("sizes", "across"),
    [((1, 2, 1, 8), ["fsdp"]), ((2, 4, 1, 2), ["data"]), ((1, 16, 1, 1), ["fsdp"])],
)
def test_tp_stays_within_a_gpu_host(hosts, sizes, across):
    assert axes_across_slices(gpus(hosts), sizes) == across


def test_gpu_hosts_may_differ_in_size():
    assert axes_across_slices(gpus([0] * 8 + [1] * 4), (1, 3, 1, 4)) == ["fsdp"]


@pytest.mark.parametrize(
    ("devices", "sizes", "message"),
    [
        (tpus(2), (1, 1, 1, 32), "tp is 32, but it must stay within a TPU slice.*divides 16"),
        (tpus(3), (1, 16, 1, 3), "tp is 3, .*divides 16"),
        (tpus(2)[:24], (1, 24, 1, 1), r"slices have \[16, 8\] devices"),
        (tpus(2), (1, 16, 1, 1), "needs 16 devices, and there are 32"),
    ],
)
def test_sizes_that_cannot_be_laid_out_are_refused(devices, sizes, message):
    with pytest.raises(tl.UserError, match=message):
        topology.arrange(devices, sizes)


def test_cpu_devices_keep_their_order():
    assert list(topology.arrange(jax.devices("cpu"), (2, 2, 1, 2)).flat) == jax.devices("cpu")
