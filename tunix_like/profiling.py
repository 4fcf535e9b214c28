"""Named phases of a step. They are always marked, so XProf and Nsight show them."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def phase(name: str, record: Callable[[float], None]) -> Iterator[None]:
    """Marks a block, and gives its seconds to `record`."""
    began = time.perf_counter()
    with jax.profiler.TraceAnnotation(name):
        yield
    record(time.perf_counter() - began)
