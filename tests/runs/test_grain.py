"""Training and resuming on Grain's data sets."""

import grain
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny

ROWS = [{"text": f"row {i:02}"} for i in range(12)]


def source():
    return grain.MapDataset.source(ROWS)


def is_even(row):
    return int(row["text"][-2:]) % 2 == 0


class Counting(grain.IterDataset):
    """A source of the user's own, which never ends."""

    def __iter__(self):
        return CountingIterator()


class CountingIterator(grain.DatasetIterator):
    count = 0

    def __next__(self):
        self.count += 1
        return {"text": f"row {self.count:02}"}

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def train(rows, **options):
    config = tiny.training(batch_size=3, learning_rate=0.01, **options)
    history = tl.SFTLearner(*tiny.load(), training_config=config).train(rows)
    return [metrics["loss"] for metrics in history]


def test_a_filtered_map_dataset_trains_as_the_list_of_its_rows_does():
    assert train(source().filter(is_even)) == train(list(filter(is_even, ROWS)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: source().filter(is_even),
        lambda: source().shuffle(0).repeat().filter(is_even),
        lambda: source().shuffle(0).repeat().to_iter_dataset().filter(is_even),
        Counting,
    ],
    ids=["filtered", "repeated", "iterable", "own"],
)
def test_a_resumed_run_goes_on_with_the_next_row(make, tmp_path):
    unbroken = train(make(), max_steps=5)
    first = train(make(), max_steps=2, output_dir=tmp_path)
    assert first + train(make(), max_steps=5, output_dir=tmp_path) == unbroken


def test_an_endless_dataset_is_read_in_its_own_order():
    expected = train(ROWS[1:10], shuffle=False)
    np.testing.assert_array_equal(train(Counting(), max_steps=3), expected)


def test_another_endless_dataset_is_refused(tmp_path):
    train(source().repeat(), max_steps=2, output_dir=tmp_path)
    with pytest.raises(tl.UserError, match="another row where training left off"):
        train(source()[:4].repeat(), max_steps=3, output_dir=tmp_path)
    with pytest.raises(tl.UserError, match="was an endless"):
        train(ROWS, max_steps=3, output_dir=tmp_path)


def test_an_endless_dataset_needs_max_steps():
    with pytest.raises(tl.UserError, match="needs max_steps"):
        train(source().repeat())
