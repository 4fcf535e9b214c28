"""Defaults for JAX's environment variables. They are set on import, before JAX first looks for devices."""

import os
from pathlib import Path

# The share of a GPU that JAX takes for its pool. CUDA's context, its libraries and NCCL need the rest.
GPU_POOL_SHARE = 0.92
ALLOCATOR_VARIABLES = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
# JAX looks for the same files. The last is a GPU under WSL.
NVIDIA_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


def has_nvidia_gpu() -> bool:
    return any(Path(path).exists() for path in NVIDIA_DEVICE_FILES)


def set_defaults() -> None:
    """Lets JAX use most of a GPU, unless the user has configured its allocator."""
    if not has_nvidia_gpu():
        # A dry run needs JAX's CUDA plugin, which would refuse to load without cuDNN and cuBLAS.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    elif not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        # This is the older of two names. JAX refuses to start if both are set, and this is the one that users set.
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_POOL_SHARE)


def gpu_pool_share() -> float:
    """The share of a GPU that JAX would take under the present environment."""
    given = [os.environ[name] for name in ALLOCATOR_VARIABLES[:2] if os.environ.get(name)]
    return float(given[0]) if given else GPU_POOL_SHARE
