"""Where the time goes. Phases are always marked, so XProf and Nsight show them, and `profile` adds them up."""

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
from typing import Any

import jax

from tunix_like.errors import require

Span = tuple[float, float]  # in the seconds of `time.time`, as JAX reports its compilations

MARK = "profile"
_recording: list["Profile"] = []
_phase = contextvars.ContextVar("phase", default="setup")


def current_phase() -> str:
    return _phase.get()


@contextlib.contextmanager
def phase(name: str, record: Callable[[float], None] = lambda seconds: None) -> Iterator[None]:
    """Marks a block, and gives its seconds to `record`."""
    began, clock = time.time(), time.perf_counter()
    token = _phase.set(name)
    try:
        with jax.profiler.TraceAnnotation(name):
            yield
    finally:
        _phase.reset(token)
    record(time.perf_counter() - clock)
    for active in _recording:
        active.spans[name].append((began, time.time()))
        active.threads[name].add(threading.get_ident())


@dataclass(frozen=True)
class Summary:
    """In seconds, with `wall = device + host + unaccounted`."""

    wall: float
    device: float  # some device was running an operation
    host: float  # within a phase, with every device idle
    unaccounted: float
    phases: dict[
        str, float
    ]  # each without the compilation in it; those on different threads may overlap
    peak_memory: (
        int  # bytes on the fullest device since the process began; on a CPU, of the process
    )

    def __str__(self) -> str:
        def lines(times: dict[str, float]) -> str:
            return "".join(
                f"{name:13}{time:9.3f} s {time / self.wall:5.0%}\n" for name, time in times.items()
            )

        totals = {name: getattr(self, name) for name in ("wall", "device", "host", "unaccounted")}
        return f"{lines(totals)}\n{lines(self.phases)}\n{'peak memory':13}{self.peak_memory / 2**30:9.2f} GiB"


class Profile:
    """What `profile` recorded. Read it after the block."""

    def __init__(self) -> None:
        self.spans: dict[str, list[Span]] = collections.defaultdict(list)
        self.threads: dict[str, set[int]] = collections.defaultdict(set)  # that each phase ran on
        self.compiling: dict[int, list[Span]] = collections.defaultdict(list)  # by thread
        self.began = self.ended = self.peak_memory = 0.0
        self.scratch = tempfile.TemporaryDirectory()

    def summary(self) -> Summary:
        busy, compiling = self._device_spans(), self.spans["compile"]
        wall, device = self.ended - self.began, self._covered(busy)
        accounted = self._covered(busy + [span for spans in self.spans.values() for span in spans])
        phases = {}
        for name, threads in self.threads.items():
            own_compiling = [span for thread in threads for span in self.compiling[thread]]
            phases[name] = self._covered(self.spans[name] + own_compiling) - self._covered(
                own_compiling
            )
        phases["compile"] = self._covered(compiling)
        return Summary(
            wall, device, accounted - device, wall - accounted, phases, int(self.peak_memory)
        )

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that https://ui.perfetto.dev opens."""
        trace = json.loads(gzip.decompress(self._file("*.trace.json.gz").read_bytes()))
        trace.pop("metadata", None)  # as JAX does for Perfetto
        Path(path).expanduser().write_text(json.dumps(trace))

    def _file(self, pattern: str) -> Path:
        require(self.ended, "Read a profile after its `with` block has ended.")
        return next(Path(self.scratch.name).rglob(pattern))

    def _device_spans(self) -> list[Span]:
        origin, spans = 0.0, []
        programs: dict[Any, list[float]] = collections.defaultdict(list)
        for plane in jax.profiler.ProfileData.from_file(str(self._file("*.xplane.pb"))).planes:
            for line in plane.lines:
                # A GPU has a line a stream, and a TPU one for its operations. A CPU's run on the host's threads,
                # where some show only their start and their end, so there a program counts from first to last.
                operations = plane.name.startswith("/device:") and line.name.startswith(
                    ("Stream", "XLA Ops")
                )
                for event in line.events:
                    if event.name == MARK:
                        origin = event.start_ns
                    elif operations:
                        spans.append((event.start_ns, event.end_ns))
                    elif jax.default_backend() == "cpu" and "hlo_op" in (
                        stats := dict(event.stats)
                    ):
                        programs[stats["run_id"]] += event.start_ns, event.end_ns
        spans += [(min(times), max(times)) for times in programs.values()]
        return [
            (self.began + (start - origin) / 1e9, self.began + (end - origin) / 1e9)
            for start, end in spans
        ]

    def _covered(self, spans: Iterable[Span]) -> float:
        """The time within the block that lies in at least one span."""
        reached, pieces = self.began, []
        for start, end in sorted(spans):
            pieces.append(max(min(end, self.ended) - max(start, reached), 0))
            reached = max(reached, end)
        return math.fsum(pieces)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records the block's phases, compilations and device operations, on every thread."""
    require(not _recording, "A profile is already being recorded.")
    result, options = Profile(), jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host several times over

    def on_event(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            result.spans["compile"].append((start_time, end_time))
            result.compiling[threading.get_ident()].append((start_time, end_time))

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.profiler.trace(result.scratch.name, profiler_options=options))
        jax.monitoring.register_event_time_span_listener(on_event)
        stack.callback(jax.monitoring.unregister_event_time_span_listener, on_event)
        _recording.append(result)
        stack.callback(_recording.clear)
        with jax.profiler.TraceAnnotation(MARK):
            result.began = time.time()
            yield result
            for array in jax.live_arrays():  # what was launched in the block belongs to it
                with contextlib.suppress(RuntimeError):  # another thread may have donated it
                    array.block_until_ready()
            result.ended, result.peak_memory = time.time(), _peak_memory()


def _peak_memory() -> int:
    if all(found := [device.memory_stats() for device in jax.local_devices()]):
        return max(stats["peak_bytes_in_use"] for stats in found)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
