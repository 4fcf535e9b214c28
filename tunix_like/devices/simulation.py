"""Stands in for the devices during a dry run.

Programs are compiled for the target and never run. In place of an array there is a `Placeholder`, which counts against
the devices' memory for as long as the real one would live.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tunix_like import profiling
from tunix_like.devices import costs, hlo
from tunix_like.devices.targets import MISSING_EXTRA, Target
from tunix_like.errors import UserError, require

SCRATCH = "compiler's scratch space"
# The machine code never runs, so no time is spent on it. The program's kernels and arrays are the same.
QUICK_CODE = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
if jax.__version_info__ >= (0, 12):  # from then on, XLA would ask cuDNN itself to build its kernels
    QUICK_CODE["xla_gpu_experimental_disable_binary_libraries"] = True

_active: list["Simulation"] = []


class Placeholder(jax.ShapeDtypeStruct):
    """An array that a dry run has allocated. Unlike its base class, it can be watched by a weak reference."""


@dataclass(frozen=True)
class StandIn:
    """What a dry run assumes of a call whose course depends on the data."""

    values: Callable[
        [Any], list[tuple[Any, np.ndarray]]
    ]  # given the results, a value for each that the host reads
    usage: costs.Usage = field(default_factory=costs.Usage)


@dataclass(frozen=True)
class Compiled:
    """A program as XLA optimized it for the target."""

    name: str
    module: hlo.Module
    results: Any  # their shapes and shardings
    scratch_bytes: int


@dataclass(frozen=True)
class Launch:
    phase: str
    mesh: Mesh
    cost: costs.Cost
    program: Compiled | None = None  # None for a copy between devices
    usage: costs.Usage = field(default_factory=costs.Usage)


@dataclass
class _Allocation:
    cause: str
    devices: np.ndarray  # their indices
    size: int  # on each of them
    value: np.ndarray | None = None  # if the host knows it


def shapes_of(tree: Any) -> Any:
    """The tree with its placeholders in a form that JAX can trace with."""

    def plain(x: Any) -> Any:
        return (
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
            if isinstance(x, Placeholder)
            else x
        )

    return jax.tree.map(plain, tree)


def shard_bytes(x: Any) -> int:
    """The bytes that one device holds of an array."""
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


class Simulation:
    """The state of one dry run: what is allocated, what was launched, and what the planners decided."""

    def __init__(self, target: Target) -> None:
        self.target, self.devices = target, target.devices()
        self.launches: list[Launch] = []
        self.peaks: dict[
            str, dict[str, int]
        ] = {}  # for each phase, the bytes by cause on the fullest device
        self.planned: dict[
            str, int
        ] = {}  # for each phase, the most bytes that a planner expected to be in use
        self.choices: dict[str, Any] = {}
        self.shortfalls: list[str] = []  # each is an error that the real job would stop with
        self._in_use: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.zeros(len(self.devices), np.int64)
        )
        self._allocations: dict[int, _Allocation] = {}
        self._compiled: dict[Any, Compiled] = {}
        self._indices: dict[Mesh, np.ndarray] = {}

    def forget_earlier_steps(self) -> None:
        """Keeps only what loading found, so that each job in one dry run has a plan of its own."""
        self.peaks = {phase: peak for phase, peak in self.peaks.items() if phase == "load"}
        self.planned, self.choices = {}, {}

    def allocate(
        self, shape: Any, dtype: Any, sharding: Any, cause: str, value: np.ndarray | None = None
    ) -> Any:
        array = Placeholder(shape, dtype, sharding=sharding)
        allocation = _Allocation(
            cause, self._device_indices(sharding.mesh), shard_bytes(array), value
        )
        self._allocations[id(array)] = allocation
        self._in_use[cause][allocation.devices] += allocation.size
        weakref.finalize(array, self._free, id(array))
        return array

    def _free(self, key: int) -> _Allocation | None:
        allocation = self._allocations.pop(key, None)
        if allocation:
            self._in_use[allocation.cause][allocation.devices] -= allocation.size
        return allocation

    def _device_indices(self, mesh: Mesh) -> np.ndarray:
        if mesh not in self._indices:
            self._indices[mesh] = np.array(
                [self.devices.index(device) for device in mesh.devices.flat]
            )
        return self._indices[mesh]

    def bytes_in_use(self, mesh: Mesh) -> int:
        """The bytes that are allocated on the mesh's fullest device."""
        return int(self._totals()[self._device_indices(mesh)].max())

    def _totals(self) -> np.ndarray:
        return sum(self._in_use.values(), np.zeros(len(self.devices), np.int64))

    def note_peak(self, mesh: Mesh, scratch_bytes: int = 0) -> None:
        indices, phase = self._device_indices(mesh), profiling.current_phase()
        totals = self._totals()
        fullest = indices[totals[indices].argmax()]
        if totals[fullest] + scratch_bytes > sum(self.peaks.get(phase, {}).values()):
            by_cause = {cause: int(sizes[fullest]) for cause, sizes in self._in_use.items()}
            self.peaks[phase] = {
                cause: size for cause, size in (by_cause | {SCRATCH: scratch_bytes}).items() if size
            }

    def peaks_with_overlap(self, phase: str) -> dict[str, dict[str, int]]:
        """The peaks if one phase's own memory stays allocated during the others that run on its devices."""
        devices: dict[str, set[int]] = collections.defaultdict(set)
        for launch in self.launches:
            devices[launch.phase].update(self._device_indices(launch.mesh))
        peaks = {}
        for name, peak in self.peaks.items():
            overlapping = collections.Counter(
                self.peaks[phase] if devices[name] & devices[phase] else {}
            )
            peaks[name] = dict(collections.Counter(peak) | overlapping)
        return peaks

    def value(self, array: Any) -> np.ndarray:
        """What the host reads from an array: zeros, unless it put the array there or a stand-in gave its value."""
        known = self._allocations[id(array)].value
        return np.zeros(array.shape, array.dtype) if known is None else known

    def copy(self, array: Any, sharding: Any, cause: str) -> Any:
        """An array on other devices."""
        result = self.allocate(array.shape, array.dtype, sharding, cause)
        cost = costs.transfer(shard_bytes(result), self.target.chip)
        self.launches.append(Launch(profiling.current_phase(), sharding.mesh, cost))
        self.note_peak(sharding.mesh)
        return result

    def launch(
        self,
        jitted: Any,
        arguments: tuple,
        donated: Any,
        mesh: Mesh,
        cause: str,
        stand_in: StandIn | None = None,
    ) -> Any:
        """Accounts for one call of a jitted function, and returns arrays in place of its results."""
        arguments = shapes_of(arguments)
        leaves, structure = jax.tree.flatten(arguments)
        key = jitted, mesh, structure, tuple(map(_signature, leaves))
        if key not in self._compiled:
            self._compiled[key] = self._compile(jitted, arguments, mesh)
        program = self._compiled[key]

        # A result takes the place, and the cause, of a donated argument with its shape.
        causes = collections.defaultdict(list)
        for array in jax.tree.leaves(donated):
            if allocation := self._free(id(array)):
                causes[array.shape, array.dtype].append(allocation.cause)

        def result(x: jax.ShapeDtypeStruct) -> Any:
            inherited = causes[x.shape, x.dtype]
            return self.allocate(
                x.shape, x.dtype, x.sharding, inherited.pop(0) if inherited else cause
            )

        results = jax.tree.map(result, program.results)
        self.note_peak(mesh, program.scratch_bytes)
        usage = stand_in.usage if stand_in else costs.Usage()
        cost = costs.estimate(program.module, self.target.chip, usage)
        self.launches.append(Launch(profiling.current_phase(), mesh, cost, program, usage))
        for array, value in stand_in.values(results) if stand_in else ():
            self._allocations[id(array)].value = value
        return results

    def _compile(self, jitted: Any, arguments: tuple, mesh: Mesh) -> Compiled:
        platform = "cuda" if self.target.chip.architecture else "tpu"
        lowered = jitted.trace(*arguments).lower(lowering_platforms=(platform,))
        try:
            compiled = lowered.compile(QUICK_CODE if platform == "cuda" else None)
        except jax.errors.JaxRuntimeError as error:
            if "ptxas" in str(error) or "libdevice" in str(error):
                raise UserError(MISSING_EXTRA) from error
            raise

        def described(shape: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            named = (
                sharding if isinstance(sharding, NamedSharding) else NamedSharding(mesh, jax.P())
            )
            return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=named)

        results = jax.tree.map(described, lowered.out_info, compiled.output_shardings)
        scratch_bytes = compiled.memory_analysis().temp_size_in_bytes
        return Compiled(jitted.__name__, hlo.parse(compiled.as_text()), results, scratch_bytes)


def _signature(leaf: Any) -> Any:
    """What about an argument decides the program. A value from the host does not, unless it is a static one."""
    from_host = isinstance(leaf, np.ndarray | np.generic | float)
    return (np.shape(leaf), np.result_type(leaf)) if from_host else leaf


def current() -> Simulation | None:
    """The dry run that is under way, if there is one."""
    return _active[0] if _active else None


@contextlib.contextmanager
def simulating(target: Target) -> Iterator[Simulation]:
    require(not _active, "A dry run is already under way.")
    _active.append(Simulation(target))
    try:
        yield _active[0]
    finally:
        _active.clear()


def record_choice(choice: Mapping[str, Any]) -> None:
    """Lets a dry run report the first choice that a planner made in the current phase."""
    if simulation := current():
        simulation.choices.setdefault(profiling.current_phase(), dict(choice))
