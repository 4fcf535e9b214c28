"""Compressed files, JSON in its other shapes, Arrow, folders, globs and buckets."""

import bz2
import gzip
import json
import lzma
import pickle
import random
import re
import resource
import tracemalloc
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tunix_like as tl
from tunix_like.data.layouts import standardize
from tunix_like.data.readers import json_scanner, local_files

ROWS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": 'Say "é"; {twice},\nplease', "completion": "2024-01-02"},
]
CSV = 'prompt,completion\n007,NA\n"Say ""é""; {twice},\nplease",2024-01-02\n'


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def zstd(data):
    """Compresses with Arrow's codec, which is not the library that reads it."""
    return pyarrow.compress(data, "zstd", asbytes=True)


COMPRESSORS = {".gz": gzip.compress, ".zst": zstd, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    data = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(COMPRESSORS.get(Path(name).suffix, bytes)(data))
    return name


def save_named(*names):
    """Writes files of one row each, whose text is the file's name."""
    for name in names:
        save(name, jsonl([{"text": name}]))


def read(path, **options):
    rows = tl.data.read(path, **options)
    return [rows[i] for i in range(len(rows))]


def texts(path):
    return [row["text"] for row in read(path)]


def refused(message):
    return pytest.raises(tl.UserError, match=re.escape(message))


def parquet_bytes(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def arrow_stream_bytes(rows):
    table = pyarrow.Table.from_pylist(rows)
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_compressed_file_gives_the_clean_rows(compression):
    contents = {
        "a.jsonl": jsonl(ROWS),
        "b.jsonl": jsonl(ROWS).encode("utf-8-sig"),
        "c.JSONL": jsonl(ROWS).encode("utf-16"),
        "a.json": json.dumps({"data": ROWS}),
        "a.csv": CSV,
        "a.parquet": parquet_bytes(ROWS),
    }
    for name, content in contents.items():
        assert read(save(name + compression, content)) == ROWS
    assert read(f"a.csv{compression}")[1].where == f"a.csv{compression}, line 3"
    aligned = {"source": save(f"en{compression}", "one\n"), "reference": save("de.txt", "eins\n")}
    assert read(aligned)[0]["prompt"] == "one"


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_archives_are_read_to_their_end_and_damaged_ones_are_refused(compression):
    path = Path(f"a.jsonl{compression}")
    whole = b"".join(COMPRESSORS[compression](jsonl([row]).encode()) for row in ROWS)
    path.write_bytes(whole)
    assert read(path) == ROWS
    for damaged in (whole[:-12], jsonl(ROWS).encode()):
        path.write_bytes(damaged)
        with refused(f"{path} can't be unpacked as {compression}"):
            read(path)


def test_an_archive_that_expands_past_the_limit_is_refused_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(local_files, "ALWAYS_UNPACKED_BYTES", 16 * 2**20)
    Path("a.jsonl.zst").write_bytes(zstd(b"\n" * 2**20) * 10_000)  # 10 GiB
    monkeypatch.setattr(local_files, "MAX_EXPANSION", 2)
    tl.data.read(save("warm.jsonl", jsonl(ROWS)))
    tracemalloc.start()
    with refused("a.jsonl.zst unpacks to more than the limit, which is 16 MiB"):
        read("a.jsonl.zst")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 2**20


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"data": ROWS}),
        json.dumps({"version": "1", "source": "us", "tags": ["a"], "data": ROWS, "n": 2}, indent=2),
        json.dumps({"authors": [{"name": "A"}], "data": ROWS}),
        json.dumps({"type": "text2text", "instances": ROWS}),
        json.dumps({"test": ROWS[:1], "train": ROWS}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\r\n\r\n".join(json.dumps(row, indent="\t").replace("\n", "\r\n") for row in ROWS),
        ",\n".join(json.dumps(row, indent=2) for row in ROWS) + ",\n",
        "".join(map(json.dumps, ROWS)),
        json.dumps(ROWS[0]) + "\n" + json.dumps(ROWS[1], indent=2),
    ],
    ids=range(10),
)
def test_json_in_another_shape_gives_the_clean_rows(content, monkeypatch):
    for chunk in (1, 7, 2**16):
        monkeypatch.setattr(json_scanner, "CHUNK", chunk)
        assert read(save("a.json", content)) == ROWS


def test_a_row_that_holds_a_list_of_objects_is_not_taken_for_a_list_of_rows():
    row = {"prompt": "a", "data": [{"text": "b"}]}
    assert read(save("a.json", json.dumps(row, indent=2))) == [row]
    row = {"data": [{"role": "user", "content": "a"}]}
    assert read(save("a.json", jsonl([row, row]))) == [row, row]
    (found,) = read(save("a.json", jsonl([row])), columns={"messages": "data"})
    assert found["messages"] == row["data"]


def test_one_of_several_lists_is_named():
    save("a.json", json.dumps({"easy": ROWS[:1], "test": ROWS[1:]}))
    with refused("several lists: easy, test. Name one, as in 'a.json@easy'"):
        read("a.json")
    assert read("a.json@test") == ROWS[1:]
    assert read("a.json@all") == ROWS


def test_objects_over_several_lines_know_their_first_line(monkeypatch):
    monkeypatch.setattr(json_scanner, "CHUNK", 5)
    content = "\n".join(json.dumps(row, indent=2) for row in ROWS)
    assert read(save("a.json", content))[1].where == "a.json, line 5"
    with refused("line 11 (in the row that starts on line 9): This is not valid JSON"):
        read(save("a.json", content + '\n{\n"prompt":\n?}'))


def test_memory_does_not_grow_with_the_text_of_wrapped_or_compressed_rows():
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(5_000).hex()} for _ in range(4_000)]
    save("a.json", json.dumps({"data": rows}))
    save("b.json", "".join(json.dumps(row, indent=1) for row in rows))
    save("c.jsonl.zst", jsonl(rows))
    tl.data.read(save("warm.jsonl", jsonl(ROWS)))
    tracemalloc.start()
    lengths = [len(tl.data.read(name)) for name in ("a.json", "b.json", "c.jsonl.zst")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == [4_000] * 3 and peak < 5_000_000  # Each file has 40 MB.


MIXED_LAYOUTS = [
    {"prompt": "a", "completion": "b"},
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"text": "a", "id": 7},
    {"instruction": "a", "output": "b", "system": "c"},
    {"question": "a", "answer": "b"},
    {"prompt": "a", "chosen": "b", "rejected": "c"},
    {"source": "a", "reference": "b"},
]


def test_parquet_of_any_mix_of_layouts_gives_the_rows_of_json_lines():
    rng = random.Random(0)
    pairs = [[first, second] for first in MIXED_LAYOUTS for second in MIXED_LAYOUTS]
    for rows in [MIXED_LAYOUTS, *pairs, *(rng.sample(MIXED_LAYOUTS, 4) for _ in range(10))]:
        assert read(save("a.parquet", parquet_bytes(rows))) == list(map(standardize, rows))


def test_a_null_cell_stays_in_a_table_of_one_layout():
    """Checkpoints know rows by a digest of all their columns."""
    rows = [{"prompt": "a", "topic": "x"}, {"prompt": "b", "topic": None}]
    assert read(save("a.parquet", parquet_bytes(rows))) == rows


def test_arrow_streams_and_files():
    assert read(save("a.arrow", arrow_stream_bytes(ROWS))) == ROWS
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS * 600), "b.arrow")
    assert read("b.arrow") == ROWS * 600
    with refused("c.arrow can't be read as Arrow"):
        read(save("c.arrow", arrow_stream_bytes(ROWS)[:-40]))


def save_to_disk(folder, rows):
    save(f"{folder}/data-00000-of-00001.arrow", arrow_stream_bytes(rows))
    save(f"{folder}/cache-0123.arrow", arrow_stream_bytes([{"text": "left by map"}]))
    save(f"{folder}/dataset_info.json", "{}")
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    save(f"{folder}/state.json", json.dumps(state))


def test_a_saved_data_set_gives_its_shards_and_not_its_caches():
    save_to_disk("saved/train", ROWS)
    save_to_disk("saved/hard", ROWS[:1])
    save("saved/dataset_dict.json", '{"splits": ["hard", "train"]}')
    assert read("saved") == read("saved/train") == ROWS
    assert read("saved@hard") == ROWS[:1]


def test_shards_are_read_in_the_order_of_their_numbers():
    names = ["d/part-2.jsonl", "d/part-10.jsonl.gz", "d/z/part-1.json.zst"]
    save_named(*names, "d/.hidden.jsonl", "d/.cache/a.jsonl", "d/__MACOSX/a.jsonl")
    save("d/part-3.csv", "")
    for name in ("README.md", "LICENSE.txt", "dataset_info.json", "_SUCCESS", "load.py"):
        save(f"d/{name}", "{}")
    assert texts("d") == texts("d/") == texts("d/**/*") == names
    assert texts("d/*.jsonl*") == names[:2]
    assert read("d")[1].where == "d/part-10.jsonl.gz, line 1"
    assert list(pickle.loads(pickle.dumps(tl.data.read("d")))) == read("d")


def test_files_that_are_left_out_are_named(caplog):
    save_named("d/a.jsonl", "d/b.jsonl.lz4", "d/notes.txt", "d/test.jsonl", "d/README.md")
    assert texts("d") == ["d/a.jsonl"]
    assert caplog.messages == [
        "d: Reading the data files, and leaving out b.jsonl.lz4, notes.txt.",
        "d: Reading the training split, and leaving out test.jsonl.",
    ]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("training/0.jsonl", "testing/0.jsonl"),
        ("bank_train.jsonl", "bank_test.jsonl"),
        ("bankTrain.jsonl", "bankTest2.jsonl"),
        ("latest_contest.jsonl", "held-out.jsonl"),
        ("train.jsonl", "train_eval.jsonl"),
    ],
)
def test_the_test_split_is_read_only_when_it_is_named(train, test):
    save_named(f"d/{train}", f"d/{test}")
    assert texts("d") == texts("d@train") == texts("d/**/*.jsonl") == [f"d/{train}"]
    assert texts("d@test") == texts("d/**/*.jsonl@test") == texts(f"d/{test}") == [f"d/{test}"]
    assert len(texts("d@all")) == 2


def test_a_folder_without_a_training_split_is_refused_unless_its_name_says_so():
    save_named("d/test-0.jsonl", "e/test/test-0.jsonl", "f/train_sft-00000-of-00001.jsonl")
    save_named("f/train_gen-00000-of-00001.jsonl")
    with refused("d has no split 'train'. It has: test. Name one, as in 'd@test'"):
        read("d")
    with refused("It has: train_gen, train_sft"):
        read("f")
    assert len(read("d/test-*")) == len(read("e/test")) == len(read("f@train_sft")) == 1


def test_other_files_beside_training_files_are_neither_guessed_in_nor_out():
    save_named("d/math.jsonl", "d/training_tips.jsonl")
    with refused("d has files named for training, and also math.jsonl"):
        read("d")
    assert len(read("d@all")) == 2 and texts("d@train") == ["d/training_tips.jsonl"]


def test_a_repositorys_readme_says_which_files_are_which_split():
    save_named("d/a-0.jsonl", "d/a-1.jsonl", "d/b.jsonl", "d/extra/c.jsonl")
    card = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: "a-*"}
  - {split: test, path: [b.jsonl]}
- {config_name: extra, data_dir: extra}
---
# A data set
"""
    save("d/README.md", card)
    assert texts("d") == ["d/a-0.jsonl", "d/a-1.jsonl"]
    assert texts("d@test") == ["d/b.jsonl"]
    save("d/README.md", card.replace("default", "main"))
    with refused("d holds several data sets: main, extra"):
        read("d")


def test_a_folder_with_the_same_rows_twice_is_refused_with_a_remedy_that_works():
    save_named("d/main/train.jsonl", "d/socratic/train.jsonl", "d/main/test.jsonl")
    with refused("several data sets: main, socratic. Give one, as in d/socratic"):
        read("d")
    assert len(read("d/socratic")) == 1 and len(read("d/**/*")) == 2
    save_named("e/a.jsonl", "e/a.jsonl.gz")
    with refused("both a.jsonl and a.jsonl.gz, which seem to be the same rows"):
        read("e")
    assert len(read("e/**/*.jsonl.gz")) == 1


def test_a_name_may_have_brackets_or_an_at_sign():
    save_named("a[1]@b.jsonl", "c[1]@d/e.jsonl")
    assert len(read("a[1]@b.jsonl")) == len(read("c[1]@d")) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("d/*.csv", "No file matches d/*.csv."),
        ("d/b.jsonl", "There is no file d/b.jsonl."),
        ("d@test", "d has no splits. Leave out @test."),
        ("d/a.jsonl@test", "Leave out @test."),
        ("e", "e has no data file."),
        ("e/a.tar.gz", "Unpack it, and give the folder."),
        ("f", "f/a.csv is a Git LFS pointer"),
    ],
)
def test_a_bad_source_is_one_line(source, message):
    save_named("d/a.jsonl", "e/a.tar.gz")
    save("f/a.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with refused(message):
        read(source)


def test_there_may_be_more_shards_than_open_files():
    save_named(*(f"d/{i}.jsonl{suffix}" for i, suffix in enumerate(["", ".gz"] * 300)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(read("d")) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_shard_that_changes_in_use_is_not_misread():
    save_named("d/a.jsonl", "d/b.jsonl")
    rows = tl.data.read("d")
    save("d/b.jsonl", jsonl(ROWS))
    with refused("d/b.jsonl changed while it was in use"):
        rows[1]


class FakeBucket(MemoryFileSystem):
    protocol = "gs"
    root_marker = ""
    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("gs://").rstrip("/")


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(FakeBucket, "store", {})
    monkeypatch.setattr(FakeBucket, "pseudo_dirs", [""])
    monkeypatch.setattr(
        fsspec, "url_to_fs", lambda url, **_: (FakeBucket(), url.removeprefix("gs://"))
    )
    return FakeBucket()


def test_a_file_a_folder_or_a_glob_may_be_in_a_bucket(bucket):
    bucket.pipe("b/d/train-1.jsonl", jsonl(ROWS[:1]).encode())
    bucket.pipe("b/d/train-2.parquet.gz", gzip.compress(parquet_bytes(ROWS[1:])))
    bucket.pipe("b/d/test.csv", CSV.encode())
    for source in (
        "gs://b/d",
        "gs://b/d/",
        "gs://b/d/train-*",
        "gs://b/d@test",
        "gs://b/d/test.csv",
    ):
        assert read(source) == ROWS
    assert read("gs://b/d")[0].where == "gs://b/d/train-1.jsonl, line 1"
    with refused("There is no file gs://b/e.csv"):
        read("gs://b/e.csv")

    pickled = pickle.dumps(tl.data.read("gs://b/d"))
    assert list(pickle.loads(pickled)) == ROWS
    bucket.pipe("b/d/train-1.jsonl", jsonl(ROWS).encode())
    with refused("gs://b/d/train-1.jsonl changed while it was in use"):
        pickle.loads(pickled)


def test_a_bucket_that_refuses_is_one_line(bucket, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Anonymous caller has no access, 401")

    monkeypatch.setattr(FakeBucket, "info", refuse)
    with refused("gs://b/a.csv can't be read: Anonymous caller has no access"):
        read("gs://b/a.csv")
