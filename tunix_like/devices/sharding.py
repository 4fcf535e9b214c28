"""Meshes, and the rules that place an array's logical axes on them."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tunix_like.errors import explaining_device_failures, require

Axes = Sequence[str | None]
Program = TypeVar("Program", bound=Callable[..., Any])
MeshLike = Mesh | Mapping[str, int] | None

MESH_AXES = ("data", "fsdp", "expert", "tp")
RULES = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "expert": ("expert",),
    "partial": ("expert", "tp"),  # the pieces of a sum over experts and over their width
}


def make_mesh(mesh: MeshLike = None) -> Mesh:
    """A mesh with every one of `MESH_AXES`, from a mesh with some of them or from their sizes.

    Beside sizes, "first_device" says where in `jax.devices()` the mesh starts. The default is FSDP over all devices.
    """
    given = {"fsdp": jax.device_count()} if mesh is None else dict(mesh.shape if isinstance(mesh, Mesh) else mesh)
    first = given.pop("first_device", 0)
    require(set(given) <= set(MESH_AXES), f"A mesh's axes must be among {MESH_AXES}, but it has {tuple(given)}.")
    sizes = tuple(given.get(axis, 1) for axis in MESH_AXES)
    if isinstance(mesh, Mesh):
        order = [mesh.axis_names.index(axis) for axis in MESH_AXES if axis in given]
        devices = mesh.devices.transpose(order).reshape(sizes)
    else:
        end = first + math.prod(sizes)
        require(
            min(sizes) >= 1 and 0 <= first < end <= jax.device_count(),
            f"The mesh {mesh} needs {end} devices, and there are {jax.device_count()}. "
            "Give positive sizes whose product is at most that.",
        )
        # Only the whole machine can be laid out by its wiring.
        whole = end - first == jax.device_count()
        devices = (
            mesh_utils.create_device_mesh(sizes, allow_split_physical_axes=True)
            if whole
            else np.reshape(jax.devices()[first:end], sizes)
        )
    hosts = {device.process_index for device in devices.flat}
    require(len(hosts) == jax.process_count(), "On several hosts, every mesh must have devices on each of them.")
    return Mesh(devices, MESH_AXES)


_DEVICE_LOCKS: dict[int, threading.RLock] = {}


@contextlib.contextmanager
def reserved(*meshes: Mesh) -> Iterator[None]:
    """Keeps other threads off these devices. Programs that share devices must launch in one order, or they hang."""
    with contextlib.ExitStack() as stack:
        for device in sorted({device for mesh in meshes for device in mesh.device_ids.flat}):
            stack.enter_context(_DEVICE_LOCKS.setdefault(device, threading.RLock()))
        yield


@contextlib.contextmanager
def using(mesh: Mesh) -> Iterator[None]:
    """Makes `mesh` the current one, and reserves it."""
    with reserved(mesh), jax.set_mesh(mesh), explaining_device_failures():
        yield


def shard_count(mesh: Mesh | AbstractMesh, axis: str = "batch") -> int:
    """The number of pieces into which the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def platform(mesh: Mesh | AbstractMesh | None = None) -> str:
    """Returns "cpu", "gpu" or "tpu" for a mesh, by default the one being traced for."""
    device = (mesh or jax.sharding.get_abstract_mesh()).abstract_mesh.abstract_device
    return jax.default_backend() if device is None else device.platform


def paced(program: Program) -> Program:
    """For a program that is launched once a layer. On several CPU devices, each call is waited for.

    They share one pool of threads. Launches that wait in a full queue can take all of it, and starve a collective.
    """

    @functools.wraps(program)
    def launch(*args: Any, **kwargs: Any) -> Any:
        result = program(*args, **kwargs)
        return (
            jax.block_until_ready(result)
            if jax.sharding.get_abstract_mesh().size > 1 and platform() == "cpu"
            else result
        )

    return cast(Program, launch)


def partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: Sequence[int] | None = None) -> PartitionSpec:
    """Mesh axes for logical axes. A dimension that the mesh does not divide is replicated.

    Specs are spelled as `jax.jit` spells those of its outputs, since another spelling compiles again.
    """
    parts: list[Any] = []
    for i, axis in enumerate(axes):
        fits = axis is not None and (shape is None or shape[i] % shard_count(mesh, axis) == 0)
        parts.append(tuple(name for name in RULES[axis] if mesh.shape[name] > 1) or None if axis and fits else None)
    while parts and parts[-1] is None:
        parts.pop()
    return PartitionSpec(*parts)


def named(mesh: Mesh, axes: Axes = (), shape: Sequence[int] | None = None) -> NamedSharding:
    return NamedSharding(mesh, partition(mesh, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Lays out `x` on the current mesh. Dimensions past `axes` are replicated."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, partition(mesh, axes, x.shape))


def put(tree: Any, mesh: Mesh, *axes: str | None) -> Any:
    """Places host arrays, which every process holds whole, on the mesh."""

    def place(value: Any) -> jax.Array:
        array = np.asarray(value)
        return jax.make_array_from_callback(
            array.shape, named(mesh, axes[: array.ndim], array.shape), array.__getitem__
        )

    return jax.tree.map(place, tree)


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


def fetch(x: jax.Array) -> np.ndarray:
    """The whole array on the host. All hosts must ask for it together."""
    if not x.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    if len(x.devices()) == 1 and jax.default_backend() == "cpu":
        return np.asarray(x)  # the same memory
    # JAX keeps an array's host copy for as long as the array lives, so it is a temporary one that is fetched.
    return np.asarray(jax.numpy.copy(x))
