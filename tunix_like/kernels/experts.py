"""A grouped matmul for routed experts. No token is dropped, and the work follows the number of active experts.

Assignments are sorted by expert into blocks of one size, each of which meets only its own expert's weights.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.kernels.matmul import contract
from tunix_like.shapes import floor_power_of_two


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
    block = floor_power_of_two(count / experts)
    blocks = min(count, count // block + held)
    flat = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
    sizes = jnp.bincount(flat, length=held + 1)
    ends = jnp.cumsum(-(-sizes // block))  # in blocks
    rank = jnp.argsort(jnp.argsort(flat)) - (jnp.cumsum(sizes) - sizes)[flat]
    place = jnp.where(flat < held, (ends + sizes // -block)[flat] * block + rank, blocks * block)
    token = jnp.full(blocks * block, len(x)).at[place].set(jnp.arange(count) // chosen.shape[1], mode="drop")
    owner = jnp.minimum((jnp.arange(blocks)[:, None] >= ends).sum(1), held - 1)

    gate, up, down = (w[owner] for w in weights)
    inputs = x.at[token].get(mode="fill", fill_value=0).reshape(blocks, block, -1)
    hidden = activation(contract("btd,bfd->btf", inputs, gate)) * contract("btd,bfd->btf", inputs, up)
    outputs = contract("btf,bdf->btd", hidden, down).reshape(blocks * block, -1)
    return (
        (outputs.at[place.reshape(chosen.shape)].get(mode="fill", fill_value=0) * shares[..., None])
        .sum(1)
        .astype(x.dtype)
    )
