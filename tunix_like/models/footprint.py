"""The memory that a model's passes take on one device, for planning. The factors are fitted to compiled programs.

`tokens` are those on one data shard, and `slots` the places of the view in which they attend.
"""

import collections
import math

from tunix_like.devices import sharding
from tunix_like.kernels.attention import QUERY_BLOCK
from tunix_like.models.snapshot import Part, Snapshot
from tunix_like.models.spec import AttentionSpec, LayerSpec


def _products(model: Snapshot, layer: LayerSpec, tokens: float) -> float:
    """The results of a layer's matrix products."""
    split = layer.mixer.widths[0] + 2 * layer.mlp.width * layer.mlp.active
    width = 2 * model.spec.dim + split / sharding.shard_count(model.mesh, "heads")
    return tokens * width * model.compute_dtype.itemsize


def _view(model: Snapshot, layer: LayerSpec, slots: float) -> float:
    """One array of a layer's queries, laid out in whole sequences."""
    return (
        slots
        * layer.mixer.widths[1]
        * model.compute_dtype.itemsize
        / sharding.shard_count(model.mesh, "heads")
    )


def _is_plain(layer: LayerSpec) -> bool:
    return isinstance(layer.mixer, AttentionSpec) and not layer.mixer.options.kernels


def kept_by_layers(model: Snapshot, tokens: float, slots: float) -> float:
    """What all layers keep for the backward pass, when they are not recomputed. Plain attention keeps nothing."""
    return sum(
        count
        * (
            _products(model, layer, tokens)
            + (0 if _is_plain(layer) else 1.05 * _view(model, layer, slots))
        )
        for layer, count in collections.Counter(model.spec.layers).items()
    )


def layer_scratch(
    model: Snapshot, tokens: float, slots: float, width: float, backward: bool
) -> float:
    """What the most demanding layer needs while it runs, for sequences of up to `width` tokens."""
    most = 0.0
    for layer, part in dict(zip(model.spec.layers, model.layers, strict=True)).items():
        activations = _products(model, layer, tokens) + 3 * _view(model, layer, slots)
        if _is_plain(layer):
            assert isinstance(layer.mixer, AttentionSpec)
            heads = layer.mixer.heads / sharding.shard_count(model.mesh, "heads")
            activations += (
                2 * 4 * heads * slots * min(width, QUERY_BLOCK)
            )  # float32 scores, and their softmax
        weights = whole_matrices(model, part)
        gradient = weights if backward and not _is_adapted(part) else 0
        is_rebuilt = model.mesh.shape["fsdp"] > 1 or is_quantised(part)
        most = max(
            most, (2 if backward else 1) * activations + gradient + (weights if is_rebuilt else 0)
        )
    return most


def is_quantised(part: Part) -> bool:
    return any(name.endswith("scales") for name in part.frozen)


def _is_adapted(part: Part) -> bool:
    return any(name.endswith("lora_A") for name in part.trained)


def whole_matrices(model: Snapshot, part: Part) -> float:
    """A layer's matrices in the compute type, once FSDP has gathered them or their codes are decoded."""
    count = 0
    for weight in (part.trained | part.frozen).values():
        per_byte = 2 if weight.dtype == "uint8" else 1
        count += per_byte * math.prod(weight.shape)
    return count * model.compute_dtype.itemsize / sharding.shard_count(model.mesh, "partial")


def logits(model: Snapshot, tokens: float) -> float:
    return 4 * tokens * model.spec.vocab_size / sharding.shard_count(model.mesh, "vocab")


def head_matrix(model: Snapshot) -> float:
    """The head's whole matrix in the compute type, which is also the size of its gradient."""
    return logits(model, model.spec.dim) / 4 * model.compute_dtype.itemsize


def gathered_head(model: Snapshot) -> float:
    return head_matrix(model) if model.mesh.shape["fsdp"] > 1 else 0
