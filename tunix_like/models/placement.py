"""Moves and copies weights from device to device."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from tunix_like.devices import memory, sharding
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.snapshot import Binding, Part, Snapshot, Weights

COPY_SHARE = 0.15


def move(model: Decoder, mesh: Mesh) -> None:
    """In place, a weight at a time."""
    if mesh == model.mesh:
        return
    for variable in variables(model).values():
        value = variable.get_value()
        variable.set_value(jax.device_put(value, sharding.named(mesh, variable.axes, value.shape)))
    model.mesh = mesh


def decoding_mesh(model: Decoder) -> Mesh:
    """The model's devices, with FSDP turned into plain data parallelism if a whole copy is small beside their memory.

    Under FSDP, every decoded token would gather all the weights again. A LoRA run keeps its one copy of the base.
    """
    data, fsdp, expert, tensor = model.mesh.devices.shape
    copy = sum(v.get_value().size for v in variables(model).values()) * model.compute_dtype.itemsize / tensor
    if fsdp == 1 or model.source.lora or copy > COPY_SHARE * memory.spare_bytes(model.mesh):
        return model.mesh
    return Mesh(model.mesh.devices.reshape(data * fsdp, 1, expert, tensor), sharding.MESH_AXES)


def trainable_copy(model: Decoder) -> Decoder:
    """A model that can be trained apart from this one. Frozen weights are shared."""
    copy = nnx.clone(model)
    binding = Binding(copy)
    with sharding.using(model.mesh):
        binding.assign(jax.tree.map(jnp.copy, binding.snapshot().trained))
    return copy


class Mover:
    """Puts snapshots on other meshes. Frozen weights move once, and all roles on a mesh then share them."""

    def __init__(self) -> None:
        self._frozen: dict[tuple[int, Mesh], tuple[jax.Array, jax.Array]] = {}

    def to(self, snapshot: Snapshot, mesh: Mesh) -> Snapshot:
        if mesh == snapshot.mesh:
            return snapshot

        def placed(part: Part, weights: Weights) -> Weights:
            targets = {name: sharding.named(mesh, part.blueprint.axes[name], x.shape) for name, x in weights.items()}
            # Where meshes overlap, an alias would be deleted when training donates its original.
            return jax.device_put(weights, targets, may_alias=False)

        def move_part(part: Part) -> Part:
            new = {name: x for name, x in part.frozen.items() if (id(x), mesh) not in self._frozen}
            self._frozen |= {(id(new[name]), mesh): (new[name], x) for name, x in placed(part, new).items()}
            frozen = {name: self._frozen[id(x), mesh][1] for name, x in part.frozen.items()}
            return Part(part.blueprint, placed(part, part.trained), frozen)

        with sharding.reserved(snapshot.mesh, mesh):
            layers = tuple(map(move_part, snapshot.layers))
            return dataclasses.replace(snapshot, ends=move_part(snapshot.ends), layers=layers, mesh=mesh)
