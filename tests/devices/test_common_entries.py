"""One process plays each host of a job in turn. tests/interfaces/test_hosts.py runs real ones."""

import jax
import pytest
from jax._src import compilation_cache as jax_cache
from jax._src import compiler, lru_cache

from tunix_like.devices import compilation_cache, hosts

pytestmark = pytest.mark.smoke

SETTINGS = (
    "jax_compilation_cache_dir",
    "jax_enable_compilation_cache",
    "jax_persistent_cache_enable_xla_caches",
    "jax_persistent_cache_min_compile_time_secs",
)
OLD, NEW = "jit_step-" + "a" * 64, "jit_step-" + "b" * 64


@pytest.fixture(autouse=True)
def restore_the_cache(monkeypatch):
    before = {name: jax.config.values[name] for name in SETTINGS}
    monkeypatch.setattr(jax_cache, "LRUCache", compilation_cache.AtomicCache)
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    jax_cache.reset_cache()


def first_hosts_cache(monkeypatch, first, second):
    """Starts a job of two hosts, each with the settings that its function makes."""

    def gather(compute):
        results = []
        for become_host in (second, first):
            with monkeypatch.context() as patch:
                become_host(patch)
                results.append(compute())
        return results

    monkeypatch.setattr(hosts, "is_multi_host", lambda: True)
    monkeypatch.setattr(hosts, "gather", gather)
    compilation_cache.enable()
    return jax_cache.get_file_cache(jax.config.values["jax_compilation_cache_dir"])[0]


def host(folder, *keys, enabled=True, xla_flags=""):
    for key in keys:
        compilation_cache.AtomicCache(str(folder), max_size=-1).put(key, b"program")

    def become(patch):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_enable_compilation_cache", enabled)
        patch.setenv("XLA_FLAGS", xla_flags)

    return become


def test_a_program_is_read_only_if_every_host_has_it(tmp_path, monkeypatch):
    cache = first_hosts_cache(
        monkeypatch, host(tmp_path / "a", OLD, NEW), host(tmp_path / "b", OLD)
    )
    assert [cache.get(OLD), cache.get(NEW)] == [b"program", None]


def test_a_program_that_is_written_during_a_job_is_for_the_next_one(tmp_path, monkeypatch):
    cache = first_hosts_cache(monkeypatch, host(tmp_path), host(tmp_path))
    cache.put(NEW, b"program")
    assert cache.get(NEW) is None
    assert first_hosts_cache(monkeypatch, host(tmp_path), host(tmp_path)).get(NEW) == b"program"


@pytest.mark.parametrize(
    "other", [{"enabled": False}, {"xla_flags": "--xla_gpu_autotune_level=2"}], ids=str
)
def test_a_shared_folder_is_not_read_if_another_host_would_miss_in_it(tmp_path, monkeypatch, other):
    assert (
        first_hosts_cache(monkeypatch, host(tmp_path, OLD), host(tmp_path, **other)).get(OLD)
        is None
    )


@pytest.mark.parametrize("has_folder", [True, False])
def test_without_configure_process_several_hosts_have_no_cache(
    tmp_path, monkeypatch, caplog, has_folder
):
    monkeypatch.setattr(jax_cache, "LRUCache", lru_cache.LRUCache)
    monkeypatch.setattr(hosts, "is_multi_host", lambda: True)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path) if has_folder else None)
    compilation_cache.enable()
    assert not jax_cache.is_persistent_cache_enabled()
    assert jax_cache.LRUCache is lru_cache.LRUCache
    assert ("tl.configure_process()" in caplog.text) == has_folder


def test_xlas_autotuning_cache_is_for_one_host_alone(tmp_path, monkeypatch):
    def autotuning_cache():
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        return options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.enable()
    assert autotuning_cache().startswith(str(tmp_path))
    first_hosts_cache(monkeypatch, host(tmp_path), host(tmp_path))
    assert autotuning_cache() == ""
