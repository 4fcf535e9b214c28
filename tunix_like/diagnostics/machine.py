"""Describes the software and the devices, and measures what a device can do."""

import collections
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tunix_like.devices import chips, cudnn_calls, environment
from tunix_like.kernels.matmul import einsum

PACKAGES = (
    *("tunix-like", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("flax", "optax", "orbax-checkpoint", "transformers", "numpy"),
)
VARIABLES = (
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "CUDA_VISIBLE_DEVICES",
    *environment.ALLOCATOR_VARIABLES,
)


class Limits(NamedTuple):
    flops: float
    bandwidth: float


def describe() -> Iterator[str]:
    installed = {
        one.name.lower().replace("_", "-"): one.version
        for one in metadata.distributions()
        if one.name
    }
    yield f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} CPU cores"
    yield ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    device = jax.local_devices()[0]
    for kind, count in collections.Counter(one.device_kind for one in jax.devices()).items():
        yield f"{count} x {kind}, in {jax.process_count()} process{'es' if jax.process_count() > 1 else ''}"
    if memory := device.memory_stats():
        yield f"JAX may use {memory['bytes_limit'] / chips.GIB:.1f} GiB of each device"
    if capability := chips.compute_capability(device):
        yield f"Compute capability {capability}, cuDNN {cudnn_calls.version()}"
    if device.platform != "cpu":
        yield " ".join(device.client.platform_version.split())
    elif environment.has_nvidia_gpu():
        yield "This machine has an NVIDIA GPU that JAX does not use. In a clone, run pip install '.[cuda]'."
    yield from (f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ)


def measure_limits(dtype: Any) -> Limits:
    """The rates of a large matrix product, and of one pass over a large array, on one device."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = _seconds(jax.jit(lambda x: einsum("ij,kj->ik", x, x)), square)
    long = jnp.tile(square, (8, 1))
    return Limits(2 * size**3 / product, long.nbytes / _seconds(jax.jit(lambda x: x.max(1)), long))


def _seconds(run: Callable[[jax.Array], jax.Array], x: jax.Array, repeats: int = 8) -> float:
    def once() -> float:
        began = time.perf_counter()
        jax.block_until_ready([run(x) for _ in range(repeats)])
        return (time.perf_counter() - began) / repeats

    once()  # compiles
    return statistics.median(once() for _ in range(3))
