import collections
import itertools
import json
import pickle
import random

import grain
import pytest

import tunix_like as tl
from tunix_like.data import grain_datasets
from tunix_like.data.order import Order, stream_order
from tunix_like.data.review import review
from tunix_like.data.rows import as_rows
from tunix_like.runs.endless_stream import EndlessStream
from tunix_like.runs.row_stream import RowStream


def source(letter, size):
    return [{"text": f"{letter}{i}"} for i in range(size)]


def texts(rows):
    return [row["text"] for row in rows]


def use_next(stream, count):
    positions = range(stream.used_count, stream.used_count + count)
    rows = [stream.row(position) for position in positions]
    stream.mark_used(list(map(stream.visit, positions, rows)))
    return texts(rows)


def saved(stream):
    return json.loads(json.dumps(stream.state()))


def random_mix(rng):
    sources = [source(letter, rng.randint(1, 12)) for letter in "abc"[: rng.randint(2, 3)]]
    return tl.data.mix(sources, [rng.choice([0.3, 0.7, 1, 2, 3]) for _ in sources])


def test_without_weights_the_sources_follow_one_another():
    assert texts(tl.data.mix([source("a", 2), source("b", 1)])) == ["a0", "a1", "b0"]


def test_a_mix_is_grains_and_lasts_until_its_last_source_has_given_all_its_rows():
    sources = [source("a", 2), source("b", 3)]
    mixed = tl.data.mix(sources, [3, 1])
    reference = grain.MapDataset.mix([grain.MapDataset.source(s).repeat() for s in sources], [3, 1])
    assert list(mixed) == [reference[i] for i in range(12)]  # b gives every fourth row.
    assert list(pickle.loads(pickle.dumps(mixed))) == list(mixed)
    assert mixed[3].where == "Data set 2, row 1"
    assert review(mixed, None, "sft") == [
        "An epoch of the mix has 12 rows: 75.0% from data set 1 (4.5 times its 2 rows), "
        "25.0% from data set 2 (1.0 times its 3 rows)."
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_row_and_repeats_a_sources_rows_evenly(seed):
    mixed = random_mix(random.Random(seed))
    order = Order(mixed, seed, shuffle=bool(seed % 4))
    for epoch in range(3):
        positions = range(epoch * len(mixed), (epoch + 1) * len(mixed))
        seen = texts(map(order.row, positions))
        assert seen.count(seen[-1]) == 1  # The epoch is no longer than it has to be.
        counts = collections.Counter(seen)
        for rows, weight in zip(mixed.sources, mixed.weights, strict=True):
            repeats = [counts[text] for text in texts(rows)]
            assert 1 <= min(repeats) >= max(repeats) - 1
            share = weight / sum(mixed.weights)
            assert sum(repeats) == pytest.approx(share * len(mixed), abs=2, rel=0.02)


def test_each_batch_has_the_proportions_and_the_seed_shuffles_within_each_source():
    mixed = tl.data.mix([source("a", 300), source("b", 300)], [0.75, 0.25])
    first, second = (texts(map(Order(mixed, seed, True).row, range(400))) for seed in (0, 1))
    for start in range(0, 400, 8):
        assert sum(text[0] == "b" for text in first[start : start + 8]) == 2
    assert len(set(first)) == 400 and first != second


@pytest.mark.parametrize("seed", range(10))
def test_a_mix_gives_the_same_rows_however_often_a_run_resumes(seed):
    rng = random.Random(seed)
    mixed = random_mix(rng)
    stream = RowStream(Order(mixed, seed, shuffle=True))
    seen = []
    while len(seen) < 4 * len(mixed):
        seen += use_next(stream, rng.randint(1, len(mixed)))
        stream = RowStream(Order(mixed, seed, shuffle=True), saved(stream))
        assert stream.change is None
    assert seen == texts(map(Order(mixed, seed, shuffle=True).row, range(len(seen))))


def test_a_mix_goes_on_after_an_unused_row_is_deleted():
    large, small = source("a", 100), source("b", 5)
    stream = RowStream(Order(tl.data.mix([large, small], [1, 1]), 0, shuffle=True))
    seen = use_next(stream, 40)
    large.remove(next(row for row in large if row["text"] not in seen))
    mixed = tl.data.mix([large, small], [1, 1])
    stream = RowStream(Order(mixed, 0, shuffle=True), saved(stream))
    seen += use_next(stream, len(mixed) - 40)
    assert stream.change is None
    assert sorted(text for text in seen if text[0] == "a") == sorted(texts(large))


def test_a_mix_with_an_endless_source_is_endless_and_resumes_exactly():
    endless = grain.MapDataset.source(source("a", 5)).repeat()
    mixed = stream_order(tl.data.mix([endless, source("b", 7)], [1, 1]), seed=0, shuffle=True)
    assert grain_datasets.may_be_endless(mixed)
    unbroken = texts(itertools.islice(mixed, 40))
    assert unbroken[:12:2] == ["a0", "a1", "a2", "a3", "a4", "a0"]
    assert sorted(unbroken[1:14:2]) == texts(source("b", 7)) != unbroken[1:14:2]

    stream = EndlessStream(mixed)
    seen = use_next(stream, 17)
    assert seen + use_next(EndlessStream(mixed, saved(stream)), 23) == unbroken
    with pytest.raises(tl.UserError, match="Give each source a weight"):
        tl.data.mix([endless, source("b", 7)])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "2 sources, but 1 weights"),
        ([1, 0], "above 0, but is 0"),
        ([1, float("nan")], "above 0, but is nan"),
        ([1, "2"], "above 0, but is '2'"),
        ([1, 1e-9], "at most 10,000 times another"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(tl.UserError, match=message):
        tl.data.mix([source("a", 1), source("b", 1)], weights)


def test_a_batched_grain_data_set_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\nd\n")
    for rows in (grain.MapDataset.source(source("a", 4)), tl.data.read(tmp_path / "a.txt")):
        for batched in (rows.batch(2), rows.repeat().batch(2), rows.to_iter_dataset().batch(2)):
            with pytest.raises(tl.UserError, match=r"Leave out `\.batch\(\)`"):
                as_rows(batched)
        with pytest.raises(tl.UserError, match=r"Leave out `\.batch\(\)`"):
            EndlessStream(rows.repeat().to_iter_dataset().batch(2))


def test_a_grain_pipeline_may_make_one_row_of_each_batch():
    rows = grain.MapDataset.source(source("a", 4)).batch(2)
    joined = rows.map(lambda batch: {"text": " ".join(batch["text"])})
    assert texts(as_rows(joined)) == ["a0 a1", "a2 a3"]
