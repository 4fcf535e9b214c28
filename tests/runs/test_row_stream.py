import collections
import json
import random

import pytest

from tunix_like.data.order import Order
from tunix_like.runs.row_stream import RowStream


def rows_of(names):
    return [{"text": str(name)} for name in names]


def use(stream, positions):
    rows = [stream.row(position) for position in positions]
    stream.mark_used(
        [stream.visit(position, row) for position, row in zip(positions, rows, strict=True)]
    )
    return [row["text"] for row in rows]


def use_next(stream, count):
    return use(stream, range(stream.used_count, stream.used_count + count))


def resumed(stream, rows, seed=0):
    return RowStream(Order(rows, seed, shuffle=True), json.loads(json.dumps(stream.state())))


@pytest.mark.parametrize("seed", range(10))
def test_the_same_rows_give_the_same_order_however_often_a_run_resumes(seed):
    rng = random.Random(seed)
    rows = rows_of(rng.choices(range(12), k=rng.randint(1, 20)))  # some of them are equal
    order = Order(rows, 0, shuffle=True)
    stream, seen = RowStream(order), []
    for _ in range(8):
        seen += use_next(stream, rng.randint(1, 15))
        stream = resumed(stream, rows)
        assert stream.change is None and stream.used_count == len(seen)
    assert seen == [order.row(position)["text"] for position in range(len(seen))]
    assert len(stream.state()["epochs"]) <= 2


@pytest.mark.parametrize("seed", range(10))
def test_rows_that_were_not_used_may_change_and_each_row_is_still_used_once(seed):
    rng = random.Random(seed)
    names = [str(i) for i in range(60)]
    stream, seen = RowStream(Order(rows_of(names), 0, shuffle=True)), []
    for edit in range(4):
        seen += use_next(stream, rng.randint(1, 8))
        gone = rng.sample([name for name in names if name not in seen], 3)
        names = [name for name in names if name not in gone] + [
            f"new {edit} {i}" for i in range(rng.randint(0, 4))
        ]
        rng.shuffle(names)
        stream = resumed(stream, rows_of(names))
        assert stream.change is None
    seen += use_next(stream, len(names) - stream.used_count)
    assert collections.Counter(seen) == collections.Counter(names)


def test_rows_that_were_drawn_for_an_unfinished_step_come_again_and_no_others():
    rows = rows_of(range(10))
    stream = RowStream(Order(rows, 0, shuffle=True))
    seen = use(stream, [0, 1, 2, 3, 4, 5, 8, 9, 10])
    stream = resumed(stream, rows)
    assert collections.Counter(seen + use_next(stream, 11)) == {str(i): 2 for i in range(10)}


@pytest.mark.parametrize(
    ("used", "names", "change"),
    [
        (10, range(2, 12), "2 of the 10 rows that were trained on are changed or gone"),
        (10, range(12), None),
        (11, range(12), "the data has 12 rows, and had 10 in earlier epochs"),
        (20, range(12), "the data has 12 rows, and had 10 in earlier epochs"),
        (31, range(1, 11), "1 of the 10 rows that were trained on are changed or gone"),
    ],
)
def test_a_change_to_what_was_used_is_told_once(used, names, change):
    stream = RowStream(Order(rows_of(range(10)), 0, shuffle=True))
    use_next(stream, used)
    stream = resumed(stream, rows_of(names))
    assert stream.change == change
    assert resumed(stream, rows_of(names)).change is None
