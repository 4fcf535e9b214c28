"""Turns on JAX's persistent compilation cache, which keeps compiled programs between runs.

`enable` uses only JAX's settings. The two cache classes here take effect after
`tl.configure_process()`, which puts them in the place of JAX's own class.
"""

import contextlib
import functools
import logging
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax._src import compilation_cache as jax_cache
from jax._src import compiler, lru_cache, xla_bridge

from tunix_like.devices import cache_cleanup, hosts

# A program takes from tens of kilobytes to many megabytes, so this holds those of many jobs.
MAX_CACHE_BYTES = 4 * 2**30
# A layer's program compiles in less than JAX's default threshold.
MIN_COMPILE_SECONDS = 0.1
JAX_DEFAULTS = {
    "jax_persistent_cache_min_compile_time_secs": 1.0,
    "jax_compilation_cache_max_size": -1,
}
# A key ends in a hash. Hosts compare only this many of its digits, to keep the exchange small.
KEY_DIGITS = 16


def cache_folder() -> Path:
    """Returns the folder for everything that this package caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunix_like"


class AtomicCache(lru_cache.LRUCache):
    """Writes each entry under another name, and then renames it.

    JAX writes an entry in place and never replaces it, so a kill or a full disk leaves it torn.
    """

    def put(self, key: str, value: bytes) -> None:
        # A bucket's writes are atomic already, and JAX's eviction must do its own bookkeeping.
        if "://" in str(self.path) or self.eviction_enabled:
            super().put(key, value)
            return
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.path) as scratch:
            lru_cache.LRUCache(scratch, max_size=-1).put(key, value)
            for file in Path(scratch).iterdir():
                file.replace(Path(self.path) / file.name)


class MultiHostCache(AtomicCache):
    """Reads only the entries that every host had when the job began.

    So either all hosts compile a program, or none does. That matters because GPU hosts divide a
    program's autotuning among them and wait for each other's results, and a host that finds the
    program in its cache never sends any. Caches do differ: only the first host writes entries, so
    without a shared folder it alone has them, and on a network file system the others may see a
    new entry late.
    """

    def __init__(self, path: str, *, max_size: int, common_keys: set[str]) -> None:
        super().__init__(path, max_size=max_size)
        self._common_keys = common_keys

    def get(self, key: str) -> bytes | None:
        if key[-KEY_DIGITS:] not in self._common_keys:
            return None
        return super().get(key)


def replace_jax_cache_class() -> None:
    """Makes JAX use `AtomicCache` for the rest of the process, and lets `enable` replace it too."""
    jax_cache.LRUCache = AtomicCache  # type: ignore[misc]
    jax_cache.reset_cache()


def enable() -> None:
    """Turns the cache on, unless the user has turned it off. All hosts must call it together.

    A cache folder that the user has set is used as it is. Our own gets a size limit.
    """
    is_our_folder = jax.config.values["jax_compilation_cache_dir"] is None
    may_replace_class = jax_cache.LRUCache is not lru_cache.LRUCache
    if hosts.is_multi_host() and not may_replace_class:
        _disable_on_several_hosts()
        return
    if is_our_folder:
        _use_folder(cache_folder() / "jax")
    if hosts.is_multi_host():
        _agree_on_entries()


def _use_folder(folder: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if not _is_set_by_user("jax_persistent_cache_min_compile_time_secs"):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
    if not jax_cache.is_persistent_cache_enabled() or not hosts.is_first():
        return

    max_bytes = None if _is_set_by_user("jax_compilation_cache_max_size") else MAX_CACHE_BYTES
    cleanup = threading.Thread(
        target=cache_cleanup.clean, args=(folder, max_bytes), name="cache cleanup", daemon=True
    )
    cleanup.start()  # the first step does not wait for it
    if hosts.is_multi_host():
        cleanup.join()  # no entry may vanish after the hosts have agreed on it


def _is_set_by_user(setting: str) -> bool:
    return setting.upper() in os.environ or jax.config.values[setting] != JAX_DEFAULTS[setting]


def _disable_on_several_hosts() -> None:
    """Turns the cache off, because hosts may hang without `MultiHostCache`."""
    if not jax_cache.is_persistent_cache_enabled():
        return
    jax.config.update("jax_enable_compilation_cache", False)
    jax_cache.reset_cache()
    if hosts.is_first():
        logging.getLogger("tunix_like").warning(
            "The compilation cache is off, because hosts whose caches differ can hang. "
            "To use it on several hosts, call tl.configure_process() before loading a model."
        )


def _agree_on_entries() -> None:
    """Makes every host read only the entries that all hosts have."""
    # XLA reads its caches of autotuning results and kernels itself, so we cannot filter those.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _restrict_reads_to(set())  # the exchanges below compile programs too
    sample_keys = hosts.gather(_sample_key)
    if len(set(sample_keys)) == 1:
        keys_by_host = hosts.gather(_stored_keys)
        _restrict_reads_to(set.intersection(*keys_by_host))


def _restrict_reads_to(common_keys: set[str]) -> None:
    make_cache = functools.partial(MultiHostCache, common_keys=common_keys)
    jax_cache.LRUCache = make_cache  # type: ignore[misc, assignment]
    jax_cache.reset_cache()


def _sample_key() -> str:
    """Returns this host's cache key for a trivial program.

    Hosts that disagree on it would miss each other's entries even in a shared folder. That happens
    if their XLA flags or libraries differ, and on CPUs, where a key depends on the process.
    """
    module: Any = jax.jit(lambda: 0).lower().compiler_ir()
    options = compiler.get_compile_options(num_replicas=1, num_partitions=jax.device_count())
    devices = np.array(jax.devices())
    return jax_cache.get_cache_key(module, devices, options, xla_bridge.get_backend())


def _stored_keys() -> set[str]:
    """Returns the last `KEY_DIGITS` digits of each key that this host can read."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or not jax.config.values["jax_enable_compilation_cache"]:
        return set()
    try:
        names = [path.name for path in epath.Path(folder).iterdir()]
    except Exception:
        # There is no folder yet, or a storage client cannot read it. The job can do without.
        return set()
    suffix = cache_cleanup.ENTRY_SUFFIX
    return {name.removesuffix(suffix)[-KEY_DIGITS:] for name in names if name.endswith(suffix)}
