"""Columns and fields that say what the model sees or what is trained."""

import re

import pytest

import tunix_like as tl
from tests import tiny
from tests.data.test_examples import TOOLS, chat, shown, trained
from tests.data.test_review import saved
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder
from tunix_like.data.layouts import standardize
from tunix_like.data.order import row_at
from tunix_like.data.unused_columns import check_columns
from tunix_like.models.hf.folder import load_tokenizer

ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
TWO_TURNS = chat("Q1", "A1", "Q2", "A2")


@pytest.fixture(scope="module")
def codec():
    return ChatCodec(load_tokenizer(tiny.folder()))


def check(rows, method="sft"):
    return check_columns([row_at(rows, i) for i in range(len(rows))], method, ())


def with_parts(*marks):
    parts = [{"type": "text", "text": "A1", **mark} for mark in marks]
    return {"messages": chat("Q1", parts, "Q2", "A2")}


def test_formatted_prompts_stay_strings_beside_any_system_cell(codec):
    prompts = {"Be kind.": f"<|im_start|>system\nBe kind.<|im_end|>\n{ASKED}", "": ASKED}
    rows = [
        {"system": system, "prompt": prompt, "completion": "A<|im_end|>\n"}
        for system, prompt in prompts.items()
    ]
    assert [shown(codec, row) for row in rows] == [
        [f"{prompt}⟦A<|im_end|>⟧"] for prompt in prompts.values()
    ]
    assert check(rows) == []


@pytest.mark.parametrize(
    "prompt",
    [
        "[INST] <<SYS>>\nRULES\n<</SYS>>\n\nQ [/INST]",
        "<bos><start_of_turn>user\nRULES\n\nQ<end_of_turn>\n<start_of_turn>model\n",
        "RULES<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\n",
        "RULES\n\n### Instruction:\nQ\n\n### Response:\n",
        "RULES USER: Q ASSISTANT:",
    ],
)
def test_a_formatted_prompt_must_hold_the_context_of_its_row(prompt):
    assert standardize({"system": "RULES", "prompt": prompt})["prompt"] == prompt
    for name, value in [("system", "Be kind."), ("tools", TOOLS), ("history", [["Hi", "Hello"]])]:
        with pytest.raises(tl.UserError, match=f"already formatted.*'{name}'"):
            standardize({name: value, "prompt": prompt})


@pytest.mark.parametrize(
    "prompt", ["I like French fries", "French", "Is <|im_end|> French?", "Explain <|im_end|>"]
)
def test_a_plain_prompt_keeps_a_system_text_that_it_happens_to_hold(prompt):
    messages = standardize({"system": "French", "prompt": prompt})["prompt"]
    assert messages == chat("French", prompt, roles=("system", "user"))


def test_tools_make_a_string_prompt_messages(codec):
    (text,) = shown(codec, {"prompt": "Q", "completion": "A", "tools": TOOLS})
    assert "second_tool" in text and text.endswith(f"{ASKED}⟦A<|im_end|>⟧")
    assert standardize({"prompt": "Q", "tools": ""})["prompt"] == chat("Q")
    with pytest.raises(tl.UserError, match="rows with 'tools'"):
        check([{"prompt": "Q", "tools": TOOLS}, {"prompt": "Q"}], "rl")


def test_a_tools_column_of_prose_is_named_and_can_be_left_out(tmp_path):
    path = saved(tmp_path / "a.csv", [{"prompt": "Q", "tools": "wrench, pliers"}])
    with pytest.raises(tl.UserError, match=r"""column 'tools'.*"tools": \[\]"""):
        tl.data.read(path)
    assert tl.data.read(path, columns={"tools": []})[0]["prompt"] == "Q"


@pytest.mark.parametrize(
    "row",
    [
        with_parts({"train": False}),
        with_parts({"weight": 0}, {"loss": False}),
        {"messages": [message | {"label": i == 3} for i, message in enumerate(TWO_TURNS)]},
        {"messages": [message | {"masked": i == 1} for i, message in enumerate(TWO_TURNS)]},
        {"messages": TWO_TURNS, "loss_mask": [0, 0, 0, 1]},
        {
            "messages": TWO_TURNS,
            "system": "RULES",
            "train": "[false, false, false, true]",
        },
        *({"messages": TWO_TURNS[:3], name: "A2"} for name in ("response", "output", "completion")),
        {"conversations": TWO_TURNS[:3], "response": TWO_TURNS[3]},
    ],
)
def test_only_the_answer_that_the_row_asks_for_is_trained(codec, row):
    (text,) = shown(codec, row)
    assert trained([text]) == ["A2<|im_end|>"] and "A1" in text
    assert check([row]) == []


def test_a_rejected_answer_may_be_labelled_false(codec):
    row = {
        "prompt": chat("Q"),
        "chosen": "A",
        "rejected": [{"role": "assistant", "content": "B", "label": False}],
    }
    assert trained(shown(codec, row, "pair")) == ["A<|im_end|>", "B<|im_end|>"]


def test_a_message_that_is_trained_in_part_is_refused():
    with pytest.raises(tl.UserError, match="Only some parts"):
        standardize(with_parts({"train": False}, {}))


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        ({"text": "abc"}, "completion_mask", [0, 1, 1]),
        ({"text": "0 1"}, "assistant_masks", "[0 1 1]"),
        ({"text": "abc"}, "labels", [-100, 5, 6]),
        ({"messages": TWO_TURNS}, "loss_mask", [0, 0, 0, 1, 1, 1]),
        ({"messages": TWO_TURNS}, "train_on", "last"),
        ({"messages": TWO_TURNS[:3]}, "answer", "A2"),
        ({"messages": TWO_TURNS[:3]}, "output", {"name": "Bob"}),
    ],
)
def test_a_mask_or_an_answer_that_would_go_unused_is_refused(row, name, value):
    with pytest.raises(
        tl.UserError, match=f"The column {name} (says what to train on|seems to answer)"
    ):
        check([row | {name: value}] * 2)


def test_what_a_tokenizer_adds_is_no_loss_mask():
    row = {"text": "abc", "attention_mask": [0, 1, 1]}
    assert check([row] * 2) == ["attention_mask"]


def test_an_answer_that_is_not_text_gets_a_remedy_that_trains_it(codec, tmp_path):
    path = saved(
        tmp_path / "a.jsonl", [{"instruction": "Who?", "input": "Bob.", "output": {"name": "Bob"}}]
    )
    with pytest.raises(
        tl.UserError, match=r"""'output' is not text.*\{"completion": "output.name"\}"""
    ):
        ExampleBuilder(codec, 1000).supervised(tl.data.read(path)[0])
    assert trained(shown(codec, tl.data.read(path, columns={"completion": "output.name"})[0])) == [
        "Bob<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("row", "columns"),
    [({"instruction": "Q", "system": "S"}, {}), ({"query": "Q"}, {"prompt": "query"})],
)
def test_the_prompts_column_is_never_suggested_as_the_answer(codec, tmp_path, row, columns):
    rows = tl.data.read(saved(tmp_path / "a.jsonl", [row]), columns=columns)
    with pytest.raises(tl.UserError, match=re.escape('"completion": "NAME"')):
        ExampleBuilder(codec, 1000).supervised(rows[0])
