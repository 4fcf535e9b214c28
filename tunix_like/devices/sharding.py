"""Meshes, and the rules that place an array's logical axes on them."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tunix_like import background
from tunix_like.devices import simulation, topology
from tunix_like.errors import explaining_device_failures, require

Result = TypeVar("Result")
# A key of `LOGICAL_AXIS_RULES` for each of an array's first dimensions. None is not sharded.
Axes = Sequence[str | None]
MeshLike = Mesh | Mapping[str, int] | None

MESH_AXES = ("data", "fsdp", "expert", "tp")
# The mesh axes over which each logical axis is sharded.
LOGICAL_AXIS_RULES = {
    "batch": ("data", "fsdp"),
    "replica": ("data",),  # A batch whose features have the FSDP axis.
    "embed": ("fsdp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "expert": ("expert",),
    "samples": MESH_AXES,  # A batch that is dealt out to every device.
    "partial": ("expert", "tp"),  # The terms of a sum over experts and over their width.
}

_CURRENT_MESH: contextvars.ContextVar[Mesh] = contextvars.ContextVar("mesh")
_DEVICE_LOCKS: dict[int, threading.RLock] = {}


def make_mesh(mesh: MeshLike = None) -> Mesh:
    """Returns a mesh with all of `MESH_AXES`, from a mesh with some of them or from their sizes.

    Beside sizes, "first_device" says where in `jax.devices()` the mesh starts. The default is
    FSDP over all devices.
    """
    available = all_devices()
    if mesh is None:
        mesh = {"fsdp": len(available)}
    given = dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    first = given.pop("first_device", 0)
    require(
        set(given) <= set(MESH_AXES),
        f"A mesh's axes must be among {MESH_AXES}, but it has {tuple(given)}.",
    )
    sizes = tuple(given.get(axis, 1) for axis in MESH_AXES)
    if isinstance(mesh, Mesh):
        require_present(mesh)
        order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in given]
        devices = mesh.devices.transpose(order).reshape(sizes)
    else:
        end = first + math.prod(sizes)
        require(
            min(sizes) >= 1 and 0 <= first < end <= len(available),
            f"The mesh {mesh} needs {end} devices, and there are {len(available)}. "
            "Give positive sizes whose product is at most that.",
        )
        if end - first == len(available):  # Only the whole machine can be laid out by its wiring.
            devices = topology.arrange(available, sizes)
        else:
            devices = np.reshape(available[first:end], sizes)
    hosts_in_mesh = {device.process_index for device in devices.flat}
    require(
        hosts_in_mesh == {device.process_index for device in available},
        "On several hosts, every mesh must have devices on each of them.",
    )
    return Mesh(devices, MESH_AXES)


def all_devices() -> list[Any]:
    """Returns the devices of all hosts or, in a dry run, those of its target."""
    dry_run = simulation.current()
    return dry_run.devices if dry_run else jax.devices()


def require_present(mesh: Mesh) -> None:
    """Refuses a dry run's mesh outside of it, and a real mesh inside of it."""
    require(
        mesh.devices.flat[0] in all_devices(),
        "A dry run can't use real devices, and a model from a dry run has no weights. "
        "Load and use a dry run's models inside its `with` block, and give meshes there as sizes, "
        'such as {"fsdp": 4, "tp": 2}.',
    )


@contextlib.contextmanager
def reserved(*meshes: Mesh) -> Iterator[None]:
    """Keeps other threads off these devices.

    Programs that share devices must be launched in the same order on each of them, or they hang.
    """
    device_ids = {device_id for mesh in meshes for device_id in mesh.device_ids.flat}
    with contextlib.ExitStack() as stack:
        for device_id in sorted(device_ids):
            stack.enter_context(_DEVICE_LOCKS.setdefault(device_id, threading.RLock()))
        yield


def drop_stale_reservations() -> None:
    """Frees the devices that this thread still holds because Ctrl-C cut a `reserved` block short.

    Call it only outside of such blocks.
    """
    for device_id, lock in list(_DEVICE_LOCKS.items()):
        if lock._is_owned():  # type: ignore[attr-defined]
            _DEVICE_LOCKS[device_id] = threading.RLock()


@contextlib.contextmanager
def using(mesh: Mesh) -> Iterator[None]:
    """Makes `mesh` the current one, and reserves it."""
    background.raise_if_stopped()
    require_present(mesh)
    token = _CURRENT_MESH.set(mesh)
    try:
        with reserved(mesh), jax.set_mesh(mesh), explaining_device_failures():
            yield
    finally:
        _CURRENT_MESH.reset(token)


def current_mesh() -> Mesh:
    """Returns the mesh of the innermost `using` block."""
    return _CURRENT_MESH.get()


def shard_count(mesh: Mesh | AbstractMesh, axis: str = "batch") -> int:
    """Returns the number of pieces into which the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in LOGICAL_AXIS_RULES[axis])


def platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """Returns "cpu", "gpu" or "tpu" for a mesh, by default the one being traced for."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return jax.default_backend() if device is None else device.platform


def partition(
    mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int] | None = None
) -> PartitionSpec:
    """Turns logical axes into mesh axes. A dimension that does not divide is replicated."""
    mesh_axes: list[Sequence[str]] = []
    for i, axis in enumerate(axes):
        if axis is None or (shape is not None and shape[i] % shard_count(mesh, axis)):
            mesh_axes.append(())
        else:
            mesh_axes.append(LOGICAL_AXIS_RULES[axis])
    return normal_spec(mesh, mesh_axes)


def normal_spec(mesh: Mesh | AbstractMesh, mesh_axes: Sequence[Sequence[str]]) -> PartitionSpec:
    """Spells a spec as `jax.jit` spells those of its results, since another would compile again.

    That spelling has no axis of size 1, and no None at its end.
    """
    entries = [tuple(name for name in names if mesh.shape[name] > 1) for names in mesh_axes]
    while entries and not entries[-1]:
        entries.pop()
    return PartitionSpec(*(entry or None for entry in entries))


def named(mesh: Mesh, axes: Axes = (), shape: Sequence[int] | None = None) -> NamedSharding:
    """Returns the sharding of an array with these logical axes."""
    return NamedSharding(mesh, partition(mesh, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Within a program, shards `x` by its logical axes. Dimensions past `axes` are replicated."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition(mesh, axes, x.shape))


def per_shard(
    fn: Callable[..., Result], inputs: Sequence[Axes], output: Axes
) -> Callable[..., Result]:
    """Wraps `fn` in `jax.shard_map`, given the logical axes of its arguments and of its result.

    It then runs on each device's own piece, so its indices are local and no gather crosses devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return fn
    in_specs = tuple(partition(mesh, axes) for axes in inputs)
    return jax.shard_map(fn, in_specs=in_specs, out_specs=partition(mesh, output), check_vma=False)


def head_axis(kv_heads: int) -> str | None:
    """Returns the logical axis of attention heads, or None if `tp` does not divide their number."""
    mesh = jax.sharding.get_abstract_mesh()
    return "heads" if mesh.size > 1 and kv_heads % shard_count(mesh, "heads") == 0 else None
