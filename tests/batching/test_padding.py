"""The rule for a micro-batch's padded shape."""

import numpy as np
import pytest

from tunix_like.batching.budget import Budget
from tunix_like.batching.packing import pack
from tunix_like.batching.padding import Padding, Shape
from tunix_like.batching.sequences import Sequences


def budget_of(flat):
    return Budget(preferred=4096, limit=8192, chunk=512, flat=flat)


def ragged_batch(seed):
    """Returns 8 sequences of 20 to 400 tokens. They share no prefix."""
    lengths = np.random.default_rng(seed).integers(20, 400, size=8)
    columns = np.arange(lengths.max())
    token_ids = np.arange(8, dtype=np.int32)[:, None].repeat(len(columns), 1)
    return Sequences(token_ids, (columns > 0) & (columns < lengths[:, None]), np.arange(8))


def padded_sizes(sequences, flat=False):
    """Returns the tokens, the view's shape and the chunks of each micro-batch."""
    budget = budget_of(flat)
    sizes = []
    for micro_batch in pack(sequences, budget, shards=1).micro_batches:
        view = None if flat else micro_batch.layout.structure.token.shape
        chunks = tuple(len(chunk.sources) for chunk in micro_batch.chunks)
        sizes.append((len(micro_batch.tokens), view, chunks))
    return sizes


def test_a_batchs_shapes_do_not_depend_on_the_batches_before_it():
    batches = [ragged_batch(seed) for seed in range(20)]
    forward = [padded_sizes(batch) for batch in batches]
    backward = [padded_sizes(batch) for batch in reversed(batches)]
    assert forward == backward[::-1]


@pytest.mark.parametrize(
    ("lengths", "flat", "share", "least_step"),
    [
        ([100, 100], False, 1 / 16, 32),
        ([100, 100], True, 1 / 16, 64),
        ([100, 98], False, 1 / 4, 32),
        ([100, 98], True, 1 / 2, 64),
    ],
)
def test_padding_adds_one_step_or_a_quarter_of_the_largest_micro_batch(
    lengths, share, flat, least_step
):
    budget = budget_of(flat)
    for most in (100, 1000, 1025, 3000, budget.limit):
        padding = Padding(budget, np.array(lengths))
        largest = padding.shape(Shape(most, paths=1, width=1)).tokens
        assert largest - most < max(share * most, least_step)
        for needed in range(1, most, 7):
            tokens = padding.shape(Shape(needed, paths=1, width=1)).tokens
            assert needed <= tokens <= largest <= budget.limit
            assert tokens - needed < max(max(share, 1 / 4) * largest, least_step)


@pytest.mark.parametrize(("flat", "most_shapes"), [(True, 8), (False, 16)])
def test_ragged_batches_need_few_shapes(flat, most_shapes):
    sizes = [size for seed in range(300) for size in padded_sizes(ragged_batch(seed), flat)]
    assert len({(tokens, view) for tokens, view, _ in sizes}) <= most_shapes
    assert len({chunk for _, _, chunks in sizes for chunk in chunks}) <= 4
