import numpy as np
import pytest

from tunix_like.shapes import pad
from tunix_like.training import packing
from tunix_like.training.budget import Budget
from tunix_like.training.shape_book import ShapeBook
from tunix_like.training.trie import Sequences


def pack(sequences, budget, shards, spec):
    book = ShapeBook()
    return packing.pack(sequences, budget, shards, lambda need: book.fit(need, budget, spec))


def random_forest(rng):
    """Rows that extend, repeat or branch from earlier ones, with gaps in their masks and some with none."""
    rows, groups = [], []
    for group in range(rng.integers(1, 7)):
        family = [[]]
        for _ in range(rng.integers(1, 9)):
            parent = family[rng.integers(len(family))]
            family.append(parent[: rng.integers(len(parent) + 1)] + rng.integers(3, size=rng.integers(2, 30)).tolist())
        rows += family[1:] + family[-1:]
        groups += [group] * len(family)
    masks = [(rng.random(len(row)) < rng.choice([0, 0.3, 1])) & (np.arange(len(row)) > 0) for row in rows]
    order = rng.permutation(len(rows))
    return Sequences(pad(rows, np.int32)[order], pad(masks, bool)[order], np.array(groups)[order])


def unpack(plan, shards):
    """For each place in the pool, the context and target that the model would really see."""
    pool = []
    for micro in plan.micro_batches:
        tokens, positions, homes = (
            x.reshape(shards, -1) for x in (micro.tokens, micro.layout.positions, micro.layout.view.home)
        )
        views = micro.layout.view.token.reshape(shards, -1, micro.layout.view.token.shape[1])
        contexts = []
        for shard in range(shards):
            found = {}
            for token in np.flatnonzero(homes[shard] >= 0):
                row, column = divmod(homes[shard, token], views.shape[2])
                assert views[shard, row, column] == token and positions[shard, token] == column
                assert (np.nonzero(views[shard] == token)[1] == column).all()
                found[token] = tuple(tokens[shard, views[shard, row, : column + 1]])
            assert len(set(found.values())) == len(found), "a token is computed twice"
            contexts.append(found)
        for chunk in micro.chunks:
            size = len(chunk.sources) // shards
            pool += [
                (contexts[i // size].get(source), target) for i, (source, target) in enumerate(zip(*chunk, strict=True))
            ]
    return pool


@pytest.mark.parametrize("seed", range(40))
def test_every_scored_token_sees_exactly_its_own_context(seed, loaded):
    rng = np.random.default_rng(seed)
    sequences, shards, limit = random_forest(rng), int(rng.choice([1, 2, 8])), int(rng.choice([1, 60, 1000]))
    plan = pack(sequences, Budget(min(limit, 100), limit, int(rng.choice([16, 64]))), shards, loaded[0].spec)
    pool = unpack(plan, shards)
    assert len(pool) == plan.pool_size
    np.testing.assert_array_equal(plan.index >= 0, sequences.mask)
    for row, column in zip(*np.nonzero(sequences.mask), strict=True):
        ids = sequences.token_ids[row]
        assert pool[plan.index[row, column]] == (tuple(ids[:column]), ids[column])


def group(prompt, completions, length):
    token_ids = np.array([[0] * prompt + [i + 1] * length for i in range(completions)], np.int32)
    return Sequences(token_ids, token_ids > 0, np.zeros(completions, int))


def real_tokens(plan):
    return [int((micro.layout.view.home >= 0).sum()) for micro in plan.micro_batches]


def test_a_shared_prompt_is_paid_for_once(loaded):
    assert real_tokens(pack(group(100, 8, 11), Budget(64, 1000, 64), 1, loaded[0].spec)) == [100 + 8 * 10]


def test_a_group_that_does_not_fit_is_split_and_repeats_its_prompt(loaded):
    assert real_tokens(pack(group(100, 8, 11), Budget(140, 140, 64), 1, loaded[0].spec)) == [140, 140]
