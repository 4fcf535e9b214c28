"""Matrix products that keep the precision of their inputs' dtype on every platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.devices import sharding


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """Computes `jnp.einsum`, but does not let an accelerator round float32 inputs down."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision)


def einsum_float32(subscripts: str, a: Array, b: Array) -> Array:
    """Computes `einsum` with a float32 result.

    The gradient's products run in the inputs' dtype, where JAX would run them in float32.
    """
    if a.dtype == jnp.float32:
        return einsum(subscripts, a, b)
    return _widen(subscripts, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _widen(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _widen_forward(subscripts: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _widen(subscripts, a, b), (a, b)


def _widen_backward(
    subscripts: str, inputs: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    a, b = inputs
    _, pullback = jax.vjp(functools.partial(einsum, subscripts), a, b)
    return pullback(grad.astype(a.dtype))


_widen.defvjp(_widen_forward, _widen_backward)


def project(
    x: Float[Array, "*batch tokens inputs"],
    weight: Float[Array, "*batch outputs inputs"],
    product: Callable[[str, Array, Array], Array] = einsum,
) -> Float[Array, "*batch tokens outputs"]:
    """Computes `x @ weight.mT` with `product`, which is `einsum` or `einsum_float32`."""
    token_count, input_width = x.shape[-2:]
    if 16 * token_count <= input_width and sharding.platform() == "cpu":
        # A CPU repacks the right operand of each product, so for a few tokens the weight goes on
        # the left. The barrier keeps XLA from swapping the operands back.
        transposed = product("...oi,...ti->...ot", weight, x)
        return jax.lax.optimization_barrier(transposed).mT
    return product("...ti,...oi->...to", x, weight)
