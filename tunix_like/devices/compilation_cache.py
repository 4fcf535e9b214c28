"""Keeps compiled programs between runs."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax._src import compilation_cache, compiler, lru_cache, xla_bridge

from tunix_like.devices import hosts

# A key ends in a hash. Hosts compare this many of its digits, which keeps the exchange of a large cache small.
KEY_DIGITS = 16


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunix_like"


class WholeEntries(lru_cache.LRUCache):
    """JAX writes an entry in place and never replaces it, so a kill or a full disk would leave it torn for good."""

    def put(self, key: str, value: bytes) -> None:
        if self.eviction_enabled or "://" in str(
            self.path
        ):  # an object store writes whole entries itself
            return super().put(key, value)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.path) as scratch:
            lru_cache.LRUCache(scratch, max_size=-1).put(key, value)
            for entry in Path(scratch).iterdir():
                entry.replace(Path(self.path) / entry.name)


class CommonEntries(WholeEntries):
    """Reads only the entries that every host had as the job began, so that all hosts compile a program or none does.

    GPU hosts divide a program's autotuning among them, and wait for each other's results. A host that finds the
    program in its cache never sends any. Only the first host writes entries, so without a shared folder it alone has
    them, and on a network file system the others may see a new entry late.
    """

    def __init__(self, path: str, *, max_size: int, common: set[str]) -> None:
        super().__init__(path, max_size=max_size)
        self._common = common

    def get(self, key: str) -> bytes | None:
        return super().get(key) if key[-KEY_DIGITS:] in self._common else None


def enable() -> None:
    """Keeps compiled programs between runs, in JAX's cache folder if one is set. All hosts must call it together."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.LRUCache = WholeEntries  # type: ignore[misc]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        # A layer's program compiles in less than JAX's threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if hosts.several():
        _agree_on_entries()


def _agree_on_entries() -> None:
    # XLA reads its caches of autotuning results and kernels itself, so the hosts can't agree on what those hold.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    _read_only_from(set())  # the exchange compiles programs too
    sample_keys = hosts.gather(_sample_key)
    if len(set(sample_keys)) == 1:
        _read_only_from(set.intersection(*hosts.gather(_stored_entries)))


def _read_only_from(common: set[str]) -> None:
    compilation_cache.LRUCache = functools.partial(CommonEntries, common=common)  # type: ignore[misc, assignment]
    compilation_cache.reset_cache()


def _sample_key() -> str:
    """The key of a trivial program. Hosts that disagree on it would miss each other's entries in a shared folder.

    They do if their XLA flags or libraries differ, and so do CPU processes, whose keys depend on the process.
    """
    module: Any = jax.jit(lambda: 0).lower().compiler_ir()
    options = compiler.get_compile_options(num_replicas=1, num_partitions=jax.device_count())
    return compilation_cache.get_cache_key(
        module, np.array(jax.devices()), options, xla_bridge.get_backend()
    )


def _stored_entries() -> set[str]:
    """The ends of the keys that this host can read."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or not jax.config.values["jax_enable_compilation_cache"]:
        return set()
    try:
        names = [path.name for path in epath.Path(folder).iterdir()]
    except (
        Exception
    ):  # there is no folder yet, or a storage client can't read it, and the job can do without
        return set()
    suffix = lru_cache._CACHE_SUFFIX
    return {name.removesuffix(suffix)[-KEY_DIGITS:] for name in names if name.endswith(suffix)}
