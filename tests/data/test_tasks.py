import re

import pytest

import tunix_like as tl
from tunix_like.data import tasks
from tunix_like.data.order import Order
from tunix_like.rewards.answers import gsm8k
from tunix_like.rewards.solutions import gold_number


def test_held_out_sums_are_unseen():
    def pairs(split):
        rows = tl.data.sums(split)
        asked = [
            (list(map(int, re.findall(r"\d+", row["prompt"][0]["content"]))), row["answer"])
            for row in rows
        ]
        assert all(sum(pair) == answer for pair, answer in asked)
        return [tuple(pair) for pair, _ in asked]

    assert (len(pairs("train")), len(pairs("test"))) == (336, 64)
    assert not set(pairs("train")) & set(pairs("test"))


def test_every_gsm8k_solution_earns_its_own_reward(shared):
    answers = [row["answer"] for row in tl.data.gsm8k(path=shared / "data/gsm8k/test.jsonl")]
    assert gsm8k(answers, answers) == [1] * 1319
    assert [gold_number(text).value for text in answers] == [
        int(text.split("####")[1].replace(",", "")) for text in answers
    ]


def test_gsm8k_is_downloaded_once(tmp_path, monkeypatch):
    (tmp_path / "test.jsonl").write_text('{"question": "How many?", "answer": "#### 3"}\n')
    monkeypatch.setattr(tasks, "GSM8K_URL", tmp_path.as_uri() + "/{split}.jsonl")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert tl.data.gsm8k("test")[0]["prompt"] == [
        {"role": "user", "content": f"How many?\n{tasks.GSM8K_INSTRUCTION}"}
    ]
    (tmp_path / "test.jsonl").unlink()
    assert len(tl.data.gsm8k("test")) == 1
    with pytest.raises(tl.UserError, match="Could not download"):
        tl.data.gsm8k("train")


def test_shuffling_is_seeded_and_covers_each_row_once_an_epoch():
    def visit(seed, shuffle=True):
        return [
            row["i"]
            for row in map(Order([{"i": i} for i in range(50)], seed, shuffle).row, range(100))
        ]

    assert (
        sorted(visit(0)[:50])
        == sorted(visit(0)[50:])
        == visit(0, shuffle=False)[:50]
        == list(range(50))
    )
    assert visit(0) == visit(0) != visit(1) and visit(0)[:50] != visit(0)[50:]
