"""What accelerators can do, for planning and for estimates.

The H100's rates were measured. The others are the makers' figures, with the memory's rate scaled as the H100's was.
"""

from dataclasses import dataclass
from typing import Any

GIB = 2**30


@dataclass(frozen=True)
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
    """Rates are for one device, in operations or bytes a second."""

    kind: str  # as it stands in `jax.Device.device_kind`
    memory_bytes: int
    half_flops: float  # of matrix products in bfloat16 or float16
    single_flops: float  # of matrix products in full float32
    bandwidth: float
    link_bandwidth: float  # in a collective among one host's GPUs, or within a TPU slice
    network_bandwidth: float = 12e9  # in a collective across hosts
    devices_per_host: int = 8
    architecture: Architecture | None = None  # a TPU has none


def _hopper(kind: str, memory_bytes: int, bandwidth: float) -> Chip:
    return Chip(
        kind=kind,
        memory_bytes=memory_bytes,
        half_flops=798e12,
        single_flops=60e12,
        bandwidth=bandwidth,
        link_bandwidth=370e9,
        network_bandwidth=45e9,
        architecture=Architecture((9, 0), 132, 233472, 2048, 50 * 2**20, 1.98),
    )


def _ampere(memory_bytes: int, bandwidth: float) -> Chip:
    return Chip(
        kind="A100",
        memory_bytes=memory_bytes,
        half_flops=280e12,
        single_flops=19e12,
        bandwidth=bandwidth,
        link_bandwidth=230e9,
        architecture=Architecture((8, 0), 108, 167936, 2048, 40 * 2**20, 1.41),
    )


def _tpu(kind: str, gib: float, flops: float, bandwidth: float, link_bandwidth: float) -> Chip:
    return Chip(
        kind=kind,
        memory_bytes=int(gib * GIB),
        half_flops=flops,
        single_flops=flops / 6,  # six passes in bfloat16
        bandwidth=bandwidth,
        link_bandwidth=link_bandwidth,
        network_bandwidth=link_bandwidth,  # the links of a slice go past its hosts
        devices_per_host=4,
    )


CHIPS = {
    "h100": _hopper("H100", 84942979072, 3.0e12),
    "h200": _hopper("H200", 150109880320, 4.3e12),
    "a100": _ampere(42331013120, 1.39e12),
    "a100-80gb": _ampere(84974239744, 1.82e12),
    "l4": Chip(
        kind="L4",
        memory_bytes=23583784960,
        half_flops=121e12,
        single_flops=30e12,
        bandwidth=270e9,
        link_bandwidth=12e9,
        architecture=Architecture((8, 9), 58, 102400, 1536, 48 * 2**20, 2.04),
    ),
    "t4": Chip(
        kind="T4",
        memory_bytes=15828320256,
        half_flops=65e12,
        single_flops=8e12,
        bandwidth=285e9,
        link_bandwidth=6e9,
        devices_per_host=4,
        architecture=Architecture((7, 5), 40, 65536, 1024, 4 * 2**20, 1.59),
    ),
    "v4": _tpu("TPU v4", 30.75, 275e12, 1.08e12, 90e9),
    "v5e": _tpu("TPU v5 lite", 15.75, 197e12, 735e9, 90e9),
    "v5p": _tpu("TPU v5", 95.0, 459e12, 2.48e12, 180e9),
    "v6e": _tpu("TPU v6 lite", 31.25, 918e12, 1.47e12, 180e9),
}


def identify(device: Any) -> Chip | None:
    """The chip that a JAX device is, if it is one of those above."""
    kind = device.device_kind
    if device.platform == "tpu":
        return next((chip for chip in CHIPS.values() if chip.kind == kind), None)
    words = kind.replace("-", " ").split()
    if "A100" in words and "80GB" in words:
        return CHIPS["a100-80gb"]
    return next((chip for chip in CHIPS.values() if chip.kind in words), None)


def compute_capability(device: Any) -> float:
    """Returns 8.0 for an A100 and so on, and 0 for any device that is not an NVIDIA GPU."""
    if device.platform != "gpu" or "rocm" in device.client.platform_version.lower():
        return 0.0
    return float(device.compute_capability)
