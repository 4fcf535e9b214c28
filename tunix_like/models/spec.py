"""A model's architecture as data. A family file translates `config.json` into these."""

from dataclasses import dataclass
from typing import Literal

from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.rope import Rope

Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    options: AttentionOptions
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    output_gate: bool = False
    borrows: bool = (
        False  # it has no keys or values of its own; `LayerSpec.lender` says whose it reads
    )

    @property
    def widths(self) -> tuple[int, int]:
        """Of all its projections together, and of what it mixes."""
        queries = self.heads * self.head_dim
        return (1 + self.output_gate) * queries + 2 * self.kv_heads * self.head_dim, queries


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """A gated delta rule (Yang et al. 2024, arXiv:2412.06464), after a short causal convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def widths(self) -> tuple[int, int]:
        return self.channels + self.value_heads * self.value_dim, self.channels


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    width: int
    activation: Activation = "silu"
    bias: bool = False
    experts: int = 0  # if there are any, each has this width
    active: int = 1
    renormalize: bool = False  # whether the chosen experts' weights are made to sum to 1


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaSpec
    mlp: MLPSpec
    lender: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    dim: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    norm_offset: float = 0.0  # added to each norm's stored weight
    norms_after: bool = False  # the mixer's and the MLP's outputs are normalised too
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    layer_input_dim: int = 0  # of an embedding that each layer gets of its own
    layer_scales: bool = False
    overflows_float16: bool = (
        False  # its activations pass 65,504, so a GPU without bfloat16 runs it in float32
    )
    unused_weights: str | None = (
        None  # a regex for stored tensors that the text model ignores; they export unchanged
    )

    @property
    def expert_layers(self) -> list[MLPSpec]:
        return [layer.mlp for layer in self.layers if layer.mlp.experts]
