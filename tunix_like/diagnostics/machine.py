"""Describes the software and the devices, and measures what a device can do."""

import collections
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tunix_like.devices import chips, cudnn_calls, environment
from tunix_like.kernels.matmul import einsum

PACKAGES = (
    "tunix-like",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "libtpu",
    "flax",
    "optax",
    "orbax-checkpoint",
    "transformers",
    "numpy",
)
ENVIRONMENT_VARIABLES = (
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "CUDA_VISIBLE_DEVICES",
    *environment.ALLOCATOR_VARIABLES,
)

# A time is the median of a few rounds, and each round launches several calls before it waits.
ROUNDS = 3
CALLS_PER_ROUND = 8


class Limits(NamedTuple):
    """The most that one device was measured to do.

    Attributes:
        flops: The floating-point operations in a second.
        bandwidth: The bytes that it reads from its memory in a second.
    """

    flops: float
    bandwidth: float


def describe() -> Iterator[str]:
    """Yields lines on the software, the devices and the environment variables that matter."""
    yield f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} CPU cores"
    yield _package_versions()
    yield from _describe_devices()
    for name in ENVIRONMENT_VARIABLES:
        if name in os.environ:
            yield f"{name}={os.environ[name]}"


def _package_versions() -> str:
    versions = {}
    for distribution in metadata.distributions():
        if distribution.name:
            name = distribution.name.lower().replace("_", "-")
            versions[name] = distribution.version
    return ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)


def _describe_devices() -> Iterator[str]:
    process_count = jax.process_count()
    processes = "processes" if process_count > 1 else "process"
    count_by_kind = collections.Counter(device.device_kind for device in jax.devices())
    for kind, count in count_by_kind.items():
        yield f"{count} x {kind}, in {process_count} {processes}"

    device = jax.local_devices()[0]
    if memory := device.memory_stats():
        yield f"JAX may use {memory['bytes_limit'] / chips.GIB:.1f} GiB of each device"
    if capability := chips.compute_capability(device):
        yield f"Compute capability {capability}, cuDNN {cudnn_calls.version()}"
    if device.platform != "cpu":
        yield " ".join(device.client.platform_version.split())  # It may span several lines.
    elif environment.has_nvidia_gpu():
        yield (
            "This machine has an NVIDIA GPU that JAX does not use. "
            "In a clone, run pip install '.[cuda]'."
        )


def measure_limits(dtype: DTypeLike) -> Limits:
    """Times a large matrix product, and one pass over a large array, on one device."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x: einsum("ij,kj->ik", x, x))
    flops = 2 * size**3 / _seconds_per_call(multiply, square)

    tall = jnp.tile(square, (8, 1))
    read = jax.jit(lambda x: x.max(1))
    bandwidth = tall.nbytes / _seconds_per_call(read, tall)
    return Limits(flops, bandwidth)


def _seconds_per_call(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    def time_round() -> float:
        began = time.perf_counter()
        jax.block_until_ready([function(x) for _ in range(CALLS_PER_ROUND)])
        return (time.perf_counter() - began) / CALLS_PER_ROUND

    time_round()  # The first round compiles the function.
    return statistics.median(time_round() for _ in range(ROUNDS))
