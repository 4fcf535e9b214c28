"""Stands in for the devices during a dry run.

Programs are compiled for the target and never run. In place of an array there is a `Placeholder`,
which counts against the devices' memory for as long as the real array would live. Each allocation
has a cause, such as "weights", under which the dry run reports it.
"""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.typing import DTypeLike
from jaxtyping import PyTree

from tunix_like import profiling
from tunix_like.devices import costs, hlo
from tunix_like.devices.targets import MISSING_EXTRA, Target
from tunix_like.errors import UserError, require

Tree = TypeVar("Tree")

SCRATCH_CAUSE = "compiler's scratch space"
# The machine code never runs, so these compiler options spend no time on it. The program's kernels
# and arrays are the same.
QUICK_CODE = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
if jax.__version_info__ >= (0, 12):  # from then on, XLA would ask cuDNN itself to build its kernels
    QUICK_CODE["xla_gpu_experimental_disable_binary_libraries"] = True


class Placeholder(jax.ShapeDtypeStruct):
    """An array that a dry run has allocated. Unlike its base class, it allows weak references."""


@dataclass(frozen=True)
class StandIn:
    """What a dry run assumes of a call whose course depends on the data.

    Attributes:
        values: Given the call's results, it pairs each one that the host reads with a made-up
            value.
        usage: The loop counts and branches that the call's cost is estimated with.
    """

    values: Callable[[PyTree], list[tuple[jax.Array, np.ndarray]]]
    usage: costs.Usage = field(default_factory=costs.Usage)


@dataclass(frozen=True)
class Compiled:
    """A program as XLA optimized it for the target."""

    name: str
    module: hlo.Module
    result_shapes: PyTree  # of `jax.ShapeDtypeStruct`s, with their shardings
    scratch_bytes: int


@dataclass(frozen=True)
class Launch:
    """One call of a program or, if `program` is None, one copy between devices."""

    phase: str
    mesh: Mesh
    cost: costs.Cost
    program: Compiled | None = None
    usage: costs.Usage = field(default_factory=costs.Usage)


@dataclass
class _Allocation:
    """The memory of one placeholder."""

    cause: str
    device_indices: np.ndarray
    bytes_per_device: int
    value: np.ndarray | None = None  # if the host knows it


def shapes_of(tree: Tree) -> Tree:
    """Replaces a pytree's placeholders by plain `ShapeDtypeStruct`s, which JAX can trace with."""

    def to_plain(leaf: object) -> object:
        if isinstance(leaf, Placeholder):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return leaf

    return jax.tree.map(to_plain, tree)


def shard_bytes(array: jax.Array | Placeholder) -> int:
    """Returns the bytes that one device holds of an array."""
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


class Simulation:
    """The state of one dry run: what is allocated, what was launched, and what the planners chose.

    Attributes:
        target: The kind and number of devices.
        devices: The target's devices, which can be compiled for.
        launches: Every call and copy so far, in order.
        peaks: For each phase, the bytes by cause on the fullest device at its fullest moment.
        planned: For each phase, the most bytes that a planner expected to be in use.
        choices: For each phase, the first batch sizes that a planner chose.
        shortfalls: The errors for lack of memory that the real job would stop with.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.devices = target.devices()
        self.launches: list[Launch] = []
        self.peaks: dict[str, dict[str, int]] = {}
        self.planned: dict[str, int] = {}
        self.choices: dict[str, dict[str, float]] = {}
        self.shortfalls: list[str] = []
        # For each cause, the bytes in use on each device.
        self._bytes_by_cause: dict[str, np.ndarray] = collections.defaultdict(self._no_bytes)
        self._allocations: dict[int, _Allocation] = {}  # by the placeholder's `id`
        self._programs: dict[tuple, Compiled] = {}
        self._device_indices_by_mesh: dict[Mesh, np.ndarray] = {}

    def forget_earlier_steps(self) -> None:
        """Keeps only the peak of loading, so that each job in one dry run has a plan of its own."""
        self.peaks = {phase: peak for phase, peak in self.peaks.items() if phase == "load"}
        self.planned = {}
        self.choices = {}

    def allocate(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        sharding: NamedSharding,
        cause: str,
        value: np.ndarray | None = None,
    ) -> Any:
        """Returns a placeholder, which holds its memory until it is donated or garbage collected.

        Callers pass it on as a `jax.Array`, so its type is left open.
        """
        array = Placeholder(shape, dtype, sharding=sharding)
        device_indices = self._device_indices(_mesh_of(sharding))
        allocation = _Allocation(cause, device_indices, shard_bytes(array), value)
        self._allocations[id(array)] = allocation
        self._bytes_by_cause[cause][device_indices] += allocation.bytes_per_device
        weakref.finalize(array, self._free, id(array))
        return array

    def _free(self, array_id: int) -> _Allocation | None:
        """Releases a placeholder's memory. Returns its allocation, unless it was freed before."""
        allocation = self._allocations.pop(array_id, None)
        if allocation:
            in_use = self._bytes_by_cause[allocation.cause]
            in_use[allocation.device_indices] -= allocation.bytes_per_device
        return allocation

    def _device_indices(self, mesh: Mesh) -> np.ndarray:
        if mesh not in self._device_indices_by_mesh:
            indices = [self.devices.index(device) for device in mesh.devices.flat]
            self._device_indices_by_mesh[mesh] = np.array(indices)
        return self._device_indices_by_mesh[mesh]

    def _no_bytes(self) -> np.ndarray:
        return np.zeros(len(self.devices), np.int64)

    def _bytes_by_device(self) -> np.ndarray:
        return sum(self._bytes_by_cause.values(), self._no_bytes())

    def bytes_in_use(self, mesh: Mesh) -> int:
        """Returns the bytes that are allocated on the mesh's fullest device."""
        return int(self._bytes_by_device()[self._device_indices(mesh)].max())

    def _update_peak(self, mesh: Mesh, scratch_bytes: int = 0) -> None:
        """Makes the memory in use now the current phase's peak, if it is the most so far."""
        phase = profiling.current_phase()
        indices = self._device_indices(mesh)
        bytes_by_device = self._bytes_by_device()
        fullest = indices[bytes_by_device[indices].argmax()]
        peak_so_far = sum(self.peaks.get(phase, {}).values())
        if bytes_by_device[fullest] + scratch_bytes > peak_so_far:
            by_cause = {cause: int(sizes[fullest]) for cause, sizes in self._bytes_by_cause.items()}
            by_cause[SCRATCH_CAUSE] = scratch_bytes
            self.peaks[phase] = {cause: size for cause, size in by_cause.items() if size}

    def peaks_with_overlap(self, concurrent_phase: str) -> dict[str, dict[str, int]]:
        """Returns the peaks if one phase keeps its memory during the others on its devices."""
        devices_by_phase: dict[str, set[int]] = collections.defaultdict(set)
        for launch in self.launches:
            devices_by_phase[launch.phase].update(self._device_indices(launch.mesh))

        peaks = {}
        for phase, peak in self.peaks.items():
            combined = collections.Counter(peak)
            if devices_by_phase[phase] & devices_by_phase[concurrent_phase]:
                # The union takes each cause's maximum, so that shared weights count once.
                combined |= collections.Counter(self.peaks[concurrent_phase])
            peaks[phase] = dict(combined)
        return peaks

    def value(self, array: Placeholder) -> np.ndarray:
        """Returns what the host reads from an array.

        That is zeros, unless the host put the array there or a `StandIn` gave its value.
        """
        known_value = self._allocations[id(array)].value
        return np.zeros(array.shape, array.dtype) if known_value is None else known_value

    def copy(self, array: Placeholder, sharding: NamedSharding, cause: str) -> Placeholder:
        """Accounts for copying an array to other devices, and returns the copy."""
        result = self.allocate(array.shape, array.dtype, sharding, cause)
        cost = costs.transfer(shard_bytes(result), self.target.chip)
        mesh = _mesh_of(sharding)
        self.launches.append(Launch(profiling.current_phase(), mesh, cost))
        self._update_peak(mesh)
        return result

    def launch(
        self,
        jitted: jax.stages.Wrapped,
        arguments: tuple,
        donated: PyTree,
        mesh: Mesh,
        cause: str,
        stand_in: StandIn | None = None,
    ) -> PyTree:
        """Accounts for one call of a jitted function, and returns placeholders for its results."""
        program = self._program(jitted, shapes_of(arguments), mesh)
        results = self._allocate_results(program, donated, cause)
        self._update_peak(mesh, program.scratch_bytes)

        usage = stand_in.usage if stand_in else costs.Usage()
        cost = costs.estimate(program.module, self.target.chip, usage)
        self.launches.append(Launch(profiling.current_phase(), mesh, cost, program, usage))
        if stand_in:
            for array, value in stand_in.values(results):
                self._allocations[id(array)].value = value
        return results

    def _allocate_results(self, program: Compiled, donated: PyTree, cause: str) -> PyTree:
        """Frees the donated arrays. A result with the shape of one of them inherits its cause."""
        donated_causes = collections.defaultdict(list)
        for array in jax.tree.leaves(donated):
            allocation = self._free(id(array))
            if allocation:
                donated_causes[array.shape, array.dtype].append(allocation.cause)

        def allocate_result(result: jax.ShapeDtypeStruct) -> Placeholder:
            inheritable = donated_causes[result.shape, result.dtype]
            result_cause = inheritable.pop(0) if inheritable else cause
            return self.allocate(result.shape, result.dtype, result.sharding, result_cause)

        return jax.tree.map(allocate_result, program.result_shapes)

    def _program(self, jitted: jax.stages.Wrapped, arguments: tuple, mesh: Mesh) -> Compiled:
        """Returns the compiled program for these arguments, and compiles it the first time."""
        leaves, structure = jax.tree.flatten(arguments)
        key = (jitted, mesh, structure, tuple(map(_cache_key, leaves)))
        if key not in self._programs:
            self._programs[key] = _compile(jitted, arguments, mesh, self.target)
        return self._programs[key]


def _mesh_of(sharding: NamedSharding) -> Mesh:
    assert isinstance(sharding.mesh, Mesh), "an array can't be placed on an abstract mesh"
    return sharding.mesh


def _cache_key(leaf: Hashable) -> Hashable:
    """Returns what about an argument decides the program. Of data, only shape and dtype do."""
    if isinstance(leaf, np.ndarray | np.generic | float):
        return np.shape(leaf), np.result_type(leaf)
    return leaf  # a `ShapeDtypeStruct`, or a static argument


def _compile(jitted: jax.stages.Wrapped, arguments: tuple, mesh: Mesh, target: Target) -> Compiled:
    platform = "cuda" if target.chip.is_gpu else "tpu"
    lowered = jitted.trace(*arguments).lower(lowering_platforms=(platform,))
    try:
        compiled = lowered.compile(QUICK_CODE if target.chip.is_gpu else None)
    except jax.errors.JaxRuntimeError as error:
        if "ptxas" in str(error) or "libdevice" in str(error):
            raise UserError(MISSING_EXTRA) from error
        raise

    def with_sharding(result: jax.ShapeDtypeStruct, sharding: Sharding) -> jax.ShapeDtypeStruct:
        if not isinstance(sharding, NamedSharding):
            sharding = NamedSharding(mesh, jax.P())
        return jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding)

    return Compiled(
        name=jitted.__name__,  # type: ignore[attr-defined]
        module=hlo.parse(compiled.as_text()),
        result_shapes=jax.tree.map(with_sharding, lowered.out_info, compiled.output_shardings),
        scratch_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


_active: Simulation | None = None


def current() -> Simulation | None:
    """Returns the dry run that is under way, if there is one."""
    return _active


@contextlib.contextmanager
def simulating(target: Target) -> Iterator[Simulation]:
    """Makes a new simulation of `target` the current one, on every thread."""
    global _active
    require(_active is None, "A dry run is already under way.")
    _active = Simulation(target)
    try:
        yield _active
    finally:
        _active = None


def record_choice(choice: Mapping[str, float]) -> None:
    """Lets a dry run report the first batch sizes that a planner chose in the current phase."""
    if _active:
        _active.choices.setdefault(profiling.current_phase(), dict(choice))
