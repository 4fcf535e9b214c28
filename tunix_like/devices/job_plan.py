"""The result of a dry run, and its printed form."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

from tunix_like.devices.chips import GIB

# A cause of memory use that is smaller than this would be printed as 0.00 GiB.
SMALLEST_PRINTED_BYTES = GIB / 200


class PhaseCost(TypedDict):
    """What one device does in one phase of a step, such as "rollout" or "update"."""

    mesh: dict[str, int]
    programs: int
    flops: int
    bytes: int
    collectives: int
    collective_bytes: int
    collective_seconds: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """What a dry run found. Bytes and operations are one device's, and every time is an estimate.

    Attributes:
        target: The devices, such as "h100:8".
        fits: Whether the job fits in their memory.
        advice: Why the job does not fit, and what to change.
        compute_dtype: The name of the dtype that the model computes in.
        available_bytes: The memory that the job may use.
        peak_bytes: The most memory in use at once, according to the compiled programs.
        peak_phase: The phase in which that peak comes.
        peak_bytes_by_cause: What takes the memory at the peak, largest first.
        planned_bytes: The most memory that the job's own planners allowed for.
        batches: The batch sizes that they chose, by phase.
        phases: The cost of each phase of one step.
        seconds_per_step: The devices' time for one step.
        decode_bytes_read_per_token: The memory read by one decode step, which gives each running
            completion one token. This and the next two are 0 if nothing is sampled.
        decode_collective_bytes_per_token: The bytes received from other devices in a decode step.
        decode_seconds_per_token: The time of a decode step.
    """

    target: str
    fits: bool
    advice: list[str]
    compute_dtype: str
    available_bytes: int
    peak_bytes: int
    peak_phase: str
    peak_bytes_by_cause: dict[str, int]
    planned_bytes: int
    batches: dict[str, dict[str, float]]
    phases: dict[str, PhaseCost]
    seconds_per_step: float
    decode_bytes_read_per_token: int
    decode_collective_bytes_per_token: int
    decode_seconds_per_token: float

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        lines = [
            f"The job {verdict} on {self.target}, in {self.compute_dtype}. Nothing was trained.",
            "",
            *self._memory_lines(),
            "",
        ]
        if self.fits:
            lines.append("That peak is with the longest rows. The rest is for the first batch.")
            lines += [*self._batch_lines(), "", *self._phase_table(), "", self._step_time_line()]
        elif self.peak_bytes <= self.available_bytes:
            lines.append("That is too close for the job's own planning, which would stop it:")
        return "\n".join(lines + self.advice)

    def _memory_lines(self) -> Iterator[str]:
        yield (
            f"Peak memory of a device: {_gib(self.peak_bytes)} of {_gib(self.available_bytes)}, "
            f"in {self.peak_phase}"
        )
        for cause, size in self.peak_bytes_by_cause.items():
            if size > SMALLEST_PRINTED_BYTES:
                yield f"  {_gib(size):>11}  {cause}"

    def _batch_lines(self) -> Iterator[str]:
        for phase, sizes in self.batches.items():
            if "completions" in sizes:
                milliseconds = 1e3 * self.decode_seconds_per_token
                yield (
                    f"{phase}: {sizes['completions']} completions at once, "
                    f"{milliseconds:.1f} ms a token"
                )
            else:
                noun = "micro-batches" if sizes["micro_batches"] > 1 else "micro-batch"
                recomputation = ", with recomputation" if sizes["recompute"] else ""
                yield (
                    f"{phase}: {sizes['micro_batches']} {noun} of up to {sizes['tokens']} tokens "
                    f"a data shard{recomputation}"
                )

    def _phase_table(self) -> Iterator[str]:
        yield (
            f"{'phase':12}{'mesh':18}{'TFLOP':>8}{'GiB moved':>11}"
            f"{'collectives':>13}{'their GiB':>11}{'seconds':>9}"
        )
        for name, phase in self.phases.items():
            axes = [f"{axis}={size}" for axis, size in phase["mesh"].items() if size > 1]
            mesh = " ".join(axes) or "one device"
            yield (
                f"{name:12}{mesh:18}{phase['flops'] / 1e12:8.1f}{phase['bytes'] / GIB:11.1f}"
                f"{phase['collectives']:13}{phase['collective_bytes'] / GIB:11.2f}"
                f"{phase['seconds']:9.2f}"
            )

    def _step_time_line(self) -> str:
        estimate = f"A step is estimated at {self.seconds_per_step:.2f} s"
        if self.decode_seconds_per_token:
            estimate += " if every completion runs to its limit"
        return f"{estimate}, without the host's work."


def _gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"
