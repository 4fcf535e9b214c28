"""Matrix products at the precision that their inputs promise."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tunix_like.devices import sharding


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """`jnp.einsum`, except that accelerators may not round float32 inputs down, as they do by default."""
    return jnp.einsum(
        subscripts, a, b, precision=jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    )


def contract_wide(subscripts: str, a: Array, b: Array) -> Array:
    """A float32 result. The gradient's products run in the inputs' type, where JAX would run them in float32."""
    return contract(subscripts, a, b) if a.dtype == jnp.float32 else _widen(subscripts, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _widen(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _widen_backward(
    subscripts: str, inputs: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    return jax.vjp(functools.partial(contract, subscripts), *inputs)[1](
        grad.astype(inputs[0].dtype)
    )


_widen.defvjp(lambda subscripts, a, b: (_widen(subscripts, a, b), (a, b)), _widen_backward)


def project(
    x: Float[Array, "*b t i"],
    weight: Float[Array, "*b o i"],
    product: Callable[..., Array] = contract,
) -> Float[Array, "*b t o"]:
    """`x @ weight.mT`. A CPU repacks the right side of each product, so for a few tokens the weight goes left."""
    if 16 * x.shape[-2] <= x.shape[-1] and sharding.platform() == "cpu":
        return jax.lax.optimization_barrier(product("...oi,...ti->...ot", weight, x)).mT
    return product("...ti,...oi->...to", x, weight)
