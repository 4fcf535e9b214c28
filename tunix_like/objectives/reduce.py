"""From per-token or per-sequence values to one number, by counts over the whole batch."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tunix_like.config.rl import Aggregation

Tokens = Float[Array, "b t"]
Mask = Bool[Array, "b t"]


def row_sums(values: Tokens, mask: Mask) -> Float[Array, " b"]:
    return jnp.where(mask, values, 0).sum(-1)


def row_means(values: Tokens, mask: Mask) -> Float[Array, " b"]:
    """0 for a row without tokens."""
    return row_sums(values, mask) / jnp.maximum(mask.sum(-1), 1)


def token_mean(values: Tokens, mask: Mask) -> Float[Array, ""]:
    return row_sums(values, mask).sum() / jnp.maximum(mask.sum(), 1)


def aggregate(values: Tokens, mask: Mask, mode: Aggregation, norm_length: int) -> Float[Array, ""]:
    """Rows without tokens don't count. `norm_length` is the constant that the "sum-norm" mode divides a row by."""
    if mode == "token-mean":
        return token_mean(values, mask)
    rows = (
        row_means(values, mask)
        if mode == "sequence-mean-token-mean"
        else row_sums(values, mask) / norm_length
    )
    return rows.sum() / jnp.maximum(mask.any(-1).sum(), 1)
