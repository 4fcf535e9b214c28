"""A model's architecture as data. A family file translates `config.json` into these."""

from dataclasses import dataclass, replace

from tunix_like.kernels.rule import Rule
from tunix_like.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rule: Rule
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: AttentionSpec
    mlp: MLPSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    dim: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    max_positions: int

    def with_plain_attention(self) -> "ModelSpec":
        def plain(layer: LayerSpec) -> LayerSpec:
            return replace(layer, mixer=replace(layer.mixer, rule=replace(layer.mixer.rule, fused=False)))

        return replace(self, layers=tuple(map(plain, self.layers)))
