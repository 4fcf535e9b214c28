"""A model's architecture as data. A family file translates `config.json` into these classes."""

from dataclasses import dataclass
from typing import Literal

from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.rope import Rope

Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Grouped-query attention."""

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
    reuses_kv: bool = False  # It reads the keys and values of the layer `LayerSpec.kv_layer`.

    @property
    def mixed_width(self) -> int:
        """The number of features that are mixed along the sequence for each token."""
        return self.heads * self.head_dim

    @property
    def projected_width(self) -> int:
        """The number of features that all its input projections give for each token."""
        gate_width = self.mixed_width if self.output_gate else 0
        return self.mixed_width + gate_width + 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """A gated delta rule (Yang et al. 2024, arXiv:2412.06464), after a short causal convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def mixed_width(self) -> int:
        """The number of the convolution's channels: the queries, keys and values of a token."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projected_width(self) -> int:
        """The number of features that its large input projections give for each token."""
        return self.mixed_width + self.value_heads * self.value_dim


MixerSpec = AttentionSpec | DeltaSpec


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    """A gated MLP, or a mixture of experts that each are one."""

    width: int
    activation: Activation = "silu"
    bias: bool = False
    experts: int = 0
    active: int = 1  # Each token goes to this many experts.
    renormalize: bool = False  # The chosen experts' weights are scaled to sum to 1.


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer: a token mixer (attention or a recurrence), and then an MLP."""

    mixer: MixerSpec
    mlp: MLPSpec
    kv_layer: int | None = None  # The earlier layer whose keys and values this one reuses.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A whole decoder."""

    vocab_size: int
    dim: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    norm_offset: float = 0.0  # It is added to each norm's stored weight.
    norms_after: bool = False  # The mixer's and the MLP's outputs are normalised too.
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    layer_input_dim: int = 0  # The size of the embedding that each layer of Gemma 4 also gets.
    layer_scales: bool = False  # Each layer's output is multiplied by a stored constant.
    overflows_float16: bool = False  # Its activations pass 65,504.
    # A regex for the stored tensors that the text model ignores. They are exported unchanged.
    unused_weights: str | None = None

    @property
    def expert_layers(self) -> list[MLPSpec]:
        """The MLPs that are mixtures of experts."""
        return [layer.mlp for layer in self.layers if layer.mlp.experts]
