"""A decoder layer. Attribute names are those of Hugging Face checkpoints."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from tunix_like.devices.sharding import constrain
from tunix_like.kernels import remat
from tunix_like.models.language_model import Residual
from tunix_like.models.layout import LayerCache, Layout, VisibleKV
from tunix_like.models.mixers import Attention, GatedDeltaNet
from tunix_like.models.mlp import ACTIVATIONS, MLP, MixtureOfExperts
from tunix_like.models.modules import Linear, RMSNorm
from tunix_like.models.rope import CosSin
from tunix_like.models.spec import AttentionSpec, ModelSpec
from tunix_like.models.variables import Constant, declare


class LayerInputs(NamedTuple):
    """What a layer gets beside the residual stream and its cache."""

    layout: Layout
    cos_sin: CosSin | None  # A recurrent layer has no RoPE.
    reused_kv: VisibleKV | None  # An earlier layer's, if this one has none of its own.
    embedding: Float[Array, "tokens layer_input_dim"] | None  # Gemma 4 has one for each layer.


class LayerOutput(NamedTuple):
    residual: Residual
    cache: LayerCache
    kv: VisibleKV | None  # It is given only if a later layer reuses it.


class DecoderLayer(nnx.Module):
    """A pre-norm block: `x += mixer(norm(x))`, and then `x += mlp(norm(x))`."""

    def __init__(self, model: ModelSpec, index: int) -> None:
        def norm() -> RMSNorm:
            return RMSNorm(model.dim, model.norm_eps, model.norm_offset)

        spec = model.layers[index]
        self.norms_after = model.norms_after
        self.shares_kv = any(layer.kv_layer == index for layer in model.layers)
        self.input_layernorm = norm()
        self.post_attention_layernorm = norm()
        if isinstance(spec.mixer, AttentionSpec):
            self.self_attn = Attention(spec.mixer, model)
        else:
            self.linear_attn = GatedDeltaNet(spec.mixer, model)
        self.mlp = MixtureOfExperts(spec.mlp, model) if spec.mlp.experts else MLP(spec.mlp, model)
        if model.norms_after:
            self.pre_feedforward_layernorm = norm()
            self.post_feedforward_layernorm = norm()
        if model.layer_input_dim:
            self.per_layer_input_gate = Linear(model.dim, model.layer_input_dim, (None, "embed"))
            self.per_layer_projection = Linear(model.layer_input_dim, model.dim, ("embed", None))
            self.post_per_layer_input_norm = norm()
        self.layer_scalar = declare(Constant, (1,), (None,)) if model.layer_scales else None

    # A backward pass keeps the results of matrix products, and computes the rest again.
    @remat.recompute_cheap_parts
    def __call__(self, residual: Residual, inputs: LayerInputs, cache: LayerCache) -> LayerOutput:
        x = constrain(residual.x, "batch")  # This also shards the gradient of x.
        routing = residual.routing

        normed = self.input_layernorm(x)
        kv = None
        if inputs.cos_sin is None:
            mixed, cache = self.linear_attn(normed, inputs.layout, cache)
        else:
            mixed, cache, kv = self.self_attn(
                normed, inputs.layout, inputs.cos_sin, cache, inputs.reused_kv
            )

        # Gemma's post_attention_layernorm is on the mixer's output. Llama's is on the MLP's input.
        if self.norms_after:
            x = constrain(x + self.post_attention_layernorm(mixed), "batch")
            normed = self.pre_feedforward_layernorm(x)
        else:
            x = constrain(x + mixed, "batch")
            normed = self.post_attention_layernorm(x)

        if isinstance(self.mlp, MixtureOfExperts):
            update, own_routing = self.mlp(normed)
            assert routing is not None
            routing = routing + own_routing
        else:
            update = self.mlp(normed)
        if self.norms_after:
            update = self.post_feedforward_layernorm(update)
        x = x + update

        if inputs.embedding is not None:
            gate = ACTIVATIONS[self.mlp.spec.activation](self.per_layer_input_gate(x))
            update = self.per_layer_projection(gate * inputs.embedding)
            x = x + self.post_per_layer_input_norm(update)
        if self.layer_scalar is not None:
            x = x * self.layer_scalar[...].astype(x.dtype)

        residual = Residual(constrain(x, "batch"), routing)
        return LayerOutput(residual, cache, kv if self.shares_kv else None)
