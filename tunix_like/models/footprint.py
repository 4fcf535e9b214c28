"""Estimates the bytes that a model's passes take on one device, for planning.

The factors are fitted to compiled programs. `tokens` are those on one data shard, and `cells` are
the places, with padding, of the whole sequences in which they attend.
"""

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tunix_like.devices import sharding
from tunix_like.kernels.attention import QUERY_BLOCK
from tunix_like.models.decoder import Decoder
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.module_checks import PROBE_LENGTH
from tunix_like.models.own_model import OwnModel
from tunix_like.models.spec import AttentionSpec, LayerSpec
from tunix_like.models.variables import Quantized, named_variables

FLOAT32_BYTES = 4


class Sizes(NamedTuple):
    """What one data shard holds of a micro-batch, with its padding."""

    tokens: float
    cells: float
    width: float  # The length of the longest sequence.
    targets: float  # The tokens that are scored.
    chunk: float  # The most targets that the head scores at once.


class LayerKind(NamedTuple):
    """Layers with one spec, and what their weights take."""

    spec: LayerSpec
    layer_count: int
    matrix_bytes: float  # In the compute type, once FSDP has gathered them or codes are decoded.
    is_quantised: bool
    trains_matrices: bool


class DecoderFootprint:
    """The memory model of one decoder.

    Args:
        trained: The names of the weights that get a gradient.
    """

    def __init__(self, model: Decoder, trained: Collection[str] = ()) -> None:
        self.spec = model.spec
        self._mesh = model.mesh
        self._itemsize = model.compute_dtype.itemsize
        self._head_shards = sharding.shard_count(model.mesh, "heads")
        self.trains_head = "embed_tokens.weight" in trained or "lm_head.weight" in trained
        # An adapter's logits are added to the head's, and DoRA keeps their sum for its gradient.
        self._adapter_logits = int(model.head.adapter.is_adapted)
        self._kept_dora_logits = int(model.head.adapter.lora_magnitude is not None)

        trains_matrices = any(name.endswith(("_proj.weight", "_proj")) for name in trained)
        counts = collections.Counter(model.spec.layers)
        self.kinds: dict[LayerSpec, LayerKind] = {}
        for spec, count in counts.items():
            variables = named_variables(model.layers[model.spec.layers.index(spec)]).values()
            values = [variable.get_value() for variable in variables]
            # A uint8 holds two 4-bit codes.
            weights = sum(math.prod(v.shape) * (2 if v.dtype == "uint8" else 1) for v in values)
            matrix_bytes = weights * self._itemsize / sharding.shard_count(model.mesh, "partial")
            is_quantised = any(isinstance(variable, Quantized) for variable in variables)
            self.kinds[spec] = LayerKind(spec, count, matrix_bytes, is_quantised, trains_matrices)

        # The layers below the lowest trained weight keep nothing for a backward pass.
        layer_count = len(model.spec.layers)
        lowest = min((_depth(name, layer_count) for name in trained), default=0)
        self.backward_share = (layer_count - lowest) / layer_count

    def peak_bytes(self, sizes: Sizes, training: bool, recompute: bool) -> float:
        """What one micro-batch takes at its peak, apart from the weights and their gradient."""
        residual = sizes.tokens * self.spec.dim * self._itemsize
        layer = self.layer_scratch(sizes.tokens, sizes.cells, sizes.width, backward=training)
        head = (1.25 + self._adapter_logits) * self.logits(sizes.chunk) + self.gathered_head
        if not training:
            return 3 * residual + max(layer, head)

        if self.trains_head:
            head += self.head_matrix
        logit_copies = 3 if self.spec.logit_cap else 1  # A cap keeps its input and its output.
        logit_copies += self._kept_dora_logits
        layer_count = len(self.spec.layers)
        kept = self._kept_by_layers(sizes.tokens, sizes.cells)
        if recompute:
            layer += kept / layer_count
            head += logit_copies * self.logits(sizes.chunk)
            kept = layer_count * residual
        else:
            head += logit_copies * self.logits(sizes.targets)
        return self.backward_share * kept + 4 * residual + max(layer, head)

    def _kept_by_layers(self, tokens: float, cells: float) -> float:
        """What all layers keep for the backward pass, if they are not recomputed."""
        total = 0.0
        for kind in self.kinds.values():
            kept = self._products(kind.spec, tokens)
            if not _has_plain_attention(kind.spec):  # A fused kernel keeps its output.
                kept += 1.05 * self._sequences(kind.spec, cells)
            total += kind.layer_count * kept
        return total

    def layer_scratch(self, tokens: float, cells: float, width: float, backward: bool) -> float:
        """What the most demanding layer needs while it runs, on sequences of up to `width`."""
        most = 0.0
        for kind in self.kinds.values():
            needed = self._products(kind.spec, tokens) + 3 * self._sequences(kind.spec, cells)
            if isinstance(kind.spec.mixer, AttentionSpec) and _has_plain_attention(kind.spec):
                scores = kind.spec.mixer.heads / self._head_shards * cells * min(width, QUERY_BLOCK)
                needed += 2 * FLOAT32_BYTES * scores  # The scores, and their softmax.
            if backward:
                needed *= 2
            if backward and kind.trains_matrices:
                needed += kind.matrix_bytes
            if self._mesh.shape["fsdp"] > 1 or kind.is_quantised:
                needed += kind.matrix_bytes
            most = max(most, needed)
        return most

    def logits(self, tokens: float) -> float:
        """The float32 logits of that many tokens."""
        vocab_shards = sharding.shard_count(self._mesh, "vocab")
        if self.spec.vocab_size % vocab_shards:  # Then each device has the whole head.
            vocab_shards = 1
        return FLOAT32_BYTES * tokens * self.spec.vocab_size / vocab_shards

    @property
    def head_matrix(self) -> float:
        """The head's whole matrix in the compute type, which is also the size of its gradient."""
        return self.logits(self.spec.dim) / FLOAT32_BYTES * self._itemsize

    @property
    def gathered_head(self) -> float:
        """The copy of the head that FSDP makes."""
        return self.head_matrix if self._mesh.shape["fsdp"] > 1 else 0

    def _products(self, layer: LayerSpec, tokens: float) -> float:
        """The results of a layer's matrix products."""
        sharded_width = layer.mixer.projected_width + 2 * layer.mlp.width * layer.mlp.active
        return tokens * (2 * self.spec.dim + sharded_width / self._head_shards) * self._itemsize

    def _sequences(self, layer: LayerSpec, cells: float) -> float:
        """One array of a layer's queries, laid out in whole sequences."""
        return cells * layer.mixer.mixed_width * self._itemsize / self._head_shards


class OwnModelFootprint:
    """The memory model of a user's module, which runs on padded sequences in one program."""

    def __init__(self, model: OwnModel) -> None:
        self._vocab_size = model.vocab_size
        self._returns_logits = not model.module.has_separate_head
        # What a sequence keeps for the backward pass is quadratic in its length.
        widths = [PROBE_LENGTH // 4, PROBE_LENGTH // 2, PROBE_LENGTH]
        kept = [model.kept_bytes(width) for width in widths]
        self._quadratic, self._linear, _ = np.maximum(np.polyfit(widths, kept, 2), 0)

    def peak_bytes(self, sizes: Sizes, training: bool, recompute: bool) -> float:
        """Recomputing saves nothing here, since the whole module is one stage."""
        activations = sizes.cells * (self._linear + self._quadratic * sizes.width)
        logits = self.logits(sizes.targets + sizes.chunk)
        if self._returns_logits:
            logits += self.logits(sizes.cells + sizes.tokens)
        return (2 if training else 1) * (activations + logits)

    def logits(self, tokens: float) -> float:
        return FLOAT32_BYTES * tokens * self._vocab_size


Footprint = DecoderFootprint | OwnModelFootprint


def footprint_of(model: LanguageModel, trained: Collection[str] = ()) -> Footprint:
    if isinstance(model, OwnModel):
        return OwnModelFootprint(model)
    assert isinstance(model, Decoder)
    return DecoderFootprint(model, trained)


def _has_plain_attention(layer: LayerSpec) -> bool:
    return isinstance(layer.mixer, AttentionSpec) and not layer.mixer.options.kernels


def _depth(name: str, layer_count: int) -> int:
    """Returns the number of layers that come before a weight."""
    module, _, rest = name.partition(".")
    if module == "layers":
        return int(rest.partition(".")[0])
    return layer_count if module in ("norm", "lm_head", "tied_head", "head_rows", "score") else 0
