import json
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

import tunix_like as tl
from tunix_like.data import text_files
from tunix_like.data.layouts import standardize

ROWS = [{"prompt": "007", "completion": "NA"}, {"prompt": 'Say "é"; twice,\nplease', "completion": "2024-01-02"}]
CSV = 'prompt,completion\n007,NA\n"Say ""é""; twice,\nplease",2024-01-02\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, **options):
    rows = tl.data.read(path, **options)
    return [rows[i] for i in range(len(rows))]


def saved(tmp_path, name, content, encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return tmp_path / name


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\r\n" + JSONL.replace("}\n", "}\r\n \r\n").replace('"prompt"', '"Prompt"')),
        ("a.json", JSONL.strip()),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.JSONL", json.dumps(ROWS)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",c", ", c").replace(",N", ", N").replace(",2", ", 2")),
        ("a.csv", CSV.replace("NA\n", "NA\r\n\r\n,\r\n").replace("completion\n", "completion\r\n")),
        ("a.csv", "Exported on Monday, by me\n\n" + CSV.replace("prompt,completion", "PROMPT, Completion")),
        ("a.csv", 'sep=;\nprompt;completion;\n007;NA;\n"Say ""é""; twice,\nplease";2024-01-02;\n'),
        ("a.tsv", 'prompt\tcompletion\n007\tNA\n"Say ""é""; twice,\nplease"\t2024-01-02\n'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content, encoding):
    assert read(saved(tmp_path, name, content, encoding)) == ROWS


def test_a_source_column_is_a_prompt_only_in_translation_data():
    assert "prompt" not in standardize({"source": "olympiads", "problem": "1 + 1?"})
    assert standardize({"source": "a", "reference": "b"})["prompt"] == standardize({"source": "a"})["prompt"] == "a"


def test_parquet_adds_no_null_fields(tmp_path):
    rows = [{"messages": [user("007")], "tools": [{"name": "f", "parameters": {key: 1}}]} for key in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [standardize(row) for row in rows]


def test_aligned_text_files(tmp_path):
    files = {
        "prompt": saved(tmp_path, "en.txt", "one\r\n\r\ntwo\u2028!\r\n"),
        "answer": saved(tmp_path, "de.txt", "eins\n\nzwei\n\n"),
    }
    assert read(files) == [{"prompt": "one", "answer": "eins"}, {"prompt": "two\u2028!", "answer": "zwei"}]
    saved(tmp_path, "de.txt", "eins\n")
    with pytest.raises(tl.UserError, match=r"line 3 is blank or missing in .*de\.txt"):
        read(files)


@pytest.mark.parity
def test_a_hub_data_set_is_read_through_datasets(tmp_path):
    pytest.importorskip("datasets")
    saved(tmp_path, "test.jsonl", '{"Question": "Why?", "answer": "So."}\n')
    assert read(f"hf:{tmp_path}@test")[0]["prompt"] == [user("Why?")]


def test_columns_rename_reach_inside_and_gather(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"Q": "a", "meta": {"ranked": ["b", "c"]}, "x": 1, "y": 2}')
    (row,) = read(path, columns={"prompt": "q", "completion": "meta.ranked.-1", "votes": ["x", "y"]}, chat=True)
    assert (row["prompt"], row["completion"], row["votes"]) == ([user("a")], "c", [1, 2])
    with pytest.raises(tl.UserError, match=r"line 1: There is no column 'query'\. There are: q, meta"):
        read(path, columns={"prompt": "query"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "a", "input": "b", "output": "c"}, {"prompt": [user("a\n\nb")], "completion": "c"}),
        ({"instruction": "a", "context": "", "response": "c"}, {"prompt": [user("a")], "completion": "c"}),
        (
            {"instruction": "a", "history": [["q", "r"]], "output": "c"},
            {"prompt": [user("q"), assistant("r"), user("a")]},
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"messages": [user("a"), assistant("b")], "prompt": [user("a")]},
        ),
        (
            {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]},
            {"prompt": [user("a")], "rejected": [assistant("c")]},
        ),
        (
            {"prompt": "a", "chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("b")]},
            {"prompt": [user("a")], "chosen": [assistant("b")]},
        ),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, {"prompt": "The sky is", "chosen": " blue."}),
        (
            {
                "input": {"messages": [user("a")]},
                "preferred_output": [assistant("b")],
                "non_preferred_output": [assistant("c")],
            },
            {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c")]},
        ),
        ({"prompt": [user("a")], "reward_model": {"ground_truth": "18"}}, {"answer": "18"}),
        ({"messages": json.dumps([user([{"type": "text", "text": "a"}])])}, {"messages": [user("a")]}),
    ],
)
def test_layouts(row, expected):
    found = standardize(row)
    assert {name: found[name] for name in expected} == expected
    assert standardize(found) == found


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": \n', "a.jsonl, line 4: This is not valid JSON"),
        ("a.jsonl", JSONL + "7\n", "line 3: A row must be an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' stands twice"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "differ only in letter case"),
        ("a.jsonl", '{"a": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
        ("a.jsonl", '{"a": ' + "[" * 900, "not valid JSON"),
        ("a.json", "[" * 10**5, "limit of 64 levels"),
        ("a.jsonl", '{"a": "' + "x" * 2000 + '"}', "line 1: The row is longer than the limit"),
        ("a.csv", "prompt\n" + "x" * 2000, "line 2: The row is longer than the limit"),
        ("a.json", json.dumps({"data": ROWS}, indent=2), "needs an array of rows"),
        ("a.csv", CSV + "a,b,c\n", "a.csv, line 5: The row has 3 cells, but the header has 2"),
        ("a.csv", CSV + '"open,b\nc,d\n', "a.csv, line 5: unexpected end of data"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.parquet", "text", "can't be read as Parquet"),
        ("a.xlsx", "", "not of a known kind"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_reported_with_its_place_and_reason(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 1000)
    with pytest.raises(tl.UserError, match=re.escape(message)):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", JSONL)])
def test_another_encoding_is_refused_and_not_guessed(tmp_path, name, content):
    with pytest.raises(tl.UserError, match="Save the file as UTF-8"):
        read(saved(tmp_path, name, content, "cp1252"))


def test_a_file_that_changes_in_use_is_not_misread(tmp_path):
    rows = tl.data.read(saved(tmp_path, "a.jsonl", JSONL))
    saved(tmp_path, "a.jsonl", " " + JSONL)
    with pytest.raises(tl.UserError, match="changed while it was in use"):
        rows[1]


@pytest.mark.parametrize(("name", "header", "line"), [("a.jsonl", "", '{"text": "%s"}\n'), ("a.csv", "text\n", "%s\n")])
def test_memory_does_not_grow_with_the_text(tmp_path, name, header, line):
    path = saved(tmp_path, name, header + line % ("x" * 10_000) * 2000)
    tl.data.read(path)  # imports
    tracemalloc.start()
    rows = tl.data.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 2000 and peak < path.stat().st_size / 10
