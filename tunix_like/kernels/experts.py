"""A grouped matmul for routed experts. No token is dropped, and the work follows the number of active experts.

Assignments are sorted by expert into blocks of one size, each of which meets only its own expert's weights.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels.matmul import contract
from tunix_like.shapes import bucket, floor_power_of_two


def routed(
    x: Float[Array, "t d"],
    chosen: Int[Array, "t a"],
    shares: Float[Array, "t a"],
    weights: tuple[Float[Array, "e f d"], Float[Array, "e f d"], Float[Array, "e d f"]],
    activation: Callable[[Array], Array],
    experts: int,
) -> Float[Array, "t d"]:
    """`weights` hold some of the `experts`, numbered from 0. A choice outside them adds nothing."""
    held, count = len(weights[0]), chosen.size
    # A CPU reads an expert's weights once for each block, so it is better off with one roomy block an expert.
    looping = sharding.platform() == "cpu"
    block = (
        bucket(count * 5 // (4 * experts), 2, least=8)
        if looping
        else floor_power_of_two(count / experts)
    )
    blocks = min(count, -(-count // block) + held)
    flat = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
    sizes = jnp.bincount(flat, length=held + 1)
    ends = jnp.cumsum(-(-sizes // block))  # in blocks
    rank = jnp.argsort(jnp.argsort(flat)) - (jnp.cumsum(sizes) - sizes)[flat]
    place = jnp.where(flat < held, (ends + sizes // -block)[flat] * block + rank, blocks * block)
    token = (
        jnp.full(blocks * block, len(x))
        .at[place]
        .set(jnp.arange(count) // chosen.shape[1], mode="drop")
    )
    owner = jnp.minimum((jnp.arange(blocks)[:, None] >= ends).sum(1), held - 1)

    def multiply(blocks: Array, w: Array) -> Array:
        return (
            _block_by_block(blocks, w, owner, ends[held - 1])
            if looping
            else contract("bti,boi->bto", blocks, w[owner])
        )

    inputs = x.at[token].get(mode="fill", fill_value=0).reshape(blocks, block, -1)
    hidden = activation(multiply(inputs, weights[0])) * multiply(inputs, weights[1])
    outputs = multiply(hidden, weights[2]).reshape(blocks * block, -1)
    return (
        (outputs.at[place.reshape(chosen.shape)].get(mode="fill", fill_value=0) * shares[..., None])
        .sum(1)
        .astype(x.dtype)
    )


@jax.custom_vjp
def _block_by_block(
    x: Float[Array, "b t i"], w: Float[Array, "e o i"], owner: Int[Array, " b"], used: Array
) -> Array:
    """Each of the first `used` blocks times its owner's matrix, without a copy of the matrix for every block."""

    def one(i: Array, out: Array) -> Array:
        return out.at[i].set(contract("ti,oi->to", x[i], w[owner[i]]))

    return jax.lax.fori_loop(0, used, one, jnp.zeros((*x.shape[:2], w.shape[1]), x.dtype))


def _block_by_block_backward(
    saved: tuple[Array, ...], grad: Array
) -> tuple[Array, Array, None, None]:
    x, w, owner, used = saved

    def one(i: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        dx, dw = contract("to,oi->ti", grad[i], w[owner[i]]), contract("to,ti->oi", grad[i], x[i])
        return grads[0].at[i].set(dx), jax.lax.dynamic_update_index_in_dim(
            grads[1], grads[1][owner[i]] + dw, owner[i], 0
        )

    dx, dw = jax.lax.fori_loop(0, used, one, (jnp.zeros_like(x), jnp.zeros_like(w)))
    return dx, dw, None, None


_block_by_block.defvjp(lambda *inputs: (_block_by_block(*inputs), inputs), _block_by_block_backward)
