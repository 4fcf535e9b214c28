"""Data sets can be pickled, as Grain's worker processes need."""

import gc
import json
import pickle
import subprocess
import sys
from pathlib import Path

import grain
import pyarrow
import pyarrow.parquet
import pytest

import tunix_like as tl

ROWS = [{"prompt": "één", "completion": "one"}, {"prompt": "twee", "completion": "two"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = "prompt,completion\néén,one\ntwee,two\n"
# Only the first is read in place. The others go through a temporary file.
SOURCES = [
    "a.jsonl",
    "utf16.jsonl",
    "a.json",
    "a.csv",
    "a.tsv",
    "a.parquet",
    "nl.txt",
    {"prompt": "nl.txt", "completion": "en.txt"},
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(JSONL, "utf-8")
    Path("utf16.jsonl").write_text(JSONL, "utf-16")
    Path("a.json").write_text(json.dumps(ROWS), "utf-8")
    Path("a.csv").write_text(CSV, "utf-8")
    Path("a.tsv").write_text(CSV.replace(",", "\t"), "utf-8")
    Path("nl.txt").write_text("één\n\ntwee\n", "utf-8")
    Path("en.txt").write_text("one\n\ntwo\n", "utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")


def described(rows):
    """Each row, with its place and all else that it knows about itself."""
    return [(rows[i], vars(rows[i])) for i in range(len(rows))]


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_a_pickle_outlives_its_data_set_and_the_working_directory(source, tmp_path, monkeypatch):
    rows = tl.data.read(source, chat=True)
    expected = described(rows)
    pickled = pickle.dumps(rows)
    del rows
    gc.collect()
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(pickled)
    assert described(copy) == described(copied(copy)) == expected


def test_another_process_reads_the_same_rows_and_leaves_the_original_working():
    originals = [tl.data.read(source) for source in SOURCES]
    script = (
        "import pickle, sys;"
        "data_sets = pickle.load(sys.stdin.buffer);"
        "pickle.dump([[rows[0], rows[1]] for rows in data_sets], sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(originals),
        cwd=Path(tl.__file__).parent.parent,
    )
    assert list(map(described, pickle.loads(output))) == list(map(described, originals))


def test_a_grain_pipeline_keeps_the_file_and_line():
    rows = tl.data.read("a.csv", prompt_template="Translate: {prompt}")
    copy = copied(grain.MapDataset.source(rows).slice(slice(1, None)))
    assert copy[0] == {"prompt": "Translate: twee", "completion": "two"}
    assert copy[0].where == "a.csv, line 3"


def test_a_pickle_does_not_grow_with_the_text():
    Path("long.csv").write_text("text\n" + ("x" * 1000 + "\n") * 1000)
    assert len(pickle.dumps(tl.data.read("long.csv"))) < 10_000


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_copy_refuses_a_file_that_has_changed_or_gone(name):
    pickled = pickle.dumps(tl.data.read(name))
    Path(name).write_bytes(b"\n" + Path(name).read_bytes())
    with pytest.raises(tl.UserError, match=f"{name} changed while it was in use"):
        pickle.loads(pickled)
    Path(name).unlink()
    with pytest.raises(tl.UserError, match=f"{name} can't be read: No such file"):
        pickle.loads(pickled)


def test_the_built_in_tasks_can_be_pickled():
    assert copied(tl.data.sums()) == tl.data.sums()
    Path("gsm8k.jsonl").write_text('\n{"question": "How many?", "answer": "#### 3"}\n')
    rows = tl.data.gsm8k(path="gsm8k.jsonl")
    assert described(copied(rows)) == described(rows)
    assert copied(rows)[0].where == "gsm8k.jsonl, line 2"
