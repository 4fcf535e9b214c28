"""Sets up the process. `prepare` does what every job needs, and `configure_process` is opt-in.

A library should not change its caller's allocator, loggers or hooks unasked. So every change of
that kind belongs in `configure_process`, which only a program's entry point calls.
"""

import ctypes
import functools
import logging
import platform
import sys

import jax
from absl import logging as absl_logging
from jax._src import xla_bridge

from tunix_like.devices import compilation_cache, hosts

# Options of glibc's mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8

_is_process_configured = False


@functools.cache
def prepare() -> None:
    """Joins the job's other hosts, and turns on the compilation cache. It runs only once."""
    hosts.initialize()
    compilation_cache.enable()
    if _is_process_configured:
        _keep_freed_memory_on_cpu()


def configure_process() -> None:
    """Tunes the whole process for training. Call it first in a script, before loading a model.

    The command line always calls it. The library works without it, and never calls it itself,
    because these changes affect all code in the process and cannot be undone:

    - On a CPU, glibc's malloc keeps freed memory. Without that, about a fifth of a training step
      goes to faulting the same pages in again.
    - JAX's compilation cache writes each entry atomically, and several hosts agree on which
      entries to read. Without that, a job on several hosts has no compilation cache.
    - absl's log is silenced, and so are the tracebacks that asyncio prints after a failed
      checkpoint, which would bury the error that explains it.

    It does not make JAX look for devices, so `tl.initialize` may follow it. A second call does
    nothing.
    """
    global _is_process_configured
    if _is_process_configured:
        return
    _is_process_configured = True
    compilation_cache.replace_jax_cache_class()
    _silence_checkpoint_noise()
    # Asking for the platform would start JAX before the hosts have joined. If it has not started
    # yet, `prepare` takes this step.
    if xla_bridge.backends_are_initialized():
        _keep_freed_memory_on_cpu()


def _keep_freed_memory_on_cpu() -> None:
    """Stops malloc from returning large buffers to the kernel. On a CPU, XLA has no memory pool."""
    libc_name, _ = platform.libc_ver()
    if jax.default_backend() != "cpu" or libc_name != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)  # the heap does not shrink
    libc.mallopt(M_MMAP_MAX, 0)  # large buffers come from the heap too
    libc.mallopt(M_ARENA_MAX, 1)  # all threads share that heap


def _silence_checkpoint_noise() -> None:
    """Hides the reports that a failed save causes, one for each write that was still under way.

    They come when the garbage collector finds those writes, which may be long after the save.
    """
    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_a_failed_write)
    previous_hook = sys.unraisablehook

    def report_unless_loop_is_closed(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed":
            return
        previous_hook(unraisable)

    sys.unraisablehook = report_unless_loop_is_closed


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    return ".orbax-checkpoint-tmp" not in record.getMessage()
