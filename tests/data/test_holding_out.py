import hashlib
import json
import random

import grain
import pytest

import tunix_like as tl
from tunix_like.data.review import review


def questions(numbers, answers=1):
    return [{"prompt": f"q{i}", "completion": f"a{j}"} for i in numbers for j in range(answers)]


def prompts(rows):
    return {json.dumps(row["prompt"]) for row in rows}


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_a_prompt_is_held_out_if_its_digest_is_low():
    """Stored runs depend on this rule."""

    def is_low(row):
        digest = hashlib.blake2b(row["prompt"].encode(), digest_size=8).hexdigest()
        return int(digest, 16) < 0.1 * 2**64

    rows = questions(range(1000), answers=2)
    training, held_out = tl.data.split(rows, 0.1)
    assert list(held_out) == list(filter(is_low, rows))
    assert list(training) == [row for row in rows if not is_low(row)]
    assert 160 < len(held_out) < 240
    assert held_out[0].where == f"Row {rows.index(held_out[0]) + 1}"


@pytest.mark.parametrize("seed", range(5))
def test_adding_deleting_mending_and_reordering_rows_moves_no_other_row(seed):
    rng = random.Random(seed)
    before = prompts(tl.data.split(questions(range(200)), 0.2)[1])
    kept = questions(rng.sample(range(200), 180))
    changed = [row | {"completion": "mended"} for row in kept] + questions(range(200, 300))
    rng.shuffle(changed)
    after = prompts(tl.data.split(changed, 0.2)[1])
    assert after & prompts(kept) == before & prompts(kept)


def test_a_prompt_is_on_one_side_in_every_layout_and_with_the_turns_that_follow_it():
    rows = []
    for i in range(60):
        question = f"What is {i}?"
        rows += [
            {"n": i, "prompt": question, "completion": "a"},
            {"n": i, "instruction": f" what  IS {i}?", "output": "b", "system": f"Be {i}."},
            {"n": i, "messages": chat(question, "c", "And then?", "d")},
            {"n": i, "chosen": chat(question, "e"), "rejected": chat(question, "f")},
        ]
    training, held_out = ({row["n"] for row in side} for side in tl.data.split(rows, 0.3))
    assert not training & held_out and 10 < len(held_out) < 30


def test_conversations_that_all_open_alike_are_told_apart_by_the_rest():
    rows = [{"messages": chat("Hi", "Hello", f"q{i}", f"a{j}")} for i in range(50) for j in (1, 2)]
    training, held_out = tl.data.split(rows, 0.3)
    assert not prompts(training) & prompts(held_out) and 10 < len(held_out) < 50


def test_no_prompt_of_pandalm_leaks(shared):
    rows = tl.data.read(shared / "data/preference/pandalm_pairs.jsonl")
    training, held_out = tl.data.split(rows, 0.2)
    assert len(training) + len(held_out) == 690
    assert len(prompts(training)) + len(prompts(held_out)) == 126
    assert not prompts(training) & prompts(held_out)
    assert not any("held-out" in line for line in review(training, held_out, "dpo"))


def test_each_side_gets_a_prompt_or_the_split_is_refused():
    assert list(map(len, tl.data.split(questions(range(3)), 1e-6))) == [2, 1]
    assert list(map(len, tl.data.split(questions(range(3)), 1 - 1e-6))) == [1, 2]
    with pytest.raises(tl.UserError, match="at least two different prompts"):
        tl.data.split(questions([1], answers=9), 0.5)
    with pytest.raises(tl.UserError, match="between 0 and 1, but is 5"):
        tl.data.split(questions(range(3)), 5)
    with pytest.raises(tl.UserError, match="part of a stream"):
        tl.data.split(grain.MapDataset.source(questions(range(3))).repeat(), 0.5)


def test_a_malformed_row_stays_with_the_training_rows():
    training, held_out = tl.data.split([*questions(range(9)), {"messages": 7}], 0.9)
    assert len(list(held_out)) + len(training) == 10
    with pytest.raises(tl.UserError, match="Row 10: 'messages' must be a list"):
        list(training)


def test_a_mix_keeps_its_weights_and_its_held_out_rows_count_once():
    sources = [questions(range(200)), questions(range(180, 220))]
    training, held_out = tl.data.split(tl.data.mix(sources, [1, 3]), 0.25)
    assert list(held_out) == list(tl.data.split(sources[0] + sources[1], 0.25)[1])
    assert training.weights == [1, 3]
    assert prompts(training) == prompts(sources[0] + sources[1]) - prompts(held_out)
