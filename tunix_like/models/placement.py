"""Moves and copies weights from device to device."""

import dataclasses
import math

import jax
from flax import nnx
from jax.sharding import Mesh

from tunix_like.devices import arrays, chips, costs, memory, sharding
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.snapshot import Binding, Part, Snapshot, Weights

# The sampler's own copy of the weights may take this share of a device's free memory. Training needs the rest.
COPY_SHARE = 0.25
# The decode batch that a mesh is chosen for, over all devices.
USUAL_DECODE_BATCH = 256


def move(model: Decoder, mesh: Mesh) -> None:
    """In place, a weight at a time."""
    if mesh == model.mesh:
        return
    for variable in variables(model).values():
        value = variable.get_value()
        variable.set_value(
            arrays.copy_to(value, sharding.named(mesh, variable.axes, value.shape), arrays.WEIGHTS)
        )
    model.mesh = mesh


def decoding_mesh(model: Decoder) -> Mesh:
    """The model's devices, with the FSDP axis shared out between data and tensor parallelism.

    Under FSDP, every decoded token would gather all the weights again. Of the layouts whose copy of the weights is
    small beside the free memory, this takes the fastest. It keeps FSDP only where no other layout fits at all.
    """
    data, fsdp, expert, tensor = model.mesh.devices.shape
    if fsdp == 1:
        return model.mesh
    spare_bytes, experts = memory.spare_bytes(model.mesh), model.spec.expert_layers
    meshes = [
        Mesh(
            model.mesh.devices.reshape(data * fsdp // factor, 1, expert, tensor * factor),
            sharding.MESH_AXES,
        )
        for factor in range(1, fsdp + 1)
        if fsdp % factor == 0 and all(mlp.width % (tensor * factor) == 0 for mlp in experts)
    ]
    meshes = [
        mesh for mesh in meshes if mesh.shape["tp"] == tensor or _keeps_tp_within_a_slice(mesh)
    ]
    sizes = {mesh: _copy_bytes(model, mesh) for mesh in meshes}
    if small := [mesh for mesh in meshes if sizes[mesh] <= COPY_SHARE * spare_bytes]:
        return min(small, key=lambda mesh: _seconds_per_token(model, mesh, sizes[mesh]))
    smallest = min(meshes, key=sizes.__getitem__)
    return smallest if sizes[smallest] <= 2 * COPY_SHARE * spare_bytes else model.mesh


def _keeps_tp_within_a_slice(mesh: Mesh) -> bool:
    """A slice is the devices with fast links between them: one of a TPU's, or the GPUs of a host."""
    groups = mesh.devices.reshape(-1, mesh.shape["tp"])
    return all(
        len({getattr(device, "slice_index", 0) for device in group}) == 1 for group in groups
    )


def _copy_bytes(model: Decoder, mesh: Mesh) -> int:
    total = 0
    for variable in variables(model).values():
        value = variable.get_value()
        piece = sharding.named(mesh, variable.axes, value.shape).shard_shape(value.shape)
        total += math.prod(piece) * min(value.dtype.itemsize, model.compute_dtype.itemsize)
    return total


def _seconds_per_token(model: Decoder, mesh: Mesh, weight_bytes: int) -> float:
    """What the layout decides of a token's time: reading the weights, and two all-reduces in each layer."""
    chip, tensor = chips.identify(mesh.devices.flat[0]), mesh.shape["tp"]
    if chip is None:  # of a CPU or an unknown chip, assume only that collectives are slow
        return tensor
    if any(getattr(layer.mixer, "kv_heads", tensor) % tensor for layer in model.spec.layers):
        return 1 + tensor  # every device of the tensor axis would hold and read the whole cache
    tokens = USUAL_DECODE_BATCH / sharding.shard_count(mesh)
    received = 2 * tokens * model.spec.dim * model.compute_dtype.itemsize * (tensor - 1) / tensor
    host_count = len({device.process_index for device in mesh.devices[0, 0, 0]})
    all_reduce = costs.collective_seconds(received, chip, tensor, host_count) if tensor > 1 else 0
    return weight_bytes / chip.bandwidth + 2 * len(model.spec.layers) * all_reduce


def trainable_copy(model: Decoder) -> Decoder:
    """A model that can be trained apart from this one. Frozen weights are shared."""
    copy = nnx.clone(model)
    binding = Binding(copy)
    for name, weights in binding.snapshot().trained.items():
        placements = {key: value.sharding for key, value in weights.items()}
        binding.assign({name: arrays.copy_to(weights, placements, arrays.WEIGHTS)})
    return copy


class Mover:
    """Puts snapshots on other meshes. Frozen weights move once, and all roles on a mesh then share them."""

    def __init__(self) -> None:
        self._frozen: dict[tuple[int, Mesh], tuple[jax.Array, jax.Array]] = {}

    def to(self, snapshot: Snapshot, mesh: Mesh) -> Snapshot:
        if mesh == snapshot.mesh:
            return snapshot

        def placed(part: Part, weights: Weights) -> Weights:
            targets = {
                name: sharding.named(mesh, part.blueprint.axes[name], x.shape)
                for name, x in weights.items()
            }
            return arrays.copy_to(weights, targets)

        def move_part(part: Part) -> Part:
            new = {name: x for name, x in part.frozen.items() if (id(x), mesh) not in self._frozen}
            self._frozen |= {
                (id(new[name]), mesh): (new[name], x) for name, x in placed(part, new).items()
            }
            frozen = {name: self._frozen[id(x), mesh][1] for name, x in part.frozen.items()}
            return Part(part.blueprint, placed(part, part.trained), frozen)

        with sharding.reserved(snapshot.mesh, mesh):
            layers = tuple(map(move_part, snapshot.layers))
            return dataclasses.replace(
                snapshot, ends=move_part(snapshot.ends), layers=layers, mesh=mesh
            )
