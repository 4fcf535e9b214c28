import resource

from tunix_like.devices import compilation_cache


def test_a_compiled_program_is_stored_whole_or_not_at_all(tmp_path):
    cache, program = compilation_cache.WholeEntries(str(tmp_path), max_size=-1), bytes(50_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        cache.put("key", program)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.get("key") is None and not list(tmp_path.iterdir())
    cache.put("key", program)
    assert cache.get("key") == program
