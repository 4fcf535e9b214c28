"""The rule for a micro-batch's padded shape. Each new shape costs a compilation.

Sizes are rounded up to a few steps between two powers of two. If nine in ten of a batch's sequences
have the greatest length, the next batch will need the same shapes, so there are 16 steps and little
padding. Otherwise there are 4 steps and few shapes, or 2 without a view, where most micro-batches
are full anyway. The rule reads nothing but the batch, so a resumed run pads as an unbroken one
does.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tunix_like.batching.budget import Budget
from tunix_like.kernels.tree_attention import TILE
from tunix_like.shapes import WIDTH_MULTIPLE, bucket, floor_power_of_two, round_up

EVEN_STEPS = 16
RAGGED_STEPS = 4
RAGGED_FLAT_STEPS = 2
MOST_CHUNK_SIZES = 8


class Shape(NamedTuple):
    """The size of a micro-batch on one data shard. Without a view, `paths` and `width` are 0."""

    tokens: int
    paths: int
    width: int

    @property
    def has_view(self) -> bool:
        return self.paths > 0


class Padding:
    """The rule, as it applies to the micro-batches of one batch, in their order."""

    def __init__(self, budget: Budget, lengths: Int[np.ndarray, " b"]) -> None:
        self.budget = budget
        are_even = np.sum(lengths == lengths.max(initial=0)) >= 0.9 * len(lengths)
        self.steps = EVEN_STEPS if are_even else RAGGED_STEPS
        self._token_steps = RAGGED_FLAT_STEPS if budget.flat and not are_even else self.steps
        self._most_tokens_so_far = 0

    def shape(self, needed: Shape) -> Shape:
        """Returns the next micro-batch's padded shape."""
        tokens = self._padded_tokens(needed.tokens)
        self._most_tokens_so_far = max(self._most_tokens_so_far, tokens)
        if self.budget.flat:
            return Shape(tokens, 0, 0)
        # Only attention runs on the view, so its padding costs less, and it has half the steps.
        paths = bucket(needed.paths, self.steps // 2)
        width = bucket(needed.width, self.steps // 2, WIDTH_MULTIPLE)
        return Shape(tokens, paths, min(width, self.budget.max_width or width))

    def chunk_sizes(self, pairs: int) -> list[int]:
        """Returns the sizes of the head's chunks: full ones, and then one for the rest."""
        full_size = self.budget.chunk
        full_chunks = (pairs - 1) // full_size
        rest = pairs - full_chunks * full_size
        # Each pair of a token count and a chunk size compiles a small program, so they stay few.
        least = full_size // min(self.steps, MOST_CHUNK_SIZES)
        return [full_size] * full_chunks + [bucket(rest, self.steps // 2, least)]

    def _padded_tokens(self, needed: int) -> int:
        multiple = TILE if self.budget.flat else WIDTH_MULTIPLE
        most = self._most_tokens_so_far
        if needed <= most:
            # A remainder differs from batch to batch, so it goes by quarters of a full micro-batch.
            quarter = floor_power_of_two(min(most, self.budget.preferred)) // 4
            return min(bucket(needed, self._token_steps, max(multiple, quarter)), most)
        limit = round_up(max(self.budget.limit, needed), multiple)
        return min(bucket(needed, self._token_steps, multiple), limit)
