import gc
import os
import signal
from pathlib import Path

import jax
import pytest

from tests import tiny

jax.config.update("jax_num_cpu_devices", 8)
# A shell has its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled kernel holds memory maps, and Linux kills a process that has 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets and model configs."""
    if not os.environ.get("TUNIX_LIKE_SHARED"):
        pytest.skip("TUNIX_LIKE_SHARED is not set")
    return Path(os.environ["TUNIX_LIKE_SHARED"])


@pytest.fixture(scope="session")
def folder():
    return tiny.folder()


@pytest.fixture
def loaded():
    return tiny.load()
