"""Chooses the mesh on which a model samples fastest."""

import math

from jax.sharding import Mesh

from tunix_like.devices import chips, costs, memory, sharding
from tunix_like.models import placement
from tunix_like.models.decoder import Decoder
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.spec import AttentionSpec

# The sampler's copy of the weights may take this share of a device's free memory. Training needs
# the rest.
COPY_SHARE = 0.25
# The decode batch that a mesh is chosen for, over all devices.
USUAL_DECODE_BATCH = 256


def decoding_mesh(model: LanguageModel) -> Mesh:
    """Returns the model's devices, with the FSDP axis shared out between "data" and "tp".

    Under FSDP, every decoded token would gather all the weights again. Of the meshes on which a
    copy of the weights is small beside the free memory, this takes the fastest. It keeps FSDP
    only where no other mesh fits at all.
    """
    if model.mesh.shape["fsdp"] == 1 or not isinstance(model, Decoder):
        return model.mesh
    spare_bytes = memory.spare_bytes(model.mesh)
    sizes = {mesh: _copy_bytes(model, mesh) for mesh in _meshes_without_fsdp(model)}
    roomy = [mesh for mesh, size in sizes.items() if size <= COPY_SHARE * spare_bytes]
    if roomy:
        return min(roomy, key=lambda mesh: _seconds_per_token(model, mesh, sizes[mesh]))
    smallest = min(sizes, key=lambda mesh: sizes[mesh])
    return smallest if sizes[smallest] <= 2 * COPY_SHARE * spare_bytes else model.mesh


def _meshes_without_fsdp(model: Decoder) -> list[Mesh]:
    data, fsdp, expert, tp = model.mesh.devices.shape
    meshes = []
    for factor in range(1, fsdp + 1):
        if fsdp % factor or any(mlp.width % (tp * factor) for mlp in model.spec.expert_layers):
            continue
        devices = model.mesh.devices.reshape(data * fsdp // factor, 1, expert, tp * factor)
        mesh = Mesh(devices, sharding.MESH_AXES)
        if factor == 1 or _keeps_tp_within_a_slice(mesh):
            meshes.append(mesh)
    return meshes


def _keeps_tp_within_a_slice(mesh: Mesh) -> bool:
    """A slice is the devices with fast links between them: a TPU slice, or the GPUs of a host."""
    groups = mesh.devices.reshape(-1, mesh.shape["tp"])
    slices = [{getattr(device, "slice_index", 0) for device in group} for group in groups]
    return all(len(indices) == 1 for indices in slices)


def _copy_bytes(model: Decoder, mesh: Mesh) -> int:
    total = 0
    for variable in model.variables().values():
        value = variable.get_value()
        shard = placement.sharding_on(mesh, variable).shard_shape(value.shape)
        total += math.prod(shard) * min(value.dtype.itemsize, model.compute_dtype.itemsize)
    return total


def _seconds_per_token(model: Decoder, mesh: Mesh, weight_bytes: int) -> float:
    """Estimates the time to read the weights, and that of the two all-reduces in each layer."""
    chip = chips.identify(mesh.devices.flat[0])
    tp = mesh.shape["tp"]
    if chip is None:  # Of a CPU or an unknown chip, assume only that collectives are slow.
        return tp
    mixers = [layer.mixer for layer in model.spec.layers]
    if any(isinstance(mixer, AttentionSpec) and mixer.kv_heads % tp for mixer in mixers):
        return 1 + tp  # Every device along "tp" would hold and read the whole cache.

    all_reduce = 0.0
    if tp > 1:
        tokens = USUAL_DECODE_BATCH / sharding.shard_count(mesh)
        received = 2 * tokens * model.spec.dim * model.compute_dtype.itemsize * (tp - 1) / tp
        host_count = len({device.process_index for device in mesh.devices[0, 0, 0]})
        all_reduce = costs.collective_seconds(received, chip, tp, host_count)
    return weight_bytes / chip.bandwidth + 2 * len(model.spec.layers) * all_reduce
