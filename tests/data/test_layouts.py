"""Every field that changes the meaning of a row is used or refused, from a file as from a dict."""

import copy
import csv
import json

import numpy as np
import pytest

import tunix_like as tl
from tunix_like.data.layouts import standardize
from tunix_like.data.order import row_at

SYSTEM = {"role": "system", "content": "Be brief."}
HI = {"role": "user", "content": "Hi"}
AGAIN = {"role": "user", "content": "And now?"}
GOOD = {"role": "assistant", "content": "Good"}
BAD = {"role": "assistant", "content": "Bad"}
COLD = "\n\nHuman: Hi\n\nAssistant: It is cold."
WARM = "\n\nHuman: Hi\n\nAssistant: It is warm."


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(params=["dict", "jsonl", "csv", "pandas csv"])
def load(request, tmp_path):
    """Gives a row in the standard layout, by way of each kind of source."""

    def from_dict(row):
        before = copy.deepcopy(row)
        found = row_at([row], 0)
        assert row == before
        assert standardize(found) == found
        return found

    def from_jsonl(row):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        return tl.data.read(tmp_path / "a.jsonl")[0]

    def from_csv(row):
        spell = json.dumps if request.param == "csv" else repr
        with (tmp_path / "a.csv").open("w", newline="") as file:
            cells = [value if isinstance(value, str) else spell(value) for value in row.values()]
            csv.writer(file).writerows([row.keys(), cells])
        return tl.data.read(tmp_path / "a.csv")[0]

    return {"dict": from_dict, "jsonl": from_jsonl}.get(request.param, from_csv)


def assert_has(found, expected):
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize("name", ["system", "system_prompt", "System Prompt"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [HI, GOOD]}, {"messages": [SYSTEM, HI, GOOD], "prompt": [SYSTEM, HI]}),
        ({"messages": [SYSTEM, HI, GOOD]}, {"messages": [SYSTEM, HI, GOOD]}),
        ({"messages": [SYSTEM | {"content": ""}, HI, GOOD]}, {"messages": [SYSTEM, HI, GOOD]}),
        ({"conversations": [HI, GOOD]}, {"messages": [SYSTEM, HI, GOOD]}),
        ({"prompt": [HI], "completion": "Good"}, {"prompt": [SYSTEM, HI]}),
        ({"prompt": "Hi", "completion": "Good"}, {"prompt": [SYSTEM, HI], "completion": "Good"}),
        ({"question": "Hi", "chosen": "Good", "rejected": "Bad"}, {"prompt": [SYSTEM, HI]}),
        ({"chosen": [HI, GOOD], "rejected": [HI, BAD]}, {"prompt": [SYSTEM, HI], "chosen": [GOOD]}),
        (
            {"chosen": COLD, "rejected": WARM},
            {"prompt": [SYSTEM, HI], "chosen": [assistant("It is cold.")]},
        ),
    ],
)
def test_a_system_column_is_kept(load, name, row, expected):
    assert_has(load({name: "Be brief.", **row}), expected)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"system": "", "prompt": "Hi"}, [HI]),
        ({"system": SYSTEM, "prompt": "Hi"}, [SYSTEM, HI]),
        ({"system": "Be brief.", "prompt": "<s>Be brief. Hi"}, "<s>Be brief. Hi"),
        ({"history": [["Hi", "Good"]], "prompt": "And now?"}, [HI, GOOD, AGAIN]),
        (
            {"history": [HI, GOOD], "system": "Be brief.", "instruction": "And now?"},
            [SYSTEM, HI, GOOD, AGAIN],
        ),
        ({"history": [[1, 2]], "prompt": "Move."}, "Move."),
    ],
)
def test_a_system_text_or_history_makes_a_prompt_messages_unless_it_is_written_out(
    load, row, prompt
):
    assert load(row)["prompt"] == prompt


def test_a_system_text_in_parts_and_the_values_of_pandas():
    assert standardize({"system": [{"type": "text", "text": "Be brief."}], "prompt": [HI]})[
        "prompt"
    ] == [SYSTEM, HI]
    row = {
        "system": float("nan"),
        "tools": float("nan"),
        "images": np.array([]),
        "messages": np.array([HI, GOOD]),
    }
    assert_has(standardize(row), {"messages": [HI, GOOD], "tools": []})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [HI], "chosen": [GOOD], "rejected": BAD},
            {"prompt": [HI], "chosen": [GOOD], "rejected": [BAD]},
        ),
        (
            {"prompt": "Hi", "completion": [{"from": "gpt", "value": "Good"}]},
            {"completion": [GOOD]},
        ),
        ({"question": [HI], "answer": [GOOD]}, {"prompt": [HI], "completion": [GOOD]}),
        ({"instruction": "Hi", "output": [GOOD]}, {"prompt": [HI], "completion": [GOOD]}),
        ({"text": [HI, GOOD]}, {"messages": [HI, GOOD], "text": None}),
        (
            {
                "input": {"messages": [HI]},
                "preferred_output": [GOOD],
                "non_preferred_output": [BAD],
            },
            {"prompt": [HI], "chosen": [GOOD], "rejected": [BAD]},
        ),
        (
            {"answer_a": [HI, GOOD], "answer_b": [HI, BAD], "winner": [1, 2, 1]},
            {"prompt": [HI], "answer_a": [GOOD], "answer_b": [BAD], "winner": [1, 2, 1]},
        ),
        (
            {"prompt": [HI], "reward_model": {"ground_truth": "18"}},
            {"prompt": [HI], "answer": "18"},
        ),
        (
            {"conversations": [HI], "functions": [{"name": "f"}]},
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
        ),
    ],
)
def test_messages_and_objects_in_a_cell_are_read_as_such(load, row, expected):
    assert_has(load(row), expected)


@pytest.mark.parametrize(
    "text",
    [
        '[{"name": "Ann", "role": "admin", "content": "x"}]',
        '{"role": "user", "name": "Ann"}',
        '{"log": [{"role": "user", "content": "x"}]}',
        '{"broken": ',
        "[1, 2]",
    ],
)
def test_an_answer_of_other_json_stays_text(load, text):
    assert load({"prompt": "Hi", "completion": text})["completion"] == text


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": "Hi", "messages": [SYSTEM, HI, GOOD]},
            {"prompt": [SYSTEM, HI], "original_prompt": None},
        ),
        ({"prompt": "Hi", "messages": [SYSTEM, HI]}, {"prompt": [SYSTEM, HI]}),
        ({"prompt": "Hi", "messages": [HI, GOOD, AGAIN, BAD]}, {"prompt": [HI, GOOD, AGAIN]}),
        ({"prompt": "Other", "messages": [HI, GOOD]}, {"prompt": [HI], "original_prompt": "Other"}),
        ({"prompt": "Hi", "messages": [GOOD]}, {"prompt": [HI], "messages": [HI, GOOD]}),
        ({"prompt": "Hi", "messages": [SYSTEM]}, {"prompt": [SYSTEM, HI]}),
        (
            {"prompt": "And now?", "messages": [HI, GOOD], "completion": "Bad"},
            {"prompt": [HI, GOOD, AGAIN]},
        ),
        (
            {"prompt": "Hi", "messages": [SYSTEM, HI, GOOD], "chosen": "A", "rejected": "B"},
            {"prompt": [SYSTEM, HI]},
        ),
        ({"messages": [HI, GOOD], "completion": "Good"}, {"prompt": [HI], "completion": "Good"}),
        ({"messages": [HI, GOOD], "completion": " day"}, {"prompt": [HI, GOOD]}),
        (
            {"prompt": "", "messages": [HI, GOOD], "completion": ""},
            {"prompt": [HI], "completion": None},
        ),
        ({"prompt": "Hi", "messages": "", "completion": "Good"}, {"prompt": "Hi"}),
    ],
)
def test_messages_beside_a_string_prompt_are_the_prompt(load, row, expected):
    assert_has(load(row), expected)


def test_the_answer_of_kto_follows_the_prompt_that_the_messages_give():
    row = standardize({"prompt": "Hi", "messages": [SYSTEM, HI, GOOD], "label": True})
    assert row["messages"][len(row["prompt"]) :] == [GOOD]


def test_a_prompt_that_was_asked_for_stands_beside_messages(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"topic": "owls", "messages": [HI, GOOD]}))
    assert (
        tl.data.read(tmp_path / "a.jsonl", prompt_template="Of {topic}")[0]["prompt"] == "Of owls"
    )
    assert tl.data.read(tmp_path / "a.jsonl", columns={"prompt": "topic"})[0]["prompt"] == "owls"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [SYSTEM], "chosen": [HI, GOOD], "rejected": [HI, BAD]},
            {"prompt": [SYSTEM, HI]},
        ),
        (
            {"prompt": [SYSTEM, HI], "chosen": [HI, GOOD], "rejected": [HI, BAD]},
            {"prompt": [SYSTEM, HI]},
        ),
        (
            {"prompt": [HI], "chosen": [SYSTEM, HI, GOOD], "rejected": [SYSTEM, HI, BAD]},
            {"prompt": [SYSTEM, HI]},
        ),
        (
            {"prompt": [HI, BAD], "chosen": [AGAIN, GOOD], "rejected": [AGAIN, BAD]},
            {"prompt": [HI, BAD, AGAIN]},
        ),
        (
            {"prompt": [HI], "chosen": [HI, GOOD], "rejected": [BAD]},
            {"prompt": [HI], "rejected": [BAD]},
        ),
        ({"prompt": "Hi", "chosen": [SYSTEM, HI, GOOD]}, {"prompt": [SYSTEM, HI]}),
    ],
)
def test_a_prompt_beside_whole_conversations_is_neither_lost_nor_repeated(load, row, expected):
    assert_has(load(row), expected | {"chosen": [GOOD]})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"chosen": COLD, "rejected": WARM},
            {
                "prompt": [HI],
                "chosen": [assistant("It is cold.")],
                "rejected": [assistant("It is warm.")],
            },
        ),
        (
            {
                "chosen": "Human: Hi\n\nAssistant: Good\n\nHuman: And now?\n\nAssistant: A"
                "\n\nAssistant: B",
                "rejected": "Human: Hi\n\nAssistant: Good\n\nHuman: And now?\n\nAssistant: A",
            },
            {
                "prompt": [HI, GOOD, AGAIN],
                "chosen": [assistant("A\n\nB")],
                "rejected": [assistant("A")],
            },
        ),
        (
            {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " Good", "rejected": " Bad"},
            {"prompt": [HI], "chosen": "Good", "rejected": "Bad"},
        ),
        ({"text": COLD}, {"messages": [HI, assistant("It is cold.")]}),
        (
            {"prompt": "Human: what is that?"},
            {"prompt": [{"role": "user", "content": "Human: what is that?"}]},
        ),
    ],
)
def test_with_chat_a_transcript_becomes_turns(row, expected):
    assert_has(standardize(row, chat=True), expected)


def test_without_chat_transcripts_are_split_after_the_last_assistant(load):
    expected = {
        "prompt": "\n\nHuman: Hi\n\nAssistant:",
        "chosen": " It is cold.",
        "rejected": " It is warm.",
    }
    assert load({"chosen": COLD, "rejected": WARM}) == expected


def test_with_chat_the_start_of_other_texts_is_not_taken_for_a_question():
    with pytest.raises(tl.UserError, match="does not show where the user's message ends"):
        standardize({"chosen": "The sky is blue.", "rejected": "The sky is green."}, chat=True)


@pytest.mark.parametrize(
    "name", ["image", "images", "audio", "Audios", "video", "videos", "image_1"]
)
def test_a_row_with_media_is_refused(load, name):
    with pytest.raises(tl.UserError, match=f"audio or video in '{name.lower()}'. Only text"):
        load({"messages": [HI, GOOD], name: ["a.bin"]})
    assert load({"messages": [HI, GOOD], name: []})["prompt"] == [HI]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"system": "Be wordy.", "messages": [SYSTEM, HI]},
            "'system' and the system message hold different texts",
        ),
        (
            {"system": "A", "system_prompt": "B", "prompt": "Hi"},
            "'system' and 'system_prompt' hold different",
        ),
        (
            {"prompt": "Hi", "chosen": '[{"role": "assistant", "content": "Go'},
            "'chosen' seems to hold messages",
        ),
        ({"prompt": "Hi", "chosen": f"[{HI} ... {GOOD}]"}, "'chosen' seems to hold messages"),
        ({"prompt": [HI, {"role": "narrator", "content": "x"}]}, "role is 'narrator'"),
        ({"instruction": "Hi", "history": "We met."}, "'history' must be a list"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused(load, row, message):
    with pytest.raises(tl.UserError, match=message):
        load(row)


def test_an_empty_list_in_columns_leaves_a_refused_column_out(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"system": "Be wordy.", "audio": "a.wav", "messages": [SYSTEM, HI]})
    )
    assert tl.data.read(tmp_path / "a.jsonl", columns={"system": [], "audio": []})[0]["prompt"] == [
        SYSTEM,
        HI,
    ]


def test_a_dict_keeps_its_own_names_and_cells_for_reward_functions():
    row = {"Question": "Hi", "testCases": "[1]", "history": "[]"}
    assert row_at([row], 0) == row | {"question": "Hi", "prompt": [HI]}
