import datetime

import numpy as np
import pytest

import tunix_like as tl
from tunix_like.data.order import row_at
from tunix_like.metrics import MetricsBuffer
from tunix_like.rewards.answers import exact_match
from tunix_like.rl import summary
from tunix_like.rl.evaluation import with_gold_answer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


CHAT = [user("1?"), assistant("one"), user("2?"), assistant("two")]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "1?", "completion": "one"}, "1?", "one"),
        ({"prompt": "1?", "completion": "It is one.", "answer": 1}, "1?", 1),
        ({"prompt": "1?", "completion": "one", "answer": None}, "1?", "one"),
        ({"prompt": "0?", "completion": "none", "answer": 0}, "0?", 0),
        ({"prompt": "1?", "chosen": "one", "rejected": "two"}, "1?", "one"),
        ({"prompt": "1?", "completion": [assistant("one")]}, CHAT[:1], "one"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT[:3], "two"),
        ({"messages": CHAT}, CHAT[:3], "two"),
        ({"messages": CHAT, "answer": 2}, CHAT[:3], 2),
        ({"messages": CHAT[:3]}, CHAT[:1], "one"),
        ({"messages": [*CHAT[:3], assistant("bad", weight=0)]}, CHAT[:1], "one"),
        ({"instruction": "1?", "output": "one"}, CHAT[:1], "one"),
    ],
)
def test_the_gold_is_the_answer_column_or_else_what_sft_trains_on(row, prompt, answer):
    located = row_at([row], 0)
    before = dict(located)
    found = with_gold_answer(located)
    assert (found["prompt"], found["answer"], found.where) == (prompt, answer, "Row 1")
    assert located == before


@pytest.mark.parametrize("row", [{"prompt": "1?"}, {"text": "one"}, {"messages": CHAT[:1]}])
def test_a_row_without_any_answer_stays_as_it_is(row):
    located = row_at([row], 0)
    assert with_gold_answer(located) == located


@pytest.mark.parametrize("text", ['["a", "b"]', '{"answer": "a", "reason": "b"}'])
def test_a_completion_in_json_is_one_text_and_not_a_choice_of_answers(text):
    gold = with_gold_answer(row_at([{"prompt": "?", "completion": text}], 0))["answer"]
    assert gold == text
    assert exact_match([text, "a"], [gold, gold]) == [1, 0]


def test_a_logged_gold_is_short_and_valid_json():
    assert summary.gold_of({"answer": np.array([1.5, np.nan])}) == [1.5, None]
    assert summary.gold_of({"solution": {"on": datetime.date(2020, 1, 2)}}) == {"on": "2020-01-02"}
    assert summary.gold_of({"prompt": "?"}) is None
    assert summary.gold_of({"answer": 10**5000}) == "<int>"

    completion = tl.Completion([1], [0.0], "stop", "7")
    step = tl.Node(context="?", context_ids=[0], completion=completion, version=0, group=0, tree=0)
    metrics = MetricsBuffer()
    summary.describe([tl.Graph(row={"answer": "x" * 10**6 + "#### 7"}, children=[step])], metrics)
    gold = metrics.samples[0]["gold"]
    assert len(gold) < 5000 and gold.endswith("#### 7")
