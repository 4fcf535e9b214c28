"""Measures where the time goes.

Phases such as "rollout" and "update" are always marked, so that XProf and Nsight show them.
`profile` records a block, and adds up its phases, its compilations and the devices' busy time.
"""

import collections
import contextlib
import contextvars
import gzip
import json
import math
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax

from tunix_like.errors import require

# The name of the trace event that spans the profiled block. Its start ties the trace's clock to
# that of `time.time`.
BLOCK_EVENT = "profile"

_active_profiles: list["Profile"] = []  # there is at most one
_current_phase = contextvars.ContextVar("phase", default="setup")


class Span(NamedTuple):
    """An interval in the seconds of `time.time`, the clock on which JAX reports compilations."""

    start: float
    end: float


def current_phase() -> str:
    """Returns the name of the innermost `phase` on this thread, or "setup" outside any."""
    return _current_phase.get()


@contextlib.contextmanager
def phase(name: str, record: Callable[[float], None] = lambda seconds: None) -> Iterator[None]:
    """Marks a block as the phase `name`. If the block succeeds, `record` gets its seconds."""
    start_time = time.time()
    start_counter = time.perf_counter()
    token = _current_phase.set(name)
    try:
        with jax.profiler.TraceAnnotation(name):
            yield
    finally:
        _current_phase.reset(token)
    record(time.perf_counter() - start_counter)
    for active in _active_profiles:
        active.add_phase(name, Span(start_time, time.time()))


@dataclass(frozen=True)
class Summary:
    """The totals of a profile. Times are in seconds, and `wall = device + host + unaccounted`.

    Attributes:
        wall: The length of the block.
        device: The time in which some device was running an operation.
        host: The time within a phase or a compilation in which every device was idle.
        unaccounted: The rest.
        phases: The time of each phase without its compilations, which are under "compile". Phases
            on different threads may overlap.
        peak_memory: The most bytes in use on any device since the process began. On a CPU, it is
            the peak of the whole process.
    """

    wall: float
    device: float
    host: float
    unaccounted: float
    phases: dict[str, float]
    peak_memory: int

    def __str__(self) -> str:
        totals = {
            "wall": self.wall,
            "device": self.device,
            "host": self.host,
            "unaccounted": self.unaccounted,
        }
        memory = f"{'peak memory':13}{self.peak_memory / 2**30:9.2f} GiB"
        return "\n".join([*self._table(totals), "", *self._table(self.phases), "", memory])

    def _table(self, times: dict[str, float]) -> list[str]:
        """Returns a line for each time, with its share of the wall time."""
        return [
            f"{name:13}{seconds:9.3f} s {seconds / self.wall:5.0%}"
            for name, seconds in times.items()
        ]


class Profile:
    """What `profile` recorded. Call `summary` or `export_trace` after the block has ended."""

    def __init__(self) -> None:
        self.start_time = 0.0
        self.end_time = 0.0
        self.peak_memory = 0
        self.trace_dir = tempfile.TemporaryDirectory()
        self._spans_by_phase: dict[str, list[Span]] = collections.defaultdict(list)
        self._threads_by_phase: dict[str, set[int]] = collections.defaultdict(set)
        self._compilations_by_thread: dict[int, list[Span]] = collections.defaultdict(list)

    def add_phase(self, name: str, span: Span) -> None:
        """Records a phase that ran on the calling thread."""
        self._spans_by_phase[name].append(span)
        self._threads_by_phase[name].add(threading.get_ident())

    def add_compilation(self, span: Span) -> None:
        """Records a compilation that ran on the calling thread."""
        self._spans_by_phase["compile"].append(span)
        self._compilations_by_thread[threading.get_ident()].append(span)

    def summary(self) -> Summary:
        """Returns how the block's time divides among the devices, the host and the phases."""
        device_spans = self._device_spans()
        phase_spans = [span for spans in self._spans_by_phase.values() for span in spans]
        wall = self.end_time - self.start_time
        device = self._seconds_covered(device_spans)
        accounted = self._seconds_covered(device_spans + phase_spans)

        phases = {name: self._seconds_without_compiling(name) for name in self._threads_by_phase}
        phases["compile"] = self._seconds_covered(self._spans_by_phase["compile"])
        return Summary(
            wall=wall,
            device=device,
            host=accounted - device,
            unaccounted=wall - accounted,
            phases=phases,
            peak_memory=self.peak_memory,
        )

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that https://ui.perfetto.dev opens."""
        compressed = self._trace_file("*.trace.json.gz").read_bytes()
        trace = json.loads(gzip.decompress(compressed))
        trace.pop("metadata", None)  # as JAX does for Perfetto
        Path(path).expanduser().write_text(json.dumps(trace))

    def _trace_file(self, pattern: str) -> Path:
        require(self.end_time > 0, "Read a profile after its `with` block has ended.")
        return next(Path(self.trace_dir.name).rglob(pattern))

    def _seconds_without_compiling(self, phase_name: str) -> float:
        """Returns the time of a phase, less that of the compilations on its own threads."""
        compilations: list[Span] = []
        for thread in self._threads_by_phase[phase_name]:
            compilations += self._compilations_by_thread[thread]
        with_compilations = self._seconds_covered(self._spans_by_phase[phase_name] + compilations)
        return with_compilations - self._seconds_covered(compilations)

    def _seconds_covered(self, spans: Iterable[Span]) -> float:
        """Returns the time within the block that lies in at least one of the spans."""
        covered_until = self.start_time
        lengths = []
        for span in sorted(spans):
            start = max(span.start, covered_until)
            end = min(span.end, self.end_time)
            lengths.append(max(end - start, 0))
            covered_until = max(covered_until, span.end)
        return math.fsum(lengths)

    def _device_spans(self) -> list[Span]:
        """Returns the spans in which a device was running an operation, from JAX's trace."""
        trace = jax.profiler.ProfileData.from_file(str(self._trace_file("*.xplane.pb")))
        is_cpu = jax.default_backend() == "cpu"
        block_start_ns = 0.0
        spans_ns = []
        # A CPU's operations run on the host's threads, where some show only their start and their
        # end. So there, each run of a program counts from its first event to its last.
        cpu_times_by_run: dict[object, list[float]] = collections.defaultdict(list)
        for plane in trace.planes:
            is_accelerator = plane.name.startswith("/device:")
            for line in plane.lines:
                # A GPU has a line for each stream, and a TPU has one for its operations.
                has_operations = is_accelerator and line.name.startswith(("Stream", "XLA Ops"))
                for event in line.events:
                    if event.name == BLOCK_EVENT:
                        block_start_ns = event.start_ns
                    elif has_operations:
                        spans_ns.append((event.start_ns, event.end_ns))
                    elif is_cpu:
                        stats = dict(event.stats)
                        if "hlo_op" in stats:
                            cpu_times_by_run[stats["run_id"]] += [event.start_ns, event.end_ns]
        spans_ns += [(min(times), max(times)) for times in cpu_times_by_run.values()]

        def to_seconds(trace_time_ns: float) -> float:
            return self.start_time + (trace_time_ns - block_start_ns) / 1e9

        return [Span(to_seconds(start), to_seconds(end)) for start, end in spans_ns]


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records the block's phases, compilations and device operations, on every thread."""
    require(not _active_profiles, "A profile is already being recorded.")
    recording = Profile()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # tracing Python would slow the host several times over

    def on_event(event: str, start_time: float, end_time: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            recording.add_compilation(Span(start_time, end_time))

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.profiler.trace(recording.trace_dir.name, profiler_options=options))
        jax.monitoring.register_event_time_span_listener(on_event)
        stack.callback(jax.monitoring.unregister_event_time_span_listener, on_event)
        _active_profiles.append(recording)
        stack.callback(_active_profiles.clear)
        with jax.profiler.TraceAnnotation(BLOCK_EVENT):
            recording.start_time = time.time()
            yield recording
            _wait_for_devices()  # work that the block launched belongs to it
            recording.end_time = time.time()
            recording.peak_memory = _peak_memory()


def _wait_for_devices() -> None:
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # another thread may have donated it
            array.block_until_ready()


def _peak_memory() -> int:
    """Returns the peak bytes of the fullest device, or of the process if devices don't say."""
    device_stats = [device.memory_stats() for device in jax.local_devices()]
    if all(device_stats):
        return max(stats["peak_bytes_in_use"] for stats in device_stats)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
