"""Keeps compiled programs between runs."""

import contextlib
import os
import tempfile
from pathlib import Path

import jax
from jax._src import compilation_cache, lru_cache


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunix_like"


class WholeEntries(lru_cache.LRUCache):
    """JAX writes an entry in place and never replaces it, so a kill or a full disk would leave it torn for good."""

    def put(self, key: str, value: bytes) -> None:
        if self.eviction_enabled:
            return super().put(key, value)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.path) as scratch:
            lru_cache.LRUCache(scratch, max_size=-1).put(key, value)
            for entry in Path(scratch).iterdir():
                entry.replace(Path(self.path) / entry.name)


def enable() -> None:
    """Keeps compiled programs between runs, unless JAX's cache was already pointed somewhere."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.LRUCache = WholeEntries  # type: ignore[misc]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        # A layer's program compiles in less than JAX's threshold of a second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
