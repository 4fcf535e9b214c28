import os
from pathlib import Path

import jax
import pytest

from tests import tiny

jax.config.update("jax_num_cpu_devices", 8)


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
