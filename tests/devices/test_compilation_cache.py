import os
import resource
import threading

import jax
import pytest
from jax._src import compilation_cache as jax_cache
from jax._src import lru_cache

from tunix_like.devices import cache_cleanup, compilation_cache

pytestmark = pytest.mark.smoke

ENTRY = jax_cache.compress_executable(bytes(range(256)) * 10)
MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs"
MAX_SIZE = "jax_compilation_cache_max_size"
JAX_DEFAULTS = {
    "jax_compilation_cache_dir": None,
    "jax_enable_compilation_cache": True,
    MIN_SECONDS: 1.0,
    MAX_SIZE: -1,
}


def write_entry(folder, key, content=ENTRY, used_at=None):
    path = folder / f"{key}-cache"
    path.write_bytes(content)
    if used_at:
        os.utime(path, (used_at, 1))


def keys_in(folder):
    return {path.name.removesuffix("-cache") for path in folder.glob("*-cache")}


def enable_and_wait():
    compilation_cache.enable()
    for thread in threading.enumerate():
        if thread.name == "cache cleanup":
            thread.join()


@pytest.fixture
def our_folder(tmp_path, monkeypatch):
    """The default cache folder, in a process that has none of JAX's cache settings."""
    before = {name: jax.config.values[name] for name in JAX_DEFAULTS}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, value in JAX_DEFAULTS.items():
        monkeypatch.delenv(name.upper(), raising=False)
        jax.config.update(name, value)
    folder = tmp_path / "tunix_like/jax"
    folder.mkdir(parents=True)
    yield folder
    for name, value in before.items():
        jax.config.update(name, value)
    jax_cache.reset_cache()


def test_a_compiled_program_is_stored_whole_or_not_at_all(tmp_path):
    cache, program = compilation_cache.AtomicCache(str(tmp_path), max_size=-1), bytes(50_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        cache.put("key", program)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.get("key") is None and not list(tmp_path.iterdir())
    cache.put("key", program)
    assert cache.get("key") == program


def test_the_least_recently_used_entries_go_when_the_cache_is_too_large(our_folder, monkeypatch):
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 2 * len(ENTRY))
    for key, used_at in {"a": 300, "b": 100, "c": 400, "d": 200}.items():
        write_entry(our_folder, key, used_at=used_at)
    enable_and_wait()
    assert keys_in(our_folder) == {"a", "c"}
    assert jax.config.values["jax_compilation_cache_dir"] == str(our_folder)


@pytest.mark.parametrize("torn", [b"", ENTRY[:-1], ENTRY[:20], bytes(50)], ids=len)
def test_a_torn_entry_is_removed_at_the_next_start(tmp_path, torn):
    write_entry(tmp_path, "whole")
    cache_cleanup.clean(tmp_path, None)
    write_entry(tmp_path, "torn", torn)
    cache_cleanup.clean(tmp_path, None)
    assert keys_in(tmp_path) == {"whole"}


def test_an_entry_in_another_environments_compression_is_kept(tmp_path):
    (other_start,) = cache_cleanup.COMPRESSION_BY_FIRST_BYTE.keys() - {ENTRY[:1]}
    write_entry(tmp_path, "other", other_start + b"program")
    cache_cleanup.clean(tmp_path, None)
    assert keys_in(tmp_path) == {"other"}


def test_nothing_is_removed_from_the_users_own_folder(our_folder, monkeypatch):
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 0)
    jax.config.update("jax_compilation_cache_dir", str(our_folder))
    write_entry(our_folder, "a")
    enable_and_wait()
    assert [path.name for path in our_folder.iterdir()] == ["a-cache"]
    assert jax.config.values[MIN_SECONDS] == 1.0


def test_the_users_limit_and_threshold_win_and_work_with_earlier_entries(our_folder, monkeypatch):
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 0)
    jax.config.update(MAX_SIZE, len(ENTRY))
    jax.config.update(MIN_SECONDS, 5.0)
    write_entry(our_folder, "old")
    enable_and_wait()
    assert keys_in(our_folder) == {"old"}
    assert jax.config.values[MIN_SECONDS] == 5.0
    lru_cache.LRUCache(str(our_folder), max_size=len(ENTRY)).put("new", ENTRY)
    assert keys_in(our_folder) == {"new"}
