import numpy as np
import pytest

from tunix_like.batching.budget import Budget
from tunix_like.batching.packing import pack
from tunix_like.batching.sequences import Sequences
from tunix_like.shapes import pad


def random_forest(rng):
    """Returns sequences that extend, repeat or branch from others, with gaps in their masks."""
    rows, groups = [], []
    for group in range(rng.integers(1, 7)):
        family = [[]]
        for _ in range(rng.integers(1, 9)):
            parent = family[rng.integers(len(family))]
            family.append(
                parent[: rng.integers(len(parent) + 1)]
                + rng.integers(3, size=rng.integers(2, 30)).tolist()
            )
        rows += family[1:] + family[-1:]
        groups += [group] * len(family)
    masks = [
        (rng.random(len(row)) < rng.choice([0, 0.3, 1])) & (np.arange(len(row)) > 0) for row in rows
    ]
    order = rng.permutation(len(rows))
    return Sequences(pad(rows, np.int32)[order], pad(masks, bool)[order], np.array(groups)[order])


def seen_in_view(layout, shard, shards):
    """For each token, the tokens that it attends to."""
    positions, homes = (
        x.reshape(shards, -1)[shard] for x in (layout.positions, layout.structure.home)
    )
    view = np.split(layout.structure.token, shards)[shard]
    for token in np.flatnonzero(homes >= 0):
        row, column = divmod(homes[token], view.shape[1])
        assert view[row, column] == token and positions[token] == column
        assert (np.nonzero(view == token)[1] == column).all()
        yield token, view[row, : column + 1]


def seen_in_forest(layout, shard, shards):
    positions, ends = (x.reshape(shards, -1)[shard] for x in layout.structure)
    for token in range(len(ends)):
        seen = np.flatnonzero(ends[: token + 1] > token)
        assert positions[seen].tolist() == list(range(len(seen)))
        yield token, seen


def unpack(plan, shards, seen):
    """For each of the flat outputs, the context and target that the model would really see."""
    pool = []
    for micro in plan.micro_batches:
        contexts = []
        for shard, tokens in enumerate(micro.tokens.reshape(shards, -1)):
            found = {
                token: tuple(tokens[keys]) for token, keys in seen(micro.layout, shard, shards)
            }
            real = [
                context for context in found.values() if context != (0,) or seen is seen_in_view
            ]  # not padding
            assert len(set(real)) == len(real), "a token is computed twice"
            contexts.append(found)
        for chunk in micro.chunks:
            size = len(chunk.sources) // shards
            pool += [
                (contexts[i // size].get(source), target)
                for i, (source, target) in enumerate(zip(*chunk, strict=True))
            ]
    return pool


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("flat", [False, True])
def test_every_scored_token_sees_exactly_its_own_context(seed, flat):
    rng = np.random.default_rng(seed)
    sequences, shards, limit = (
        random_forest(rng),
        int(rng.choice([1, 2, 8])),
        int(rng.choice([1, 60, 1000])),
    )
    plan = pack(
        sequences,
        Budget(min(limit, 100), limit, int(rng.choice([16, 64])), flat=flat),
        shards,
    )
    pool = unpack(plan, shards, seen_in_forest if flat else seen_in_view)
    assert len(pool) == plan.output_count
    np.testing.assert_array_equal(plan.index >= 0, sequences.mask)
    for row, column in zip(*np.nonzero(sequences.mask), strict=True):
        ids = sequences.token_ids[row]
        assert pool[plan.index[row, column]] == (tuple(ids[:column]), ids[column])


def group(prompt, completions, length):
    token_ids = np.array([[0] * prompt + [i + 1] * length for i in range(completions)], np.int32)
    return Sequences(token_ids, token_ids > 0, np.zeros(completions, int))


def real_tokens(plan):
    return [int((micro.layout.structure.home >= 0).sum()) for micro in plan.micro_batches]


def test_a_shared_prompt_is_paid_for_once():
    assert real_tokens(pack(group(100, 8, 11), Budget(64, 1000, 64), 1)) == [100 + 8 * 10]


def test_a_group_that_does_not_fit_is_split_and_repeats_its_prompt():
    assert real_tokens(pack(group(100, 8, 11), Budget(140, 140, 64), 1)) == [140, 140]
