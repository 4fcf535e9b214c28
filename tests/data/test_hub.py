"""Data sets of the `datasets` package, from local files."""

import itertools
import json
import pickle

import pytest

import tunix_like as tl
from tests.data.test_kept_files import MIXED_LAYOUTS
from tests.data.test_mixing import saved, texts, use_next
from tunix_like.cli import data as cli_data
from tunix_like.config import inputs
from tunix_like.data import grain_datasets, streams
from tunix_like.data.layouts import standardize
from tunix_like.data.order import stream_order
from tunix_like.data.rows import as_rows
from tunix_like.runs.endless_stream import EndlessStream

pytestmark = pytest.mark.parity

ROWS = [{"text": f"row {i}"} for i in range(30)]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


@pytest.fixture
def source(datasets, tmp_path):
    """A repository with three training shards and a test split."""
    folder = tmp_path / "repository"
    folder.mkdir()
    shards = {f"train-{i}": ROWS[10 * i : 10 * i + 10] for i in range(3)} | {"test": ROWS[:1]}
    for name, rows in shards.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"hf:{folder}"


def test_what_save_to_disk_writes_gives_its_rows(datasets, tmp_path):
    names = dict.fromkeys(name for row in MIXED_LAYOUTS for name in row)
    mixed = datasets.Dataset.from_dict({n: [row.get(n) for row in MIXED_LAYOUTS] for n in names})
    test = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(test=test, train=mixed).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3, "test": 1}
    )
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"cached": 1})
    assert list(tl.data.read(tmp_path / "saved")) == list(map(standardize, MIXED_LAYOUTS))
    assert list(tl.data.read(f"{tmp_path}/saved@test")) == ROWS
    assert list(tl.data.read(tmp_path / "saved/test")) == ROWS


def test_objects_of_mixed_shapes_come_back_from_arrows_json_type(datasets, tmp_path):
    parts = [{"type": "text", "text": "b"}]
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "gpt", "content": parts}]}]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    for name in ("saved", "a.parquet"):
        assert list(tl.data.read(tmp_path / name)) == [standardize(rows[0])]


@pytest.mark.parametrize(("split", "streaming"), [("", False), ("", True), ("@train[:12]", True)])
def test_a_hub_data_set_can_be_pickled(source, split, streaming):
    rows = tl.data.read(source + split, streaming=streaming)
    copy = list(pickle.loads(pickle.dumps(rows)))
    assert copy == ROWS[: 12 if split else None]
    assert [row.where for row in copy] == [row.where for row in rows]


def test_a_shuffled_stream_has_each_row_once_and_resumes_exactly(source, monkeypatch):
    monkeypatch.setattr(streams, "SHUFFLE_WINDOW_ROWS", 8)
    stream_of = tl.data.read(source, streaming=True)
    rows = stream_order(stream_of, seed=1, shuffle=True)
    unbroken = texts(rows)
    assert sorted(unbroken) == sorted(texts(ROWS))
    assert texts(ROWS) != unbroken != texts(stream_order(stream_of, seed=2, shuffle=True))

    stream = EndlessStream(rows)
    seen = []
    for count in (3, 5, 9, 13, 10):
        seen += use_next(stream, count)
        stream = EndlessStream(rows, saved(stream))
        assert stream.change is None
    assert seen == unbroken + unbroken[:10]


def test_the_users_own_endless_stream_is_read_as_it_is_used_and_resumes_exactly(datasets):
    numbers = datasets.IterableDataset.from_generator(
        lambda: ({"text": str(i)} for i in itertools.count())
    )
    rows = numbers.shuffle(seed=0, buffer_size=5)
    assert grain_datasets.may_be_endless(rows)
    stream = EndlessStream(rows)
    seen = use_next(stream, 7)
    seen += use_next(EndlessStream(rows, saved(stream)), 7)
    assert seen == texts(itertools.islice(rows, 14))


def test_the_flags_mix_a_stream_with_a_task_and_stream_held_out_rows(source, monkeypatch):
    data = [{"path": source, "weight": 1}, {"path": "sums", "weight": 1}]
    arguments = inputs.TrainingData(data=data, eval_data=f"{source}@test", streaming=True)
    rows, held_out = cli_data.load_training_rows(arguments)
    first = list(itertools.islice(rows, 80))
    assert first[::2] == ROWS + ROWS[:10] and first[1::2] == tl.data.sums()[:40]
    assert list(held_out) == ROWS[:1]

    monkeypatch.setattr(cli_data, "MOST_STREAMED_ROWS", 20)
    with pytest.raises(tl.UserError, match=r"more than 20 rows.*@train\[:1000\]"):
        cli_data.load_rows(source, arguments)


def test_a_long_stream_needs_max_steps(source, monkeypatch):
    monkeypatch.setattr(grain_datasets, "MOST_REPEATED_ROWS", 20)
    with pytest.raises(tl.UserError, match=r"not ended after 20 rows.*needs max_steps"):
        as_rows(tl.data.read(source, streaming=True))


def test_a_stream_that_fails_names_its_shard(source, tmp_path):
    (tmp_path / "repository/train-2.jsonl").write_text("{broken")
    with pytest.raises(tl.UserError, match="shard 3 could not be loaded"):
        list(tl.data.read(source, streaming=True))
