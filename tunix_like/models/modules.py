"""The smallest modules: linear layers and norms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tunix_like.devices.sharding import Axes, constrain
from tunix_like.kernels import remat
from tunix_like.kernels.matmul import einsum, einsum_float32, project
from tunix_like.models.dropout import Dropout
from tunix_like.models.low_rank import LowRank
from tunix_like.models.quantize import dequantize
from tunix_like.models.variables import Quantized, param

# Inside the model, a batch is a flat list of tokens. A `Layout` says how they form sequences.
Hidden = Float[Array, "tokens dim"]


class Weight(nnx.Module):
    """A weight that belongs to no linear layer, and so gets no adapter and is never quantised."""

    def __init__(self, shape: Sequence[int], logical_axes: Axes) -> None:
        self.weight = param(shape, logical_axes)


class Linear(LowRank):
    """Computes `x @ weight.T + bias`, in the type of `x`.

    The weight is `[outputs, inputs]`, as in Hugging Face files. With LoRA, it is adapted as
    `LowRank` says. If the layer has `scales`, `weight` holds quantised codes.
    """

    def __init__(self, inputs: int, outputs: int, logical_axes: Axes, bias: bool = False) -> None:
        super().__init__()
        self.shape = (outputs, inputs)
        self.weight: nnx.Variable = param(self.shape, logical_axes)
        self.bias = param((outputs,), logical_axes[:1]) if bias else None
        self.scales: Quantized | None = nnx.data(None)
        self.dropout: Dropout | None = nnx.data(None)  # Only a training step's copy has one.

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        if self.weight.logical_axes[1] == "embed":
            # Otherwise XLA would shard x, and its gradient, as FSDP shards the weight.
            x = constrain(x, "batch")
        matrix = self.matrix(x.dtype)
        y = project(x, matrix)
        if self.lora_B is not None:
            low_rank = self.project_down(x, self.dropout)
            y = y + einsum("tr,or->to", low_rank, self.lora_B[...].astype(x.dtype))
        y = checkpoint_name(y, remat.KEPT)  # The backward pass keeps the sum, not its two terms.
        if self.lora_magnitude is not None:
            y = (y * self.gains(matrix)).astype(y.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def matrix(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        """Returns the weight, without the LoRA update."""
        if self.scales is None:
            return self.weight.get_value().astype(dtype)
        return dequantize(self.weight.get_value(), self.scales.get_value(), dtype)

    def dequantize_in_place(self, dtype: DTypeLike) -> None:
        """Within a program, decodes a quantised weight once, for a loop that then uses it often."""
        if self.scales is not None:
            self.weight.set_value(jax.lax.optimization_barrier(self.matrix(dtype)))
            self.scales = None


class TokenRows(nnx.Module):
    """A trained update to a few rows of a frozen embedding or head.

    Both uses are products with a one-hot matrix, so that neither copies the table or takes the
    gradient of all of it.
    """

    def __init__(self, ids: Sequence[int], update: nnx.LoRAParam) -> None:
        self.ids = tuple(ids)
        self.update = update  # [len(ids), dim]

    def embeddings(self, tokens: Int[Array, " tokens"]) -> Hidden:
        """Returns what the update adds to each token's embedding."""
        one_hot = (tokens[:, None] == jnp.array(self.ids)).astype(jnp.float32)
        return einsum("tn,nd->td", one_hot, self.update[...].astype(jnp.float32))

    def added_to(self, table: Float[Array, "vocab dim"]) -> Float[Array, "vocab dim"]:
        """Returns the whole table with the update, of which DoRA needs the norms."""
        return table.at[jnp.array(self.ids)].add(self.update[...].astype(table.dtype))

    def logits(self, hidden: Hidden, vocab_size: int) -> Float[Array, "tokens vocab"]:
        """Returns what the update adds to the logits."""
        changes = einsum("td,nd->tn", hidden, self.update[...].astype(hidden.dtype))
        one_hot = jax.nn.one_hot(jnp.array(self.ids), vocab_size, dtype=hidden.dtype)
        return einsum_float32("tn,nv->tv", changes, one_hot)


def rms_normalize(x: Float[Array, "*batch dim"], eps: float) -> Float[Array, "*batch dim"]:
    """Returns x / sqrt(mean(x^2) + eps), in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    """Computes `rms_normalize(x) * (weight + offset)`, in the type of `x`."""

    def __init__(self, dim: int, eps: float, offset: float = 0.0) -> None:
        self.weight = param((dim,), (None,))
        self.eps = eps
        self.offset = offset

    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return (rms_normalize(x, self.eps) * (self.weight[...] + self.offset)).astype(x.dtype)
