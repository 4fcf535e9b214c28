"""Lays out a mesh's devices so that its busiest axes get the fastest links."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils

from tunix_like.errors import require


def arrange(devices: Sequence[Any], sizes: Sequence[int]) -> np.ndarray:
    """All of a job's devices, as an array of shape `sizes`, which are those of data, fsdp, expert and tp.

    Devices with the same `slice_index` have fast links between them: they are a TPU slice, or the GPUs of one host or
    NVLink domain. The slower network between slices goes to `data` first, then to `fsdp` and `expert`.
    """
    require(
        math.prod(sizes) == len(devices),
        f"A mesh of sizes {tuple(sizes)} needs {math.prod(sizes)} devices, and there are {len(devices)}.",
    )
    slice_sizes = list(
        collections.Counter(getattr(device, "slice_index", 0) for device in devices).values()
    )
    platform = devices[0].platform
    if len(slice_sizes) > 1 and platform == "tpu":
        return _across_tpu_slices(devices, sizes, slice_sizes)
    if len(slice_sizes) > 1 and platform == "gpu":
        return _across_gpu_hosts(devices, sizes)
    return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)


def _across_tpu_slices(
    devices: Sequence[Any], sizes: Sequence[int], slice_sizes: list[int]
) -> np.ndarray:
    require(
        len(set(slice_sizes)) == 1,
        f"The TPU slices have {slice_sizes} devices, but a mesh needs slices of one size.",
    )
    _require_tp_within_slices(sizes, slice_sizes)
    slices_left = len(slice_sizes)
    between_slices = []
    for size in sizes:
        between_slices.append(math.gcd(size, slices_left))
        slices_left //= between_slices[-1]
    within_slice = [size // between for size, between in zip(sizes, between_slices, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within_slice, between_slices, devices, allow_split_physical_axes=True
    )


def _across_gpu_hosts(devices: Sequence[Any], sizes: Sequence[int]) -> np.ndarray:
    # Ids follow the processes, which a launcher may have dealt out to the hosts in turn.
    by_host = sorted(devices, key=lambda device: (device.slice_index, device.id))
    return np.array(by_host).reshape(sizes)


def _require_tp_within_slices(sizes: Sequence[int], slice_sizes: list[int]) -> None:
    tp, largest = sizes[-1], math.gcd(*slice_sizes)
    require(
        largest % tp == 0,
        f"tp is {tp}, but it must stay within a TPU slice, since every layer waits for its exchanges. "
        f"Give a tp that divides {largest}, and put the rest of the devices on data or fsdp.",
    )
