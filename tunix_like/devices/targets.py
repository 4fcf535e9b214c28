"""The target of a dry run: devices that are not on this machine, but that XLA can compile for."""

import importlib.util
import os
import re
from dataclasses import dataclass

import jax
from jax.experimental import topologies

from tunix_like.devices import environment
from tunix_like.devices.chips import CHIPS, Chip
from tunix_like.errors import UserError, require

MAX_DEVICES = 64
# The topology of a TPU slice, by its number of chips.
SLICES_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}
SLICES_3D = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4"}
TPU_SLICES = {"v4": SLICES_3D, "v5p": SLICES_3D, "v5e": SLICES_2D, "v6e": SLICES_2D}
MISSING_EXTRA = (
    "A dry run for GPUs needs the dry-run extra, on Linux: "
    "in a clone, run pip install '.[dry-run]'."
)


@dataclass(frozen=True)
class Target:
    """A number of chips of one kind. `name` is a key of `CHIPS`."""

    name: str
    count: int

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Reads a name such as "h100", or a name and a count such as "h100:8"."""
        name, colon, count = str(text).strip().lower().partition(":")
        if name == "a100-40gb":
            name = "a100"
        require(
            name in CHIPS,
            f"Unknown device {name!r} for a dry run. Choose from {', '.join(CHIPS)}, as in h100:8.",
        )
        if not colon:
            count = "1"
        require(
            re.fullmatch("[0-9]+", count) and 1 <= int(count) <= MAX_DEVICES,
            f"A dry run takes from 1 to {MAX_DEVICES} devices, as in {name}:8, but got {text!r}.",
        )
        target = cls(name, int(count))
        target._require_possible_count()
        return target

    def _require_possible_count(self) -> None:
        if self.name in TPU_SLICES:
            slice_sizes = TPU_SLICES[self.name]
            listing = ", ".join(map(str, slice_sizes))
            require(
                self.count in slice_sizes,
                f"A {self.name} slice has {listing} chips, and not {self.count}.",
            )
        else:
            per_host = self.chip.devices_per_host
            require(
                self.count <= per_host or self.count % per_host == 0,
                f"A host has up to {per_host} {self.chip.kind}s, "
                f"so more than that must be a multiple of {per_host}.",
            )

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def pool_bytes(self) -> int:
        """The memory that JAX would be able to allocate on each device."""
        share = environment.gpu_pool_share() if self.chip.is_gpu else 1
        return int(share * self.chip.memory_bytes)

    def devices(self) -> list[jax.Device]:
        """Returns JAX devices that can be put in a mesh and compiled for, but that run nothing."""
        return self._gpus() if self.chip.is_gpu else self._tpus()

    def _gpus(self) -> list[jax.Device]:
        plugins = (importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
        require(any(plugins), MISSING_EXTRA)
        per_host = min(self.count, self.chip.devices_per_host)
        host_count = self.count // per_host
        try:
            topology = topologies.get_topology_desc(
                "dry run",
                "cuda",
                target_config=_gpu_target_config(self.chip),
                topology=f"1x{host_count}x{per_host}",
            )
        except RuntimeError as error:  # the plugin is there, but JAX could not load it
            raise UserError(f"JAX's CUDA plugin did not load ({error}). {MISSING_EXTRA}") from error
        return topology.devices

    def _tpus(self) -> list[jax.Device]:
        require(
            importlib.util.find_spec("libtpu"),
            "A dry run for TPUs needs libtpu: in a clone, run pip install '.[tpu]'.",
        )
        # libtpu would ask the cloud's metadata server which machine this is.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        topology_name = f"{self.name}:{TPU_SLICES[self.name][self.count]}"
        options = {"chips_per_host_bounds": (1, 1, 1)} if self.count == 1 else {}
        return topologies.get_topology_desc(topology_name, "tpu", **options).devices


def _gpu_target_config(chip: Chip) -> str:
    """Describes a GPU as XLA's `GpuTargetConfigProto`, in the text format."""
    gpu = chip.architecture
    assert gpu
    major, minor = gpu.compute_capability
    hopper_features = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    reserved_shared_memory = 1024 if major >= 8 else 0
    # XLA warns of any program that takes over 80% of this. It is for the dry run to say what fits.
    overstated_memory = 4 * chip.memory_bytes

    # Older releases of XLA refuse these fields, and newer ones need them.
    newer_fields = ""
    if jax.__version_info__ >= (0, 12):
        newer_fields = f"""
        name: "NVIDIA {chip.kind}"
        dnn_version: "9.24.0" runtime_version: "13.0.0" driver_version: "13.0.0"
        thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
        reserved_shared_memory_per_block: {reserved_shared_memory}
        max_blocks_per_multiprocessor: 32 mem_clock_ghz: 2.619"""

    return f"""
    gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} {hopper_features} }}
        core_count: {gpu.multiprocessors} fpus_per_core: 128 clock_rate_ghz: {gpu.gigahertz}
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {gpu.threads}
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_memory}
        shared_memory_per_block_optin: {gpu.shared_memory - reserved_shared_memory}
        l2_cache_size: {gpu.l2_bytes}
        device_memory_size: {overstated_memory} memory_bandwidth: {int(chip.bandwidth)}
        {newer_fields}
    }}
    platform_name: "CUDA" device_description_str: "{chip.kind}"
    dnn_version_info {{ major: 9 minor: 24 }} runtime_version {{ major: 13 minor: 0 }}"""
