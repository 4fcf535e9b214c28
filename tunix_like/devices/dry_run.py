"""Finds out whether a job fits some accelerators, and how fast it would run there, without having them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tunix_like.devices import costs, memory, simulation
from tunix_like.devices.chips import CHIPS, GIB
from tunix_like.devices.simulation import Launch, Simulation
from tunix_like.devices.targets import MOST_DEVICES, Target
from tunix_like.errors import require


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """What a dry run found. Bytes and operations are those of one device, and every time is an estimate."""

    target: str
    fits: bool
    advice: list[str]  # why it does not fit, and what to change
    compute_dtype: str
    available_bytes: int
    peak_bytes: int  # by the compiled programs
    peak_phase: str
    peak_bytes_by_cause: dict[str, int]
    planned_bytes: int  # the most that the planners allowed for
    batches: dict[str, dict[str, Any]]  # the sizes that they chose
    phases: dict[str, dict[str, Any]]  # of one step
    seconds_per_step: float
    decode_bytes_read_per_token: int  # for one token in every slot; 0 if nothing is sampled
    decode_collective_bytes_per_token: int
    decode_seconds_per_token: float

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        lines = [
            f"The job {verdict} on {self.target}, in {self.compute_dtype}. Nothing was trained.",
            "",
            f"Peak memory of a device: {_gib(self.peak_bytes)} of {_gib(self.available_bytes)}, in {self.peak_phase}",
            *(
                f"  {_gib(size):>11}  {cause}"
                for cause, size in self.peak_bytes_by_cause.items()
                if size > GIB / 200
            ),
            "",
        ]
        if self.fits:
            title = "That peak is with the longest rows. The rest is for the first batch."
            lines += [title, *self._batch_lines(), "", *self._phase_lines()]
        elif self.peak_bytes <= self.available_bytes:
            lines.append("That is too close for the job's own planning, which would stop it:")
        return "\n".join(lines + self.advice)

    def _batch_lines(self) -> Iterator[str]:
        for phase, sizes in self.batches.items():
            if "completions" in sizes:
                milliseconds = 1e3 * self.decode_seconds_per_token
                yield f"{phase}: {sizes['completions']} completions at once, {milliseconds:.1f} ms a token"
            else:
                batches = f"{sizes['micro_batches']} micro-batch{'es' if sizes['micro_batches'] > 1 else ''}"
                recomputed = ", with recomputation" if sizes["recompute"] else ""
                yield f"{phase}: {batches} of up to {sizes['tokens']} tokens a data shard{recomputed}"

    def _phase_lines(self) -> Iterator[str]:
        yield f"{'phase':12}{'mesh':18}{'TFLOP':>8}{'GiB moved':>11}{'collectives':>13}{'their GiB':>11}{'seconds':>9}"
        for name, phase in self.phases.items():
            mesh = (
                " ".join(f"{axis}={size}" for axis, size in phase["mesh"].items() if size > 1)
                or "one device"
            )
            yield (
                f"{name:12}{mesh:18}{phase['flops'] / 1e12:8.1f}{phase['bytes'] / GIB:11.1f}"
                f"{phase['collectives']:13}{phase['collective_bytes'] / GIB:11.2f}{phase['seconds']:9.2f}"
            )
        sampled = " if every completion runs to its limit" if self.decode_seconds_per_token else ""
        yield f"\nA step is estimated at {self.seconds_per_step:.2f} s{sampled}, without the host's work."


def _gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"


@dataclass
class DryRun:
    """What `dry_run` gives its block."""

    simulation: Simulation
    plans: list[JobPlan] = field(default_factory=list)  # one for each call of `train`

    @property
    def plan(self) -> JobPlan:
        """The plan of the latest call of `train`."""
        require(
            self.plans,
            "A dry run has a plan only once a learner's `train` was called inside its `with` block.",
        )
        return self.plans[-1]


_active: list[DryRun] = []


@contextlib.contextmanager
def dry_run(target: str) -> Iterator[DryRun]:
    """Within the block, models load without weights, and `train` plans and compiles a step but trains nothing.

    Args:
        target: A kind of device and their number, such as "h100:8".
    """
    with simulation.simulating(Target.parse(target)) as simulated, _without_compilation_cache():
        _active.append(DryRun(simulated))
        try:
            yield _active[0]
        finally:
            _active.clear()


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """Programs that were compiled without their device are not autotuned, and a real job must never load one."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def conclude(step: Sequence[Launch], compute_dtype: str, samples_while_training: bool) -> JobPlan:
    """Sums up the dry run that is under way, given the launches of one ordinary step."""
    simulated = _active[0].simulation
    peaks = simulated.peaks_with_overlap("rollout") if samples_while_training else simulated.peaks
    peak_phase = max(peaks, key=lambda phase: sum(peaks[phase].values()))
    by_cause = dict(sorted(peaks[peak_phase].items(), key=lambda item: -item[1]))
    peak_bytes, target = sum(by_cause.values()), simulated.target
    available_bytes = int(memory.USABLE_SHARE * target.pool_bytes)
    fits = not simulated.shortfalls and peak_bytes <= available_bytes
    token = _decoded_token(step, target)
    plan = JobPlan(
        target=str(target),
        fits=fits,
        advice=[] if fits else _advice(simulated, peak_bytes),
        compute_dtype=compute_dtype,
        available_bytes=available_bytes,
        peak_bytes=peak_bytes,
        peak_phase=peak_phase,
        peak_bytes_by_cause=by_cause,
        planned_bytes=max(simulated.planned.values()),
        batches=dict(simulated.choices),
        phases=_phases(step),
        seconds_per_step=_busiest_device_seconds(step)
        if samples_while_training
        else _total(step).seconds,
        decode_bytes_read_per_token=round(token.bytes_read),
        decode_collective_bytes_per_token=round(token.collective_bytes),
        decode_seconds_per_token=token.seconds,
    )
    _active[0].plans.append(plan)
    return plan


def _total(launches: Sequence[Launch]) -> costs.Cost:
    return sum((launch.cost for launch in launches), costs.Cost())


def _phases(step: Sequence[Launch]) -> dict[str, dict[str, Any]]:
    phases = {}
    for name in dict.fromkeys(launch.phase for launch in step):
        launches = [launch for launch in step if launch.phase == name]
        cost = _total(launches)
        phases[name] = {
            "mesh": dict(launches[-1].mesh.shape),
            "programs": len(launches),
            "flops": round(cost.flops),
            "bytes": round(cost.bytes_read + cost.bytes_cached + cost.bytes_written),
            "collectives": round(cost.collectives),
            "collective_bytes": round(cost.collective_bytes),
            "collective_seconds": cost.collective_seconds,
            "seconds": cost.seconds,
        }
    return phases


def _busiest_device_seconds(step: Sequence[Launch]) -> float:
    """Where sampling goes on beside training, roles on different devices work at the same time."""
    by_mesh = {
        mesh: _total([one for one in step if one.mesh == mesh])
        for mesh in {launch.mesh for launch in step}
    }
    devices = {device for mesh in by_mesh for device in mesh.devices.flat}
    return max(
        sum(cost.seconds for mesh, cost in by_mesh.items() if device in mesh.devices)
        for device in devices
    )


def _decoded_token(step: Sequence[Launch], target: Target) -> costs.Cost:
    """The mean cost of one pass through the decode loop."""
    total, tokens = costs.Cost(), 0
    for launch in step:
        if launch.program and launch.program.name == "decode":
            module = launch.program.module
            items = costs.itemize(module, costs.decode_loop(module), target.chip, launch.usage)
            total += sum((cost for _, cost in items), costs.Cost()) * launch.usage.steps
            tokens += launch.usage.steps
    return total * (1 / max(tokens, 1))


def _advice(simulated: Simulation, peak_bytes: int) -> list[str]:
    """The error that the real job would stop with, and the machines that are worth trying next."""
    target = simulated.target
    reason = simulated.shortfalls[:1] or [
        "Use LoRA or more devices, or lower any batch size that you have set."
    ]
    shards = math.gcd(
        target.count, MOST_DEVICES
    )  # models' widths are powers of two, times little else
    count = shards * 2 ** max(
        math.ceil(math.log2(peak_bytes / (memory.USABLE_SHARE * target.pool_bytes))), 1
    )
    if shards < target.count:
        reason = [
            *reason,
            "FSDP shards over as many devices as divide the model's width, so prefer a power of two.",
        ]
    more = [Target(target.name, count)] if count <= MOST_DEVICES else []
    same_platform = [
        name
        for name, chip in CHIPS.items()
        if bool(chip.architecture) == bool(target.chip.architecture)
    ]
    others = sorted(
        (Target(name, target.count) for name in same_platform), key=lambda other: other.pool_bytes
    )
    needed = max(peak_bytes / memory.USABLE_SHARE, target.pool_bytes)
    larger = [other for other in others if other.pool_bytes > needed][:1]
    return reason + (
        [f"Try a dry run on {' or '.join(map(str, more + larger))}."] if more + larger else []
    )
