"""The feed-forward parts of a layer. Attribute names are those of Hugging Face checkpoints."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.devices import sharding
from tunix_like.kernels.experts import routed
from tunix_like.kernels.matmul import einsum_float32
from tunix_like.models.modules import Hidden, Linear, Weight
from tunix_like.models.spec import Activation, MLPSpec, ModelSpec
from tunix_like.models.variables import param

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

# For each token and expert: the router's probability, and then 1 if the expert was chosen.
Routing = Float[Array, "tokens 2 experts"]


class MLP(nnx.Module):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, spec: MLPSpec, model: ModelSpec) -> None:
        self.spec = spec
        self.gate_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.up_proj = Linear(model.dim, spec.width, ("mlp", "embed"), spec.bias)
        self.down_proj = Linear(spec.width, model.dim, ("embed", "mlp"), spec.bias)

    def __call__(self, x: Hidden) -> Hidden:
        gated = ACTIVATIONS[self.spec.activation](self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(sharding.constrain(gated, "batch", "mlp"))


class MixtureOfExperts(nnx.Module):
    """Sends each token to the MLPs that a router scores highest, and sums their weighted outputs.

    A checkpoint has tensors for each expert. Here they are stacked, under `experts`.
    """

    def __init__(self, spec: MLPSpec, model: ModelSpec) -> None:
        self.spec = spec
        self.gate = Weight((spec.experts, model.dim), (None, None))
        self.experts = nnx.Dict(
            gate_proj=param((spec.experts, spec.width, model.dim), ("expert", "mlp", "embed")),
            up_proj=param((spec.experts, spec.width, model.dim), ("expert", "mlp", "embed")),
            down_proj=param((spec.experts, model.dim, spec.width), ("expert", "embed", "mlp")),
        )

    def __call__(self, x: Hidden) -> tuple[Hidden, Routing]:
        spec = self.spec
        router_logits = einsum_float32("td,ed->te", x, self.gate.weight[...].astype(x.dtype))
        probabilities = jax.nn.softmax(router_logits)
        shares, chosen = jax.lax.top_k(probabilities, spec.active)
        if spec.renormalize:
            shares = shares / shares.sum(-1, keepdims=True)

        def run_local_experts(
            x: Hidden,
            chosen: Array,
            shares: Array,
            local_ids: Array,
            gate: Array,
            up: Array,
            down: Array,
        ) -> Array:
            activation = ACTIVATIONS[spec.activation]
            weights = (gate, up, down)
            return routed(x, chosen - local_ids[0], shares, weights, activation, spec.experts)[None]

        names = ("gate_proj", "up_proj", "down_proj")
        weights = [self.experts[name][...].astype(x.dtype) for name in names]
        token_axes = [("batch",), ("batch",), ("batch",)]
        weight_axes = [("expert", "mlp"), ("expert", "mlp"), ("expert", None, "mlp")]
        run_experts = sharding.per_shard(
            run_local_experts, [*token_axes, ("expert",), *weight_axes], ("partial", "batch")
        )
        partial_sums = run_experts(x, chosen, shares, jnp.arange(spec.experts), *weights)
        is_chosen = jax.nn.one_hot(chosen, spec.experts).sum(1)
        return partial_sums.sum(0), jnp.stack([probabilities, is_chosen], 1)
