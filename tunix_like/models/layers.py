"""A decoder layer and its feed-forward parts. Attribute names are those of Hugging Face checkpoints."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.devices import sharding
from tunix_like.devices.sharding import constrain
from tunix_like.kernels.experts import routed
from tunix_like.kernels.matmul import contract_wide
from tunix_like.models.layout import Layout
from tunix_like.models.mixers import Attention, GatedDelta
from tunix_like.models.modules import Constant, Linear, RMSNorm, Tokens, Weight, parameter
from tunix_like.models.spec import AttentionSpec, MLPSpec, ModelSpec
from tunix_like.models.stream import Stream, wiring

ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, model: ModelSpec) -> None:
        self.spec = spec
        self.gate_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.up_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.down_proj = Linear(spec.width, model.dim, ("embed", "mlp"), spec.bias)

    def __call__(self, x: Tokens) -> tuple[Tokens, None]:
        hidden = ACTIVATIONS[self.spec.activation](self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(constrain(hidden, "batch", "mlp")), None


class Experts(nnx.Module):
    """A checkpoint has a tensor for each expert. Here they are stacked, under `experts`."""

    def __init__(self, spec: MLPSpec, model: ModelSpec) -> None:
        self.spec, self.gate = spec, Weight((spec.experts, model.dim), (None, None))
        self.experts = nnx.Dict(
            gate_proj=parameter((spec.experts, spec.width, model.dim), ("expert", "mlp", "embed")),
            up_proj=parameter((spec.experts, spec.width, model.dim), ("expert", "mlp", "embed")),
            down_proj=parameter((spec.experts, model.dim, spec.width), ("expert", "embed", "mlp")),
        )

    def __call__(self, x: Tokens) -> tuple[Tokens, Float[Array, "t 2 e"]]:
        """Also gives the router's probabilities, and 1 for each expert that was chosen."""
        spec = self.spec
        probabilities = jax.nn.softmax(
            contract_wide("td,ed->te", x, self.gate.weight[...].astype(x.dtype))
        )
        shares, chosen = jax.lax.top_k(probabilities, spec.active)
        shares = shares / shares.sum(-1, keepdims=True) if spec.renormalize else shares

        def local(x: Array, chosen: Array, shares: Array, ids: Array, *weights: Any) -> Array:
            return routed(
                x, chosen - ids[0], shares, weights, ACTIVATIONS[spec.activation], spec.experts
            )[None]

        weights = [
            self.experts[name][...].astype(x.dtype)
            for name in ("gate_proj", "up_proj", "down_proj")
        ]
        axes = [("batch",)] * 3 + [
            ("expert",),
            ("expert", "mlp"),
            ("expert", "mlp"),
            ("expert", None, "mlp"),
        ]
        parts = sharding.per_shard(local, axes, ("partial", "batch"))(
            x, chosen, shares, jnp.arange(spec.experts), *weights
        )
        return parts.sum(0), jnp.stack(
            [probabilities, jax.nn.one_hot(chosen, spec.experts).sum(1)], 1
        )


class Layer(nnx.Module):
    def __init__(self, model: ModelSpec, index: int) -> None:
        spec, norm = (
            model.layers[index],
            functools.partial(RMSNorm, model.dim, model.norm_eps, model.norm_offset),
        )
        self.gives, self.norms_after = tuple(wiring(model, index)[1]), model.norms_after
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = (
            Attention(spec.mixer, model) if isinstance(spec.mixer, AttentionSpec) else None
        )
        self.linear_attn = (
            None if isinstance(spec.mixer, AttentionSpec) else GatedDelta(spec.mixer, model)
        )
        self.mlp = (Experts if spec.mlp.experts else MLP)(spec.mlp, model)
        if model.norms_after:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        if model.layer_input_dim:
            self.per_layer_input_gate = Linear(model.dim, model.layer_input_dim, (None, "embed"))
            self.per_layer_projection = Linear(model.layer_input_dim, model.dim, ("embed", None))
            self.post_per_layer_input_norm = norm()
        self.layer_scalar = parameter((1,), (None,), Constant) if model.layer_scales else None

    def __call__(
        self, taken: Stream, layout: Layout, turns: Any, state: Any = None
    ) -> tuple[Stream, Any]:
        mixer: Any = self.self_attn or self.linear_attn
        x = constrain(taken["x"], "batch")  # this also lays out its gradient
        mixed, state, memory = mixer(
            self.input_layernorm(x), layout, turns, state, taken.get("memory")
        )
        # One name, post_attention_layernorm, stands for two places, according to the family.
        x = constrain(
            x + (self.post_attention_layernorm(mixed) if self.norms_after else mixed), "batch"
        )
        fed, routing = self.mlp(
            (self.pre_feedforward_layernorm if self.norms_after else self.post_attention_layernorm)(
                x
            )
        )
        x = x + (self.post_feedforward_layernorm(fed) if self.norms_after else fed)
        if "input" in taken:
            gated = (
                ACTIVATIONS[self.mlp.spec.activation](self.per_layer_input_gate(x)) * taken["input"]
            )
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        if self.layer_scalar is not None:
            x = x * self.layer_scalar[...].astype(x.dtype)
        given = {
            "x": constrain(x, "batch"),
            "memory": memory,
            "routing": None if routing is None else taken["routing"] + routing,
        }
        return {name: given[name] for name in self.gives}, state
