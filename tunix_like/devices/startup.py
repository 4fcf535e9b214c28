"""Sets up the process before the first model loads."""

import ctypes
import functools
import platform

import jax

from tunix_like.devices import compilation_cache, hosts


@functools.cache
def prepare() -> None:
    """Sets up the process, once, before the first model loads."""
    hosts.initialize()
    compilation_cache.enable()
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()


def _keep_freed_memory() -> None:
    """XLA's CPU back end has no pool of its own. Left alone, malloc returns each large buffer to the kernel, and a
    fifth of a step goes to faulting the pages in again."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
    for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
        ctypes.CDLL(None).mallopt(option, value)
