"""The smallest pieces of a model. Weights start as shapes, and `load` fills them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.kernels.matmul import contract
from tunix_like.sharding import Axes


def parameter(shape: Sequence[int], axes: Axes) -> nnx.Param:
    """A weight with a logical axis for each dimension."""
    return nnx.Param(jax.ShapeDtypeStruct(tuple(shape), jnp.float32), axes=tuple(axes))


class Linear(nnx.Module):
    """`x @ weight.T + bias`, in the type of `x`. The weight is `[outputs, inputs]`, as in Hugging Face files."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], bias: bool = False) -> None:
        self.weight = parameter((outputs, inputs), axes)
        self.bias = parameter((outputs,), axes[:1]) if bias else None

    def __call__(self, x: Float[Array, "t i"]) -> Float[Array, "t o"]:
        y = contract("ti,oi->to", x, self.weight[...].astype(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, dim: int, eps: float) -> None:
        self.weight = parameter((dim,), (None,))
        self.eps = eps

    def __call__(self, x: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
        y = x.astype(jnp.float32)
        y = y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.eps)
        return (y * self.weight[...]).astype(x.dtype)
