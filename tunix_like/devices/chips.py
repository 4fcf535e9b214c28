"""The memory, speed and bandwidth of accelerators, for planning and for estimates.

The H100's rates were measured. The others are the makers' figures, with the memory's bandwidth
scaled as the H100's was.
"""

from dataclasses import dataclass

import jax
from jax.sharding import AbstractDevice

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What XLA must know of an NVIDIA GPU to compile for it."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes in one multiprocessor
    threads: int  # in one multiprocessor
    l2_bytes: int
    gigahertz: float


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A kind of accelerator. Rates are for one device, in operations or bytes a second.

    Attributes:
        kind: Its name as it stands in `jax.Device.device_kind`.
        memory_bytes: The size of its memory.
        half_flops: The rate of matrix products in bfloat16 or float16.
        single_flops: The rate of matrix products in full float32.
        bandwidth: The rate at which it reads its own memory.
        link_bandwidth: The rate of a collective among one host's GPUs, or within a TPU slice.
        network_bandwidth: The rate of a collective across hosts.
        devices_per_host: The most devices that one host has.
        architecture: The details of a GPU. A TPU has none.
    """

    kind: str
    memory_bytes: int
    half_flops: float
    single_flops: float
    bandwidth: float
    link_bandwidth: float
    network_bandwidth: float = 12e9
    devices_per_host: int = 8
    architecture: Architecture | None = None

    @property
    def is_gpu(self) -> bool:
        return self.architecture is not None


def _hopper(kind: str, *, memory_bytes: int, bandwidth: float) -> Chip:
    return Chip(
        kind=kind,
        memory_bytes=memory_bytes,
        half_flops=798e12,
        single_flops=60e12,
        bandwidth=bandwidth,
        link_bandwidth=370e9,
        network_bandwidth=45e9,
        architecture=Architecture(
            compute_capability=(9, 0),
            multiprocessors=132,
            shared_memory=233472,
            threads=2048,
            l2_bytes=50 * MIB,
            gigahertz=1.98,
        ),
    )


def _a100(*, memory_bytes: int, bandwidth: float) -> Chip:
    return Chip(
        kind="A100",
        memory_bytes=memory_bytes,
        half_flops=280e12,
        single_flops=19e12,
        bandwidth=bandwidth,
        link_bandwidth=230e9,
        architecture=Architecture(
            compute_capability=(8, 0),
            multiprocessors=108,
            shared_memory=167936,
            threads=2048,
            l2_bytes=40 * MIB,
            gigahertz=1.41,
        ),
    )


def _tpu(kind: str, *, gib: float, flops: float, bandwidth: float, link_bandwidth: float) -> Chip:
    return Chip(
        kind=kind,
        memory_bytes=int(gib * GIB),
        half_flops=flops,
        single_flops=flops / 6,  # a float32 product takes six passes in bfloat16
        bandwidth=bandwidth,
        link_bandwidth=link_bandwidth,
        network_bandwidth=link_bandwidth,  # a slice's links also join its hosts
        devices_per_host=4,
    )


CHIPS = {
    "h100": _hopper("H100", memory_bytes=84942979072, bandwidth=3.0e12),
    "h200": _hopper("H200", memory_bytes=150109880320, bandwidth=4.3e12),
    "a100": _a100(memory_bytes=42331013120, bandwidth=1.39e12),
    "a100-80gb": _a100(memory_bytes=84974239744, bandwidth=1.82e12),
    "l4": Chip(
        kind="L4",
        memory_bytes=23583784960,
        half_flops=121e12,
        single_flops=30e12,
        bandwidth=270e9,
        link_bandwidth=12e9,
        architecture=Architecture(
            compute_capability=(8, 9),
            multiprocessors=58,
            shared_memory=102400,
            threads=1536,
            l2_bytes=48 * MIB,
            gigahertz=2.04,
        ),
    ),
    "t4": Chip(
        kind="T4",
        memory_bytes=15828320256,
        half_flops=65e12,
        single_flops=8e12,
        bandwidth=285e9,
        link_bandwidth=6e9,
        devices_per_host=4,
        architecture=Architecture(
            compute_capability=(7, 5),
            multiprocessors=40,
            shared_memory=65536,
            threads=1024,
            l2_bytes=4 * MIB,
            gigahertz=1.59,
        ),
    ),
    "v4": _tpu("TPU v4", gib=30.75, flops=275e12, bandwidth=1.08e12, link_bandwidth=90e9),
    "v5e": _tpu("TPU v5 lite", gib=15.75, flops=197e12, bandwidth=735e9, link_bandwidth=90e9),
    "v5p": _tpu("TPU v5", gib=95.0, flops=459e12, bandwidth=2.48e12, link_bandwidth=180e9),
    "v6e": _tpu("TPU v6 lite", gib=31.25, flops=918e12, bandwidth=1.47e12, link_bandwidth=180e9),
}


def identify(device: jax.Device | AbstractDevice) -> Chip | None:
    """Returns the entry of `CHIPS` for a JAX device, or None if it has none."""
    kind = device.device_kind
    if device.platform == "tpu":
        return next((chip for chip in CHIPS.values() if chip.kind == kind), None)
    words = kind.replace("-", " ").split()  # a GPU's kind is like "NVIDIA A100-SXM4-80GB"
    if "A100" in words and "80GB" in words:
        return CHIPS["a100-80gb"]
    return next((chip for chip in CHIPS.values() if chip.kind in words), None)


def compute_capability(device: jax.Device) -> float:
    """Returns 8.0 for an A100 and so on, and 0 for any device that is not an NVIDIA GPU."""
    if device.platform != "gpu" or "rocm" in device.client.platform_version.lower():
        return 0.0
    return float(device.compute_capability)
