"""Moves between a flat list of unique tokens and a view of that list as whole, padded sequences.

A token in a shared prefix stands in several sequences of the view, always in the same column. One
of those slots is its home, where its output is computed. Both directions, and both of their
gradients, are gathers, because scatter-adds on accelerators are slow and not deterministic.

Shapes: b sequences, t columns, n heads, h head size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.kernels.matmul import einsum


class View(NamedTuple):
    """The indices that lay out a flat list of tokens as a [b, t] batch.

    Attributes:
        token: For each slot, its token's index in the flat list, or -1 for padding.
        home: For each token, its home slot as `sequence * t + column`, or -1 for padding.
    """

    token: Int[Array, "b t"]
    home: Int[Array, " tokens"]


@jax.custom_vjp
def spread(x: Float[Array, "tokens n h"], view: View) -> Float[Array, "b t n h"]:
    """Copies each token to all of its slots, as keys and values need."""
    return _take_or_zero(x, view.token)


@jax.custom_vjp
def place(x: Float[Array, "tokens n h"], view: View) -> Float[Array, "b t n h"]:
    """Copies each token to its home slot alone, which is enough for queries."""
    slots = jnp.arange(view.token.size).reshape(view.token.shape)
    is_home = view.home[view.token] == slots
    return _take_or_zero(x, jnp.where(is_home, view.token, -1))


@jax.custom_vjp
def collect(x: Float[Array, "b t n h"], view: View) -> Float[Array, "tokens n h"]:
    """Reads each token from its home slot."""
    return _read_homes(x, view)


def _take_or_zero(x: Array, index: Array) -> Array:
    """Returns `x[index]`, with zeros where the index is -1."""
    feature_axes = range(index.ndim, index.ndim + x.ndim - 1)
    is_present = jnp.expand_dims(index >= 0, feature_axes)
    gathered = x.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds")
    return jnp.where(is_present, gathered, 0)


def _read_homes(x: Float[Array, "b t n h"], view: View) -> Float[Array, "tokens n h"]:
    return _take_or_zero(x.reshape(-1, *x.shape[2:]), view.home)


def _spread_backward(view: View, grad: Float[Array, "b t n h"]) -> tuple[Array, None]:
    """Sums the gradients of each token's slots. They share a column, so a matmul can add them."""
    is_same_token = view.token.T[:, :, None] == view.token.T[:, None, :]  # [t, b, b]
    same_token = is_same_token.astype(grad.dtype)
    summed = einsum("wrs,swd->rwd", same_token, grad.reshape(*grad.shape[:2], -1))
    return _read_homes(summed.reshape(grad.shape), view), None


spread.defvjp(fwd=lambda x, view: (spread(x, view), view), bwd=_spread_backward)
# `place` and `collect` are each other's transpose, and so each other's gradient.
place.defvjp(
    fwd=lambda x, view: (place(x, view), view),
    bwd=lambda view, grad: (collect(grad, view), None),
)
collect.defvjp(
    fwd=lambda x, view: (collect(x, view), view),
    bwd=lambda view, grad: (place(grad, view), None),
)
