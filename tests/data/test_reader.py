import csv
import errno
import io
import json
import random
import re
import tracemalloc
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest

import tunix_like as tl
from tunix_like.data.layouts import standardize
from tunix_like.data.readers import json_scanner, text_files

ROWS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": 'Say "é"; twice,\nplease', "completion": "2024-01-02"},
]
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
        ("a.jsonl", JSONL.replace("\n", "\r")),
        ("a.json", JSONL.strip()),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.JSONL", json.dumps(ROWS)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",c", ", c").replace(",N", ", N").replace(",2", ", 2")),
        ("a.csv", CSV.replace("NA\n", "NA\r\n\r\n,\r\n").replace("completion\n", "completion\r\n")),
        (
            "a.csv",
            "Exported on Monday, by me\n\n"
            + CSV.replace("prompt,completion", "PROMPT, Completion"),
        ),
        ("a.csv", 'sep=;\nprompt;completion;\n007;NA;\n"Say ""é""; twice,\nplease";2024-01-02;\n'),
        ("a.tsv", 'prompt\tcompletion\n007\tNA\n"Say ""é""; twice,\nplease"\t2024-01-02\n'),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content, encoding):
    assert read(saved(tmp_path, name, content, encoding)) == ROWS


def test_a_source_column_is_a_prompt_only_in_translation_data():
    assert "prompt" not in standardize({"source": "olympiads", "problem": "1 + 1?"})
    assert (
        standardize({"source": "a", "reference": "b"})["prompt"]
        == standardize({"source": "a"})["prompt"]
        == "a"
    )


def test_parquet_adds_no_null_fields(tmp_path):
    rows = [
        {"messages": [user("007")], "tools": [{"name": "f", "parameters": {key: 1}}]}
        for key in "ab"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [standardize(row) for row in rows]


def test_aligned_text_files(tmp_path):
    files = {
        "prompt": saved(tmp_path, "en.txt", "one\r\n\r\ntwo\u2028!\r\n"),
        "answer": saved(tmp_path, "de.txt", "eins\n\nzwei\n\n"),
    }
    assert read(files) == [
        {"prompt": "one", "answer": "eins"},
        {"prompt": "two\u2028!", "answer": "zwei"},
    ]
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
    (row,) = read(
        path,
        columns={"prompt": "q", "completion": "meta.ranked.-1", "votes": ["x", "y"]},
        chat=True,
    )
    assert (row["prompt"], row["completion"], row["votes"]) == ([user("a")], "c", [1, 2])
    with pytest.raises(
        tl.UserError, match=r"line 1: There is no column 'query'\. There are: q, meta"
    ):
        read(path, columns={"prompt": "query"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"instruction": "a", "input": "b", "output": "c"},
            {"prompt": [user("a\n\nb")], "completion": "c"},
        ),
        (
            {"instruction": "a", "context": "", "response": "c"},
            {"prompt": [user("a")], "completion": "c"},
        ),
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
            {
                "prompt": "a",
                "chosen": [user("a"), assistant("b")],
                "rejected": [user("a"), assistant("b")],
            },
            {"prompt": [user("a")], "chosen": [assistant("b")]},
        ),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            {"prompt": "The sky is", "chosen": " blue."},
        ),
        (
            {
                "input": {"messages": [user("a")]},
                "preferred_output": [assistant("b")],
                "non_preferred_output": [assistant("c")],
            },
            {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c")]},
        ),
        ({"prompt": [user("a")], "reward_model": {"ground_truth": "18"}}, {"answer": "18"}),
        (
            {"messages": json.dumps([user([{"type": "text", "text": "a"}])])},
            {"messages": [user("a")]},
        ),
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
        (
            "a.json",
            json.dumps([ROWS[0], {"a": "x" * 2000}]),
            "row 2 (line 1): The row is longer than the limit",
        ),
        (
            "a.json",
            json.dumps([{"a": "é" * 600}], ensure_ascii=False),
            "row 1: The row is longer than the limit",
        ),
        (
            "a.csv",
            'a,b\n"' + "x\n" * 400 + '","' + "x\n" * 400 + '"',
            "line 2: The row is longer than the limit",
        ),
        (
            "a.json",
            '[\n{"a": 1},\n{"a":\n?}]',
            "a.json, row 2 (line 4): This is not valid JSON (Expecting value)",
        ),
        (
            "a.json",
            '[{"a": 1}',
            "row 1 (line 1): This is not valid JSON (',' or ']' must follow, not the end of",
        ),
        (
            "a.json",
            '[{"a": 1},]',
            "row 1 (line 1): This is not valid JSON (a comma follows the last row)",
        ),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "a.json, line 2: There is more text after the array"),
        ("a.json", '[{"a": 1}, {"a": 1, "a": 2}]', "a.json, row 2: The key 'a' stands twice"),
        ("a.json", " [ ] ", "has no rows"),
        ("a.csv", "a,b,a\n1,2,3\n", "line 1: The column 'a' stands twice"),
        ("a.json", '{"data": [{"a": 1},\n{"a": ?}]}', "a.json, line 2: This is not valid JSON"),
        ("a.csv", CSV + "a,b,c\n", "a.csv, line 5: The row has 3 cells, but the header has 2"),
        ("a.csv", CSV + '"open,b\nc,d\n', "a.csv, line 5: unexpected end of data"),
        ("a.csv", "prompt,completion\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.parquet", "text", "can't be read as Parquet"),
        ("a.xls", "", "not of a known kind. Save it as .xlsx"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_reported_with_its_place_and_reason(
    tmp_path, monkeypatch, name, content, message
):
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


@pytest.mark.parametrize(
    ("name", "start", "line", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.csv", "text\n", "%s\n", ""),
        ("a.json", "[", '{"text": "%s"},', "]"),
    ],
)
def test_memory_does_not_grow_with_the_text(tmp_path, name, start, line, end):
    path = saved(tmp_path, name, start + (line % ("x" * 10_000) * 2000).removesuffix(",") + end)
    tl.data.read(path)  # imports
    tracemalloc.start()
    rows = tl.data.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 2000 and peak < path.stat().st_size / 10


def test_a_row_of_65_mib_in_an_array_is_refused_before_the_rest_is_read(tmp_path):
    path = saved(
        tmp_path,
        "a.json",
        '[{"text": "a"},\n{"text": "' + "x" * 65 * 2**20 + '"}, and this is not JSON',
    )
    with pytest.raises(
        tl.UserError, match=r"row 2 \(line 2\): The row is longer than the limit of 64 MiB"
    ):
        tl.data.read(path)


def test_an_array_is_read_as_json_reads_it_wherever_its_chunks_end(monkeypatch):
    rng = random.Random(0)
    values = [
        -1.5e-7,
        12345678901234567890,
        True,
        None,
        'a"],{\\',
        "é😀\n",
        [],
        {"a": [{"b": False}]},
        float("-inf"),
    ]
    for chunk in range(1, 40):
        monkeypatch.setattr(json_scanner, "CHUNK", chunk)
        items = rng.choices([*values, {"row": rng.choices(values, k=4)}], k=8)
        text = json.dumps(items, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        scanner = json_scanner.Scanner(io.StringIO(text))
        assert [json.loads(scanner.take_value()) for _ in scanner.items()] == items


def test_a_table_with_50000_columns_is_read_and_its_messages_are_short(tmp_path):
    names = [f"c{i}" for i in range(50_000)]
    path = saved(tmp_path, "a.csv", f"{','.join(names)}\n{','.join(reversed(names))}\n")
    (row,) = read(path, columns={"prompt": "c0", "all": names})
    assert row["prompt"] == "c49999" and row["all"] == names[::-1]
    with pytest.raises(tl.UserError, match=r"There are: c0, c1, .*, c19 and 49,980 more\.$"):
        read(path, columns={"prompt": "query"})


def test_a_column_name_cannot_drive_the_terminal(tmp_path):
    path = saved(tmp_path, "a.csv", "a\x1b[2J,b\n1,2\n")
    with pytest.raises(tl.UserError, match=re.escape(r"There are: 'a\x1b[2j', b.")):
        read(path, columns={"prompt": "query"})


@pytest.mark.parametrize(
    "rows",
    [
        '"Hello\tHallo\nGood\tGut\nBye"\tTschüss\nYes\tJa\n',
        'Hello\t"Hallo\nGood\tGut\nBye\tTschüss"\nYes\tJa\n',
    ],
)
def test_stray_quotes_that_would_merge_rows_of_a_tsv_are_refused(tmp_path, rows):
    with pytest.raises(
        tl.UserError, match=r"a\.tsv, line 2: A quote opens here and closes on line 4"
    ):
        read(saved(tmp_path, "a.tsv", "prompt\tcompletion\n" + rows))


@pytest.mark.parametrize(
    "rows",
    [
        '"Hello\tHallo\n"Good\tGut\nBye\tTschüss\n',
        '"Hello\t"Hallo\nGood\tGut\nBye"\tTschüss"\n',
        '"Go," he said.\t"Geh!"\n"So\tAlso\n',
    ],
)
def test_a_tsv_that_can_only_be_unquoted_keeps_its_quotes(tmp_path, rows):
    found = read(saved(tmp_path, "a.tsv", "prompt\tcompletion\n" + rows))
    assert [[row["prompt"], row["completion"]] for row in found] == [
        row.split("\t") for row in rows.splitlines()
    ]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, name, delimiter):
    rng = random.Random(0)
    pieces = ["a", "é", '"', ",", ";", " ", "\n", "\r\n", "\n\tindented"]
    rows = [
        {key: "x" + "".join(rng.choices(pieces, k=4)) for key in ("prompt", "completion")}
        for _ in range(200)
    ]
    with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["prompt", "completion"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert read(tmp_path / name) == rows


def test_a_row_whose_cells_are_names_of_columns_is_not_the_header(tmp_path):
    path = saved(tmp_path, "a.csv", "text,kind\nHi,greeting\nquestion,answer\n")
    assert read(path) == [
        {"text": "Hi", "kind": "greeting"},
        {"text": "question", "kind": "answer"},
    ]


def test_a_column_without_a_name_is_kept_unless_it_numbers_the_rows(tmp_path):
    path = saved(tmp_path, "a.csv", ",prompt,,completion\n0,a,b,c\n1,d,,e\n")
    assert read(path) == [
        {"prompt": "a", "completion": "c", "column_3": "b"},
        {"prompt": "d", "completion": "e"},
    ]


def test_text_that_parquet_stores_as_bytes_is_text(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["é".encode(), b"\xff"]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [{"text": "é"}, {"text": {"bytes": 1}}]


def test_a_parquet_column_that_stands_twice_is_refused(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet"
    )
    with pytest.raises(tl.UserError, match="The column 'text' stands twice"):
        read(tmp_path / "a.parquet")


def test_a_template_takes_any_column_and_leaves_other_braces(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"Mail Body": "{choices}", "choices": ["é", 2]}')
    (row,) = read(
        path, prompt_template='{Mail Body} {choices} as {"pick": 1}', columns={"choices": []}
    )
    assert row == {"mail body": "{choices}", "prompt": '{choices} ["é", 2] as {"pick": 1}'}


def test_columns_reach_inside_a_cell_of_json(tmp_path):
    path = saved(tmp_path, "a.csv", 'prompt,ranked\na,"[""b"", ""c""]"\n')
    (row,) = read(path, columns={"chosen": "ranked.0", "rejected": "ranked.-1"})
    assert (row["chosen"], row["rejected"]) == ("b", "c")


def test_a_full_disk_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tempfile.TemporaryFile", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    )
    with pytest.raises(
        tl.UserError, match=r"a\.csv can't be read: No space left on device\..* set TMPDIR"
    ):
        read(saved(tmp_path, "a.csv", CSV))
