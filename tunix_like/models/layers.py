"""A decoder layer. Attribute names are those of Hugging Face checkpoints."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.models.layout import Layout
from tunix_like.models.modules import Linear, RMSNorm
from tunix_like.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec
from tunix_like.sharding import constrain

Tokens = Float[Array, "t d"]


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, model: ModelSpec) -> None:
        self.spec = spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(model.dim, queries, ("heads", "embed"), spec.qkv_bias)
        self.k_proj = Linear(model.dim, keys, ("heads", "embed"), spec.qkv_bias)
        self.v_proj = Linear(model.dim, keys, ("heads", "embed"), spec.qkv_bias)
        self.o_proj = Linear(queries, model.dim, ("embed", "heads"), spec.out_bias)
        if spec.qk_norm:
            self.q_norm = RMSNorm(spec.head_dim, model.norm_eps)
            self.k_norm = RMSNorm(spec.head_dim, model.norm_eps)

    def __call__(self, x: Tokens, layout: Layout, state: Any) -> tuple[Tokens, Any]:
        spec = self.spec
        q, k, v = (project(x).reshape(len(x), -1, spec.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        if spec.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = spec.rope.rotate(q, layout.positions), spec.rope.rotate(k, layout.positions)
        out, state = layout.attend(q, k, v, spec, state)
        return self.o_proj(out.reshape(len(x), -1)), state


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, model: ModelSpec) -> None:
        self.gate_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.up_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.down_proj = Linear(spec.width, model.dim, ("embed", "mlp"), spec.bias)

    def __call__(self, x: Tokens) -> Tokens:
        return self.down_proj(constrain(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), "batch", "mlp"))


class Layer(nnx.Module):
    def __init__(self, spec: LayerSpec, model: ModelSpec) -> None:
        self.input_layernorm = RMSNorm(model.dim, model.norm_eps)
        self.self_attn = Attention(spec.mixer, model)
        self.post_attention_layernorm = RMSNorm(model.dim, model.norm_eps)
        self.mlp = MLP(spec.mlp, model)

    def __call__(self, x: Tokens, layout: Layout, state: Any = None) -> tuple[Tokens, Any]:
        mixed, state = self.self_attn(self.input_layernorm(x), layout, state)
        x = constrain(x + mixed, "batch")
        return constrain(x + self.mlp(self.post_attention_layernorm(x)), "batch"), state
