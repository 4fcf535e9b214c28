"""Finds out whether a job fits some accelerators, and how fast it would run, without having them.

`simulation` records what the job allocates and launches. This module sums that up as a `JobPlan`.
"""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from tunix_like.devices import costs, memory, simulation
from tunix_like.devices.chips import CHIPS
from tunix_like.devices.job_plan import JobPlan, PhaseCost
from tunix_like.devices.simulation import Launch, Simulation
from tunix_like.devices.targets import MAX_DEVICES, Target
from tunix_like.errors import require


@dataclass
class DryRun:
    """The value of `with dry_run(...)`. It gains a plan with each call of a learner's `train`."""

    simulation: Simulation
    plans: list[JobPlan] = field(default_factory=list)

    @property
    def plan(self) -> JobPlan:
        """The plan of the latest call of `train`."""
        require(
            self.plans,
            "A dry run has a plan only once a learner's `train` was called "
            "inside its `with` block.",
        )
        return self.plans[-1]


_active: DryRun | None = None


@contextlib.contextmanager
def dry_run(target: str) -> Iterator[DryRun]:
    """Within the block, models load without weights, and `train` compiles a step but runs nothing.

    Args:
        target: A kind of device and their number, such as "h100:8".
    """
    global _active
    with simulation.simulating(Target.parse(target)) as simulated, _without_compilation_cache():
        _active = DryRun(simulated)
        try:
            yield _active
        finally:
            _active = None


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """Keeps a real job from loading a program that was compiled without its device, untuned."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def conclude(step: Sequence[Launch], compute_dtype: str, samples_while_training: bool) -> JobPlan:
    """Makes the plan of the dry run that is under way, and adds it to that run's plans.

    Args:
        step: The launches of one ordinary step.
        compute_dtype: The name of the dtype that the model computes in.
        samples_while_training: Whether rollouts run at the same time as the other phases.
    """
    assert _active
    simulated = _active.simulation
    target = simulated.target
    if samples_while_training:
        peaks = simulated.peaks_with_overlap("rollout")
        seconds_per_step = _busiest_device_seconds(step)
    else:
        peaks = simulated.peaks
        seconds_per_step = _total_cost(step).seconds

    peak_phase = max(peaks, key=lambda phase: sum(peaks[phase].values()))
    largest_first = collections.Counter(peaks[peak_phase]).most_common()
    peak_bytes = sum(peaks[peak_phase].values())
    available_bytes = int(memory.USABLE_SHARE * target.pool_bytes)
    fits = not simulated.shortfalls and peak_bytes <= available_bytes
    decode_step = _mean_decode_step_cost(step, target)
    plan = JobPlan(
        target=str(target),
        fits=fits,
        advice=[] if fits else _advice(simulated, peak_bytes),
        compute_dtype=compute_dtype,
        available_bytes=available_bytes,
        peak_bytes=peak_bytes,
        peak_phase=peak_phase,
        peak_bytes_by_cause=dict(largest_first),
        planned_bytes=max(simulated.planned.values()),
        batches=dict(simulated.choices),
        phases=_phase_costs(step),
        seconds_per_step=seconds_per_step,
        decode_bytes_read_per_token=round(decode_step.bytes_read),
        decode_collective_bytes_per_token=round(decode_step.collective_bytes),
        decode_seconds_per_token=decode_step.seconds,
    )
    _active.plans.append(plan)
    return plan


def _total_cost(launches: Sequence[Launch]) -> costs.Cost:
    return sum((launch.cost for launch in launches), costs.Cost())


def _phase_costs(step: Sequence[Launch]) -> dict[str, PhaseCost]:
    launches_by_phase = collections.defaultdict(list)
    for launch in step:
        launches_by_phase[launch.phase].append(launch)

    phases = {}
    for name, launches in launches_by_phase.items():
        cost = _total_cost(launches)
        phases[name] = PhaseCost(
            mesh=dict(launches[-1].mesh.shape),
            programs=len(launches),
            flops=round(cost.flops),
            bytes=round(cost.bytes_read + cost.bytes_cached + cost.bytes_written),
            collectives=round(cost.collectives),
            collective_bytes=round(cost.collective_bytes),
            collective_seconds=cost.collective_seconds,
            seconds=cost.seconds,
        )
    return phases


def _busiest_device_seconds(step: Sequence[Launch]) -> float:
    """Returns the time of a step in which roles on different devices work at the same time."""
    mesh_seconds: dict[Mesh, float] = collections.defaultdict(float)
    for launch in step:
        mesh_seconds[launch.mesh] += launch.cost.seconds
    device_seconds: dict[jax.Device, float] = collections.defaultdict(float)
    for mesh, seconds in mesh_seconds.items():
        for device in mesh.devices.flat:
            device_seconds[device] += seconds
    return max(device_seconds.values())


def _mean_decode_step_cost(step: Sequence[Launch], target: Target) -> costs.Cost:
    """Returns the mean cost of one iteration of the decode loop."""
    total = costs.Cost()
    iterations = 0
    for launch in step:
        if launch.program and launch.program.name == "decode":
            module = launch.program.module
            items = costs.itemize(module, costs.decode_loop(module), target.chip, launch.usage)
            total += costs.total(items) * launch.usage.steps
            iterations += launch.usage.steps
    return total * (1 / max(iterations, 1))


def _advice(simulated: Simulation, peak_bytes: int) -> list[str]:
    """Returns the error that the real job would stop with, and the targets worth trying next."""
    target = simulated.target
    if simulated.shortfalls:
        lines = [simulated.shortfalls[0]]
    else:
        lines = ["Use LoRA or more devices, or lower any batch size that you have set."]
    if _likely_shard_count(target) < target.count:
        lines.append(
            "FSDP shards over as many devices as divide the model's width, "
            "so prefer a power of two."
        )
    candidates = (_with_more_devices(target, peak_bytes), _with_larger_chips(target, peak_bytes))
    suggestions = [str(candidate) for candidate in candidates if candidate]
    if suggestions:
        lines.append(f"Try a dry run on {' or '.join(suggestions)}.")
    return lines


def _likely_shard_count(target: Target) -> int:
    """Returns the largest power of two that divides the number of devices.

    A model's width has few other factors, so FSDP can seldom shard over more devices than that.
    """
    return math.gcd(target.count, MAX_DEVICES)


def _with_more_devices(target: Target, peak_bytes: int) -> Target | None:
    """Returns enough of the same chip to hold the peak, supposing that all of it is sharded."""
    overshoot = peak_bytes / (memory.USABLE_SHARE * target.pool_bytes)
    doublings = max(math.ceil(math.log2(overshoot)), 1)
    count = _likely_shard_count(target) * 2**doublings
    return Target(target.name, count) if count <= MAX_DEVICES else None


def _with_larger_chips(target: Target, peak_bytes: int) -> Target | None:
    """Returns as many of the smallest larger chip, on the same platform, that holds the peak."""
    needed_bytes = max(peak_bytes / memory.USABLE_SHARE, target.pool_bytes)
    candidates = []
    for name, chip in CHIPS.items():
        candidate = Target(name, target.count)
        if chip.is_gpu == target.chip.is_gpu and candidate.pool_bytes > needed_bytes:
            candidates.append(candidate)
    return min(candidates, key=lambda candidate: candidate.pool_bytes, default=None)
