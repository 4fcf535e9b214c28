"""Lays out a mesh's devices so that its busiest axes get the fastest links."""

import collections
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils

from tunix_like.errors import require


def arrange(devices: Sequence[jax.Device], sizes: Sequence[int]) -> np.ndarray:
    """Returns all of a job's devices as an array of shape `sizes`: data, fsdp, expert and tp.

    Devices with the same `slice_index` have fast links between them: they are a TPU slice, or the
    GPUs of one host or NVLink domain. The slower network between slices goes to `data` first, then
    to `fsdp` and `expert`.
    """
    needed = math.prod(sizes)
    require(
        needed == len(devices),
        f"A mesh of sizes {tuple(sizes)} needs {needed} devices, and there are {len(devices)}.",
    )
    slice_indices = [getattr(device, "slice_index", 0) for device in devices]
    slice_sizes = list(collections.Counter(slice_indices).values())
    platform = devices[0].platform
    if len(slice_sizes) > 1 and platform == "tpu":
        return _across_tpu_slices(devices, sizes, slice_sizes)
    if len(slice_sizes) > 1 and platform == "gpu":
        return _across_gpu_hosts(devices, sizes)
    return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)


def _across_tpu_slices(
    devices: Sequence[jax.Device], sizes: Sequence[int], slice_sizes: list[int]
) -> np.ndarray:
    """Factors each axis into a part across slices and a part within one, outermost axis first."""
    require(
        len(set(slice_sizes)) == 1,
        f"The TPU slices have {slice_sizes} devices, but a mesh needs slices of one size.",
    )
    slice_size = slice_sizes[0]
    tp = sizes[-1]
    require(
        slice_size % tp == 0,
        f"tp is {tp}, but it must stay within a TPU slice, since every layer waits for its "
        f"exchanges. Give a tp that divides {slice_size}, and put the rest of the devices on data "
        "or fsdp.",
    )

    shape_across_slices = []
    shape_within_slice = []
    slices_left = len(slice_sizes)
    for size in sizes:
        slices_spanned = math.gcd(size, slices_left)
        shape_across_slices.append(slices_spanned)
        shape_within_slice.append(size // slices_spanned)
        slices_left //= slices_spanned
    return mesh_utils.create_hybrid_device_mesh(
        shape_within_slice, shape_across_slices, devices, allow_split_physical_axes=True
    )


def _across_gpu_hosts(devices: Sequence[jax.Device], sizes: Sequence[int]) -> np.ndarray:
    # Ids follow the processes, which a launcher may have dealt out to the hosts in turn.
    by_host = sorted(devices, key=lambda device: (device.slice_index, device.id))
    return np.array(by_host).reshape(sizes)
