"""Named phases of a step. They are always marked, so XProf and Nsight show them."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax


class Stopwatch:
    """Adds up the seconds spent in each phase."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        with jax.profiler.TraceAnnotation(name):
            yield
        self._seconds[name] += time.perf_counter() - began

    def drain(self) -> dict[str, float]:
        """The totals since the last call, as metrics."""
        seconds, self._seconds = self._seconds, collections.defaultdict(float)
        return {f"seconds/{name}": value for name, value in seconds.items()}
