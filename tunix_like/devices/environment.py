"""Sets defaults for JAX's environment variables.

JAX reads them once, when it first looks for devices, so they are set when the package is imported.
A variable that the user has set is never changed.
"""

import os
from pathlib import Path

# The share of a GPU's memory that JAX takes. CUDA's context, its libraries and NCCL need the rest.
GPU_POOL_SHARE = 0.92
MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
ALLOCATOR_VARIABLES = (
    *MEMORY_FRACTION_VARIABLES,
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)
# JAX looks for the same files. The last is a GPU under WSL.
NVIDIA_DEVICE_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


def has_nvidia_gpu() -> bool:
    """Returns whether this machine has an NVIDIA GPU, without starting JAX."""
    return any(Path(path).exists() for path in NVIDIA_DEVICE_FILES)


def set_defaults() -> None:
    """Lets JAX use most of a GPU's memory, unless the user has configured its allocator."""
    if not has_nvidia_gpu():
        # A dry run needs JAX's CUDA plugin, which would refuse to load without cuDNN and cuBLAS.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    elif not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        # JAX refuses to start if both names of this setting are set. We use the older name,
        # because that is the one which users may still set after importing us.
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_POOL_SHARE)


def gpu_pool_share() -> float:
    """Returns the share of a GPU's memory that JAX would take in the present environment."""
    for name in MEMORY_FRACTION_VARIABLES:
        if os.environ.get(name):
            return float(os.environ[name])
    return GPU_POOL_SHARE
