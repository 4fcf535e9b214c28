"""Moves between a flat list of unique tokens and a `[rows, width]` view of it as whole sequences.

A token may stand in several rows of the view, always in the same column. One of those slots is its home. Both
directions, and both of their gradients, are gathers: accelerators are slow at scatter-adds, and unrepeatable.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.kernels.matmul import contract


class View(NamedTuple):
    token: Int[Array, "rows width"]  # the flat index in each slot; -1 in padding
    home: Int[Array, " tokens"]  # row * width + column; -1 for a padding token


def _take(x: Array, index: Array) -> Array:
    """`x[index]`, with zeros where the index is -1."""
    present = jnp.expand_dims(index >= 0, range(index.ndim, index.ndim + x.ndim - 1))
    return jnp.where(present, x.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds"), 0)


def _at_home(view: View) -> Array:
    """`view.token`, with -1 in every slot that is not its token's home."""
    slots = jnp.arange(view.token.size).reshape(view.token.shape)
    return jnp.where(view.home[view.token] == slots, view.token, -1)


def _read_homes(x: Array, view: View) -> Array:
    return _take(x.reshape(-1, *x.shape[2:]), view.home)


@jax.custom_vjp
def spread(x: Float[Array, "tokens n h"], view: View) -> Float[Array, "rows width n h"]:
    """Copies each token to all of its slots."""
    return _take(x, view.token)


def _spread_backward(view: View, grad: Array) -> tuple[Array, None]:
    same = (view.token.T[:, :, None] == view.token.T[:, None, :]).astype(
        grad.dtype
    )  # [width, rows, rows]
    summed = contract("wrs,swd->rwd", same, grad.reshape(*grad.shape[:2], -1))
    return _read_homes(summed.reshape(grad.shape), view), None


@jax.custom_vjp
def place(x: Float[Array, "tokens n h"], view: View) -> Float[Array, "rows width n h"]:
    """Copies each token to its home alone, which is enough for queries."""
    return _take(x, _at_home(view))


@jax.custom_vjp
def collect(x: Float[Array, "rows width n h"], view: View) -> Float[Array, "tokens n h"]:
    """Reads each token from its home."""
    return _read_homes(x, view)


spread.defvjp(lambda x, view: (spread(x, view), view), _spread_backward)
place.defvjp(lambda x, view: (place(x, view), view), lambda view, grad: (collect(grad, view), None))
collect.defvjp(
    lambda x, view: (collect(x, view), view), lambda view, grad: (place(grad, view), None)
)
