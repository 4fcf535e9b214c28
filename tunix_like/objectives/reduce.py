"""Sums and means over each sequence, and the weights with which a batch's losses are averaged.

The weights come from counts over the whole batch. So a micro-batch's weighted sum is its exact
share of the batch's mean, however the batch is cut.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tunix_like.config.rl import Aggregation

PerToken = Float[Array, "b t"]
PerSequence = Float[Array, " b"]
Mask = Bool[Array, "b t"]


def sequence_sums(values: PerToken, mask: Mask) -> PerSequence:
    return jnp.where(mask, values, 0).sum(-1)


def sequence_means(values: PerToken, mask: Mask) -> PerSequence:
    """A sequence without tokens has a mean of 0."""
    return sequence_sums(values, mask) / jnp.maximum(mask.sum(-1), 1)


def token_weights(
    mask: Bool[np.ndarray, "b t"], mode: Aggregation = "token-mean", max_length: int = 1
) -> Float[np.ndarray, " b"]:
    """Returns, for each sequence, the weight that each of its tokens has in the batch's mean.

    With n tokens in the sequence, N in the batch, and S sequences that have any, that is:

        token-mean                      1 / N
        sequence-mean-token-mean        1 / (S n)
        sequence-mean-token-sum-norm    1 / (S max_length)
    """
    lengths = mask.sum(1)
    sequences = np.count_nonzero(lengths)
    if mode == "token-mean":
        divisors = np.full(len(lengths), lengths.sum())
    elif mode == "sequence-mean-token-mean":
        divisors = sequences * lengths
    else:
        divisors = np.full(len(lengths), sequences * max_length)
    return (1 / np.maximum(divisors, 1)).astype(np.float32)


def mean_weights(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the weights of a plain mean over an array of this shape."""
    return np.full(shape, 1 / np.prod(shape), np.float32)
