"""The smallest pieces of a model. Weights start as shapes, and `load` fills them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from tunix_like.devices.sharding import Axes, constrain
from tunix_like.kernels import remat
from tunix_like.kernels.matmul import contract, contract_wide, project
from tunix_like.models.quantize import dequantize

Tokens = Float[Array, "t d"]


def parameter(shape: Sequence[int], axes: Axes, kind: type[nnx.Param] = nnx.Param) -> nnx.Param:
    """A weight with a logical axis for each dimension."""
    return kind(jax.ShapeDtypeStruct(tuple(shape), jnp.float32), axes=tuple(axes))


class Adapter(nnx.Param):
    """A weight that is trained even when LoRA freezes the rest."""


class Constant(nnx.Param):
    """A stored value that is never trained."""


class Weight(nnx.Module):
    """A weight that is no linear layer's, and so gets no adapter and is never quantised."""

    def __init__(self, shape: Sequence[int], axes: Axes) -> None:
        self.weight = parameter(shape, axes)


class Linear(nnx.Module):
    """`x @ weight.T + bias`, in the type of `x`. The weight is `[outputs, inputs]`, as in Hugging Face files.

    It may be given a LoRA update, and may hold its weight as codes with scales.
    """

    def __init__(
        self, inputs: int, outputs: int, axes: tuple[str | None, str | None], bias: bool = False
    ) -> None:
        self.shape = outputs, inputs
        self.weight = parameter(self.shape, axes)
        self.bias = parameter((outputs,), axes[:1]) if bias else None
        self.scales: Any = None
        self.lora_A: Any = None
        self.lora_B: Any = None
        self.lora_scale = 0.0

    def matrix(self, dtype: Any) -> Float[Array, "o i"]:
        """The weight, without the LoRA update."""
        weight = self.weight.get_value()
        return (
            weight.astype(dtype)
            if self.scales is None
            else dequantize(weight, self.scales.get_value(), dtype)
        )

    def __call__(self, x: Float[Array, "t i"]) -> Float[Array, "t o"]:
        if self.weight.axes[1] == "embed":
            x = constrain(
                x, "batch"
            )  # or XLA would shard it, and its gradient, as FSDP shards the weight
        y = project(x, self.matrix(x.dtype))
        if self.lora_A is not None:
            low = checkpoint_name(
                contract("ti,ri->tr", x, self.lora_A[...].astype(x.dtype)), remat.KEPT
            )
            y = y + contract("tr,or->to", low * self.lora_scale, self.lora_B[...].astype(x.dtype))
        y = checkpoint_name(y, remat.KEPT)  # the sum, and not its two terms
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def expand(self, dtype: Any) -> None:
        """Replaces the codes of a quantised weight by the matrix that they stand for."""
        if self.scales is not None:
            self.weight.set_value(jax.lax.optimization_barrier(self.matrix(dtype)))
            self.scales = None


class TokenRows(nnx.Module):
    """A trained update to a few rows of a frozen embedding or head.

    Both uses are products with a one-hot matrix, so that neither copies the table nor takes its whole gradient.
    """

    def __init__(self, ids: Sequence[int], update: Adapter) -> None:
        self.ids = tuple(ids)
        self.update = update  # [len(ids), dim]

    def embeddings(self, tokens: Int[Array, " t"]) -> Float[Array, "t d"]:
        """What the update adds to each token's embedding."""
        update = self.update[...].astype(jnp.float32)
        is_row = tokens[:, None] == jnp.array(self.ids)
        return contract("tn,nd->td", is_row.astype(jnp.float32), update)

    def logits(self, hidden: Tokens, vocab_size: int) -> Float[Array, "t v"]:
        """What the update adds to the logits."""
        changes = contract("td,nd->tn", hidden, self.update[...].astype(hidden.dtype))
        return contract_wide(
            "tn,nv->tv",
            changes,
            jax.nn.one_hot(jnp.array(self.ids), vocab_size, dtype=hidden.dtype),
        )


def normalize(x: Array, eps: float) -> Array:
    y = x.astype(jnp.float32)
    return y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, dim: int, eps: float, offset: float = 0.0) -> None:
        self.weight = parameter((dim,), (None,))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
        return (normalize(x, self.eps) * (self.weight[...] + self.offset)).astype(x.dtype)
