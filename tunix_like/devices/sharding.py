"""Meshes, and the rules that place an array's logical axes on them."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tunix_like import background
from tunix_like.devices import simulation, topology
from tunix_like.errors import explaining_device_failures, require

Axes = Sequence[str | None]
MeshLike = Mesh | Mapping[str, int] | None

MESH_AXES = ("data", "fsdp", "expert", "tp")
LOGICAL_AXIS_RULES = {
    "batch": ("data", "fsdp"),
    "replica": ("data",),  # a batch whose features have the FSDP axis
    "embed": ("fsdp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "expert": ("expert",),
    "samples": MESH_AXES,  # a batch that is dealt out to every device
    "partial": ("expert", "tp"),  # the pieces of a sum over experts and over their width
}


def make_mesh(mesh: MeshLike = None) -> Mesh:
    """A mesh with every one of `MESH_AXES`, from a mesh with some of them or from their sizes.

    Beside sizes, "first_device" says where in `jax.devices()` the mesh starts. The default is FSDP over all devices.
    """
    available = all_devices()
    given = (
        {"fsdp": len(available)}
        if mesh is None
        else dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    )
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
        # Only the whole machine can be laid out by its wiring.
        whole = end - first == len(available)
        devices = (
            topology.arrange(available, sizes) if whole else np.reshape(available[first:end], sizes)
        )
    require(
        {device.process_index for device in devices.flat}
        == {device.process_index for device in available},
        "On several hosts, every mesh must have devices on each of them.",
    )
    return Mesh(devices, MESH_AXES)


def all_devices() -> list[Any]:
    """The devices of all hosts or, in a dry run, those of its target."""
    dry_run = simulation.current()
    return dry_run.devices if dry_run else jax.devices()


def require_present(mesh: Mesh) -> None:
    require(
        mesh.devices.flat[0] in all_devices(),
        "A dry run can't use real devices, and a model from a dry run has no weights. Load and use a dry run's models "
        'inside its `with` block, and give meshes there as sizes, such as {"fsdp": 4, "tp": 2}.',
    )


_CURRENT_MESH: contextvars.ContextVar[Mesh] = contextvars.ContextVar("mesh")
_DEVICE_LOCKS: dict[int, threading.RLock] = {}


@contextlib.contextmanager
def reserved(*meshes: Mesh) -> Iterator[None]:
    """Keeps other threads off these devices. Programs that share devices must launch in one order, or they hang."""
    with contextlib.ExitStack() as stack:
        for device in sorted({device for mesh in meshes for device in mesh.device_ids.flat}):
            stack.enter_context(_DEVICE_LOCKS.setdefault(device, threading.RLock()))
        yield


def drop_stale_reservations() -> None:
    """For a thread that is in no `reserved` block. Ctrl-C can keep such a block from ending, and so from unlocking."""
    for device, lock in list(_DEVICE_LOCKS.items()):
        if lock._is_owned():  # type: ignore[attr-defined]
            _DEVICE_LOCKS[device] = threading.RLock()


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
    """The mesh of the innermost `using` block."""
    return _CURRENT_MESH.get()


def shard_count(mesh: Mesh | AbstractMesh, axis: str = "batch") -> int:
    """The number of pieces into which the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in LOGICAL_AXIS_RULES[axis])


def platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """Returns "cpu", "gpu" or "tpu" for a mesh, by default the one being traced for."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return jax.default_backend() if device is None else device.platform


def partition(
    mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int] | None = None
) -> PartitionSpec:
    """Mesh axes for logical axes. A dimension that the mesh does not divide is replicated.

    Specs are spelled as `jax.jit` spells those of its outputs, since another spelling compiles again.
    """
    parts: list[Any] = []
    for i, axis in enumerate(axes):
        fits = axis is not None and (shape is None or shape[i] % shard_count(mesh, axis) == 0)
        parts.append(
            tuple(name for name in LOGICAL_AXIS_RULES[axis] if mesh.shape[name] > 1) or None
            if axis and fits
            else None
        )
    while parts and parts[-1] is None:
        parts.pop()
    return PartitionSpec(*parts)


def named(mesh: Mesh, axes: Axes = (), shape: Sequence[int] | None = None) -> NamedSharding:
    return NamedSharding(mesh, partition(mesh, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Lays out `x` on the current mesh. Dimensions past `axes` are replicated."""
    mesh = jax.sharding.get_abstract_mesh()
    return (
        x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, partition(mesh, axes, x.shape))
    )


def per_shard(fn: Callable[..., Any], inputs: Sequence[Axes], output: Axes) -> Callable[..., Any]:
    """`fn` run on each device's piece of its arguments, so that its indices are local and no gather crosses devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return fn
    specs = tuple(partition(mesh, axes) for axes in inputs)
    return jax.shard_map(fn, in_specs=specs, out_specs=partition(mesh, output), check_vma=False)


def head_axis(kv_heads: int) -> str | None:
    """The logical axis of attention heads: replicated when the tensor axis does not divide the key-value heads."""
    mesh = jax.sharding.get_abstract_mesh()
    return "heads" if mesh.size > 1 and kv_heads % shard_count(mesh, "heads") == 0 else None
