"""What is said about the data before training, and which unused columns stop a job."""

import csv
import json
import re
import shlex

import pytest

import tunix_like as tl
from tunix_like.data import review as reviewing
from tunix_like.data.concatenation import concatenate
from tunix_like.data.review import review

STORY = "Ann has three apples and Bob has four."
QA = {"question": "How many in all?", "answer": "7"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def saved(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def suggested_options(error):
    """The arguments of `read` for each set of flags that a message suggests."""
    suggestions = []
    for flags in re.findall(r"give (--.*?')\.(?: |$)", str(error)):
        words = shlex.split(flags)
        options = {
            flag.removeprefix("--"): value
            for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        suggestions.append(
            {name: v if name == "prompt_template" else json.loads(v) for name, v in options.items()}
        )
    return suggestions


def test_concatenated_rows_keep_their_order_and_place(tmp_path):
    file = tl.data.read(saved(tmp_path / "a.csv", [{"text": "a"}, {"text": "b"}]))
    rows = concatenate([file, [{"text": "c"}], file])
    assert [row["text"] for row in rows] == ["a", "b", "c", "a", "b"]
    assert rows[2].where == "Data set 2, row 1"
    assert rows[-1].where == f"{tmp_path}/a.csv, line 3"


AMBIGUOUS = [
    (
        "sft",
        "category",
        [{"text": "Where is my card?", "category": "card"}, {"text": "Hi", "category": "greeting"}],
    ),
    ("sft", "label", [{"text": "Loved it", "label": 1}, {"text": "1 star", "label": 0}]),
    ("sft", "klasse", [{"text": "Gut", "klasse": "x"}, {"text": "Schlecht", "klasse": "y"}]),
    ("sft", "summary", [{"id": 1, "text": STORY, "summary": "Apples."}]),
    ("sft", "system", [{"text": STORY, "system": "Be brief."}] * 2),
    ("sft", "body", [{"body": STORY, **QA}]),
    ("rl", "body", [{"body": STORY, **QA}]),
    ("sft", "email", [{"email": STORY, **QA}]),
    ("sft", "正文", [{"正文": "安有三个苹果，鲍勃有四个苹果。", **QA}]),
    ("sft", "solution", [{**QA, "solution": "We add three and four to get 7."}]),
    ("rl", "choices", [{**QA, "choices": ["7", "8"]}]),
    ("sft", "option a", [{**QA, "option a": "six", "option b": "seven"}]),
    ("sft", "b", [{**QA, "a": "7", "b": "8"}]),
    ("sft", "question", [{"instruction": "Add.", "question": "3 and 4?", "output": "7"}]),
    ("sft", "input", [{"prompt": "Add.", "input": "3 and 4", "completion": "7"}]),
    (
        "sft",
        "documents",
        [{"messages": [user("Who?"), assistant("Ann")], "documents": [{"text": STORY}]}],
    ),
    (
        "sft",
        "image_path",
        [{"prompt": "What is this?", "completion": "A cat", "image_path": "cat.png"}],
    ),
    ("dpo", "context", [{"prompt": "Who?", "chosen": "Ann", "rejected": "Eve", "context": STORY}]),
    ("dpo", "query", [{"query": "Colour?", "chosen": "It is blue.", "rejected": "It is red."}]),
    ("sft", "reasoning", [{"prompt": "3 + 4?", "reasoning": "Count up.", "completion": "7"}]),
    ("sft", "label", [{"prompt": "3 + 4?", "completion": str(n), "label": n == 7} for n in (7, 8)]),
    (
        "sft",
        "label",
        [{"prompt": "3 + 4?", "completion": str(n), "label": int(n == 7)} for n in (7, 10, 20)],
    ),
    (
        "sft",
        "weight",
        [{"prompt": "1 + 0?", "completion": "1", "weight": weight} for weight in (1, 0)],
    ),
]


@pytest.mark.parametrize(
    ("method", "name", "rows"), AMBIGUOUS, ids=[f"{case[0]}-{case[1]}" for case in AMBIGUOUS]
)
def test_an_unused_column_that_changes_the_job_stops_it_and_each_remedy_works(
    tmp_path, method, name, rows
):
    used = ["answer"] if method == "rl" else []
    with pytest.raises(tl.UserError, match=rf"^Row 1: .*{name}.*remove it from the rows"):
        review(rows, None, method, used)

    path = saved(tmp_path / "rows.jsonl", rows)
    with pytest.raises(tl.UserError, match=rf"rows\.jsonl, line 1: .*{name}") as refusal:
        review(tl.data.read(path), None, method, used)
    *using_it, without_it = suggested_options(refusal.value)
    assert name not in tl.data.read(path, **without_it)[0]
    review(tl.data.read(path, **without_it), None, method, used)
    for options in using_it:
        mended = tl.data.read(path, **options)
        review(mended, None, method, used)
        value = rows[0][name]
        seen = str([mended[0]["prompt"], mended[0].get("completion")])
        assert (json.dumps(value) if isinstance(value, list) else str(value)) in seen
        assert method != "sft" or "completion" in mended[0]


def test_a_body_beside_a_question_joins_the_prompt_with_the_suggested_flag(tmp_path):
    path = saved(tmp_path / "a.csv", [{"Body": STORY, "Question": "How many?", "Answer": 7}])
    with pytest.raises(tl.UserError, match="The column body would go unused") as refusal:
        review(tl.data.read(path), None, "sft")
    row = tl.data.read(path, **suggested_options(refusal.value)[0])[0]
    assert (row["prompt"], row["completion"]) == ([user(f"{STORY}\n\nHow many?")], "7")


def test_a_suggestion_keeps_the_columns_that_were_given(tmp_path):
    path = saved(tmp_path / "a.csv", [{"q": "Who?", "r": "Ann", "passage": STORY}])
    columns = {"prompt": "q", "completion": "r"}
    with pytest.raises(tl.UserError) as refusal:
        review(tl.data.read(path, columns=columns), None, "sft")
    assert suggested_options(refusal.value)[-1] == {"columns": columns | {"passage": []}}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"text": "Hi", "category": "greeting"},
            {"prompt_template": "Classify: {text}"},
            {"prompt": "Classify: Hi", "completion": "greeting"},
        ),
        (
            {"text": "Hi", "category": "greeting"},
            {"columns": {"completion": "category"}},
            {"prompt": "Hi", "completion": "greeting"},
        ),
        (
            {"topic": "owls", "messages": [user("Go on."), assistant("They hoot.")]},
            {"prompt_template": "Tell of {topic}."},
            {"prompt": "Tell of owls.", "completion": [assistant("They hoot.")]},
        ),
        (
            {"page": STORY, "prompt": "a", "completion": "b"},
            {"columns": {"text": "page"}},
            {"text": STORY, "prompt": None},
        ),
    ],
)
def test_an_option_that_would_have_no_effect_stops_the_job(tmp_path, row, options, expected):
    path = saved(tmp_path / "a.jsonl", [row])
    with pytest.raises(tl.UserError, match="line 1") as refusal:
        review(tl.data.read(path, **options), None, "sft")
    columns = json.loads(
        shlex.split(str(refusal.value).rpartition("give ")[2].removesuffix("."))[1]
    )
    mended = tl.data.read(path, **options | {"columns": columns})
    assert review(mended, None, "sft") == []
    assert {name: mended[0].get(name) for name in expected} == expected


def test_rows_without_a_system_text_do_not_skip_the_template_unnoticed(tmp_path):
    rows = [
        {"prompt": "a", "completion": "b", "system": "Be brief."},
        {"prompt": "c", "completion": "d"},
    ]
    path = saved(tmp_path / "a.jsonl", rows)
    with pytest.raises(tl.UserError, match=r"line 2: The prompt would be plain text.* --chat true"):
        review(tl.data.read(path), None, "sft")
    assert review(tl.data.read(path, chat=True), None, "sft") == []
    assert review(tl.data.read(path, columns={"system": []}), None, "sft") == []


def test_dicts_are_judged_like_a_file_whatever_the_case_of_their_names():
    with pytest.raises(tl.UserError, match="The column Body would go unused"):
        review([{"Body": STORY, "Question": "How many?", "Answer": "7"}], None, "sft")
    with pytest.raises(tl.UserError, match="The column label would go unused"):
        review([{"Text": STORY, "Label": "fruit"}], None, "sft")


def test_cells_that_a_layout_parses_count_as_used(tmp_path):
    row = {
        "instruction": "c",
        "history": '[["a", "b"]]',
        "output": json.dumps([assistant(STORY)]),
        "system": "Hush.",
    }
    assert review(tl.data.read(saved(tmp_path / "a.csv", [row])), None, "sft") == []


def test_a_prompt_that_the_messages_do_not_hold_is_named():
    rows = [{"prompt": "Something else", "messages": [user("Hi"), assistant("Hello")]}]
    assert review(rows, None, "sft") == ["Columns that are not used: original_prompt."]


def web_page(i):
    return {
        "text": STORY,
        "id": f"<urn:{i}>",
        "url": f"https://a.example/{i}",
        "title": "Fruit",
        "dump": f"CC-{i}",
    }


@pytest.mark.parametrize(
    ("method", "rows", "unused"),
    [
        (
            "sft",
            [web_page(i) | {"language_score": i / 9} for i in range(5, 9)],
            "id, url, title, dump, language_score",
        ),
        (
            "sft",
            [{"text": STORY, "doi": f"10.1/{i}", "edu": i + 0.5} for i in range(3)],
            "doi, edu",
        ),
        ("sft", [{"text": STORY, "meta": {"set": name}} for name in "xz"], "meta"),
        ("sft", [{"text": f"{STORY} Mood: glad", "review": STORY, "label": 1}], "label"),
        (
            "sft",
            [{"instruction": "Add.", "input": "3, 4", "output": "7", "text": "# Add. # 3, 4 # 7"}],
            "text",
        ),
        (
            "sft",
            [{"instruction": "Add.", "context": "", "response": "7", "category": "open_qa"}],
            "category",
        ),
        (
            "sft",
            [{**QA, "question_id": "q1", "input_type": "sum", "notes": STORY}],
            "question_id, input_type, notes",
        ),
        (
            "sft",
            [{"prompt": f"{STORY} Who?", "completion": "Ann", "context": STORY, "id": 5}],
            "id",
        ),
        (
            "sft",
            [
                {"prompt": "Mood?", "completion": text, "label": i}
                for i, text in enumerate(["sad", "ok"])
            ],
            "label",
        ),
        ("sft", [{"prompt": "Who?", "chosen": "Ann", "rejected": "Eve"}], "rejected"),
        (
            "dpo",
            [{"prompt": "Who?", "chosen": "Ann", "rejected": "Eve", "rationale": STORY}],
            "rationale",
        ),
        ("rl", [{**QA, "solution": "We add three and four to get seven."}], "solution"),
    ],
)
def test_harmless_columns_are_named_and_stop_nothing(method, rows, unused):
    assert review(rows, None, method, ["answer"] if method == "rl" else []) == [
        f"Columns that are not used: {unused}."
    ]


def test_nothing_is_said_when_every_column_is_used():
    assert review(tl.data.sums(), tl.data.sums("test"), "sft") == []
    assert review(tl.data.sums(), tl.data.sums("test"), "rl", ["answer"]) == []
    assert (
        review([{"prompt": "a", "chosen": "b", "rejected": "c", "margin": 2}], None, "reward") == []
    )
    assert review([{"messages": [user("a"), assistant("b")], "label": False}], None, "kto") == []


def test_columns_that_rewards_or_environments_take_are_used():
    rows = [{"body": STORY, "tests": "assert f()", **QA}]
    assert review(rows, None, "rl", ["body", "tests", "answer"]) == []
    assert review(rows, None, "rl", ["*"]) == [
        "Columns that are not part of the prompt, and reach only your own code: body."
    ]


def test_each_of_several_files_and_the_held_out_rows_are_checked():
    many = [{"prompt": "a", "completion": "b"}] * 100_000
    with pytest.raises(tl.UserError, match="body"):
        review(concatenate([many, [{"body": STORY, **QA}]]), None, "sft")
    with pytest.raises(tl.UserError, match="body"):
        review([QA], [{"body": STORY, **QA}], "sft")


def test_a_malformed_row_is_left_for_training_to_report():
    assert review([{"text": "a"}, 7, {"messages": "?"}, {"other": "b"}], None, "sft") == []


def test_held_out_rows_that_are_training_rows_are_counted_in_any_layout():
    rows = [{"question": f"Q{i}", "answer": f"A{i}"} for i in range(10)]
    held_out = [
        {"question": "Q1", "answer": "A1"},
        {"messages": [user("Q2"), assistant("A2 ")]},
        {"system": "Be brief.", "prompt": "Q3", "completion": "A3"},
        {"question": "Q77", "answer": "A1"},
    ]
    (line,) = review(rows, held_out, "sft")
    assert line.startswith(
        "2 of the 4 held-out rows are also training rows, and 1 more have the prompt of a training"
    )
    assert review(rows, held_out[3:], "sft") == []


def test_rows_of_an_environment_are_compared_without_their_ids():
    rows = [{"id": i, "secret": i} for i in range(5)]
    (line,) = review(rows, [{"id": 90, "secret": 4}, {"id": 0, "secret": 5}], "rl", ["*"])
    assert line.startswith("1 of the 2 held-out rows are also training rows,")


@pytest.mark.parametrize(("length", "most_reads"), [(10, 2 * 110), (100_000, 2 * 3)])
def test_only_a_sample_of_a_large_data_set_is_read_and_the_lines_say_so(
    monkeypatch, length, most_reads
):
    monkeypatch.setattr(reviewing, "MOST_ROWS_FOR_COLUMNS", 10)
    monkeypatch.setattr(reviewing, "MOST_ROWS_FOR_OVERLAP", 100)

    class Endless:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return {"text": "x" * length, "id": index}

    rows = Endless()
    columns, overlap = review(rows, rows, "sft")
    assert rows.reads <= most_reads
    assert "of the 1,000,000,000 rows): id." in columns
    assert "of the 1,000,000,000 training rows" in overlap
    assert review(rows, [{"text": "new"}], "sft")[-1].startswith(
        "No overlap was found by comparing a sample of"
    )


@pytest.mark.parametrize(
    ("method", "name", "unused"),
    [
        ("sft", "sft/dolly.json", "category"),
        ("sft", "sft/oasst_messages.jsonl", None),
        ("sft", "tools/glaive_sharegpt.json", None),
        ("sft", "gsm8k/test.jsonl", None),
        ("dpo", "preference/orca_openai_format.jsonl", None),
        ("rl", "gsm8k/verl_test.parquet", "data_source, agent_name, extra_info"),
    ],
)
def test_real_files_are_not_stopped(shared, method, name, unused):
    lines = review(
        tl.data.read(shared / "data" / name), None, method, ["answer"] if method == "rl" else []
    )
    assert [line.rpartition(": ")[2] for line in lines] == ([f"{unused}."] if unused else [])


def test_real_classification_data_is_stopped_until_its_columns_are_named(shared):
    path = shared / "data/classification/banking_train.csv"
    with pytest.raises(tl.UserError, match="The column category would go unused") as refusal:
        review(tl.data.read(path), None, "sft")
    options = suggested_options(refusal.value)[0]
    assert options == {"columns": {"prompt": "text", "completion": "category"}}
    assert review(tl.data.read(path, **options), None, "sft") == []
