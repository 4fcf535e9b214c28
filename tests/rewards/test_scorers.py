import asyncio
import json
import os
import time

import numpy as np
import pytest
import sacrebleu

import tunix_like as tl
from tests import oracle, tiny
from tunix_like.rewards import text_metrics


def score(fn, completions, **columns):
    return tl.SequenceRewardManager([fn], tl.GRPOConfig())(
        ["p"] * len(completions), completions, **columns
    )["rewards"]


@oracle.cases("scorers.json", "bleu", "chrf", "ter", "wer")
def test_oracle_scorers(case):
    texts, references, sign = (
        case["arrays"]["hypotheses"],
        case["arrays"]["references"],
        -1 if "er" in case["op"] else 1,
    )
    if case["params"]["level"] == "corpus":
        oracle.check(case, score=sign * text_metrics.corpus_score(case["op"], texts, references))
    else:
        oracle.check(case, scores=sign * score(case["op"], texts, answer=references))


def test_chinese_is_scored_by_characters():
    text, gold = "今天天气很好。", "今天天气真好。"
    assert (
        score("bleu", [text], answer=[gold])
        == sacrebleu.sentence_bleu(text, [gold], tokenize="zh").score
        > 40
    )
    assert [score(name, [text], answer=[gold])[0] for name in ("ter", "wer")] == pytest.approx(
        [-100 / 7] * 2
    )
    assert np.isnan(score("chrf", [text], answer=[None]))


def test_format_and_length():
    texts = ["<think>a</think> b", "a</think> b", "<think>a</think>"]
    assert score("format", texts).tolist() == [1, 0, 0]
    assert score(
        tl.scorer("format", pattern="[0-9]+"), [" 12\n", "12a"], pattern=[".*"] * 2
    ).tolist() == [1, 0]
    assert score(
        tl.scorer("length", target=2), ["", ""], completion_ids=[[5], [5] * 6]
    ).tolist() == [-1, -4]
    with pytest.raises(tl.UserError, match=r"options of the reward length are wrong.*'size'"):
        tl.scorer("length", size=2)


def test_a_format_reward_does_not_demand_a_tag_that_the_prompt_opened(loaded):
    engine = tiny.Scripted((loaded[1].encode("a</think> b"), "stop"))
    learner = tiny.rl_learner(
        loaded, tl.REINFORCELearner, rewards="format", cluster={"rollout_engine": engine}
    )
    assert [
        learner.evaluate([{"prompt": prompt}])["reward"] for prompt in ("Q <think>\n", "Q")
    ] == [1, 0]


def test_math_equivalence_works_off_the_main_thread():
    texts, golds = (
        ["So $\\boxed{0.5}$.", "$\\frac{1}{3}$", "It is 1200", "$x^2+2x+1$"],
        ["\\frac{1}{2}", "0.5", "a\n#### 1,200", "(x+1)^2"],
    )
    assert asyncio.run(
        asyncio.to_thread(score, tl.scorer("math", workers=1), texts, answer=golds)
    ).tolist() == [
        1,
        0,
        1,
        1,
    ]


def test_async_functions_run_together_even_inside_a_running_loop():
    meeting = asyncio.Barrier(2)

    async def meet(completions):
        await asyncio.wait_for(meeting.wait(), 30)
        return [1]

    async def notebook_cell():
        return tl.SequenceRewardManager([meet, meet], tl.GRPOConfig())(["p"], ["c"])["rewards"]

    assert asyncio.run(notebook_cell()) == [2]


def test_an_isolated_function_survives_a_hang_and_a_crash_and_reports_an_error():
    def risky(completions, bonus):
        print("noise")
        {"hang": lambda: time.sleep(600), "crash": lambda: os._exit(1), "raise": lambda: 1 / 0}.get(
            completions[0], int
        )()
        return [np.float32(bonus[0])]

    isolated = tl.Isolated(risky, timeout=2, on_failure=-1, workers=2)
    with pytest.warns(UserWarning, match="timed out or died"):
        assert score(
            isolated, ["a", "hang", "crash", "b"], bonus=[1, 2, 3, 4], other=[0] * 4
        ).tolist() == [
            1,
            -1,
            -1,
            4,
        ]
    with pytest.raises(tl.UserError, match=r"risky raised.*ZeroDivisionError"):
        score(isolated, ["raise"], bonus=[1])


@pytest.mark.parametrize(
    ("name", "best", "empty"),
    [("bleu", 100, 0), ("chrf", 100, 0), ("ter", 0, -100), ("wer", 0, -100)],
)
def test_text_metrics_read_only_the_answer_and_any_kind_of_gold(name, best, empty):
    gold = "the cat sat on the mat"
    texts = [
        f"<think>Die Katze, so cat.</think>\n{gold}",
        f"<|channel>thought\nHm<channel|>{gold}",
        f"<think>{gold}",
        gold,
    ]
    scores = score(name, texts, answer=[gold] * 4, prefill=["", "", "", "<think>\n"])
    assert scores == pytest.approx([best, best, empty, empty])
    golds = [("a dog ran off to the park", gold), {"target": [gold]}, json.dumps([gold])]
    assert score(name, [gold] * 3, answer=golds) == pytest.approx([best] * 3)
    assert text_metrics.corpus_score(name, [texts[0]] * 3, golds) == pytest.approx(best)
    assert np.isnan(score(name, ["nan"] * 3, answer=[" ", float("nan"), {"de": gold}])).all()
    with pytest.raises(tl.UserError, match="none of the keys"):
        tl.scorer(name).check_row({"answer": {"de": gold}})


def test_format_knows_every_models_reasoning_and_refuses_a_broken_pattern():
    texts = [
        "<|channel>thought\na<channel|>b",
        "[THINK]a[/THINK]b",
        "<think>a</think>b<think>c",
        "b<think>a</think>b",
    ]
    assert score("format", [*texts, "<think>" + " " * 100_000]).tolist() == [1, 1, 0, 0, 0]
    with pytest.raises(tl.UserError, match="not a regular expression"):
        score(tl.scorer("format", pattern="(a"), ["a"])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("12345678901234567890.5 * 2", "24691357802469135781"),
        ("2469135780247 / 2", "1234567890123.5"),
        ("10 ** 20.5", "3.16227766017e+20"),
        ("16 ** 0.5", "4"),
    ],
)
def test_the_calculator_neither_loses_nor_invents_digits(expression, result):
    assert tl.calculator(expression) == result


@pytest.mark.parametrize(("reward", "gold"), [("last_number", "2,5"), ("math", r"\frac{3}{")])
def test_a_gold_that_cannot_be_read_is_refused_by_its_row_before_training(
    loaded, tmp_path, reward, gold
):
    rows = [
        {"prompt": "a", "answer": "3/4"},
        {"prompt": "b", "answer": None},
        {"prompt": "c", "answer": gold},
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps(row) for row in rows))
    learner = tiny.rl_learner(loaded, rewards=reward, batch_size=1)
    with pytest.raises(tl.UserError, match=r"rows.jsonl\W+(line )?3.*answer"):
        learner.train(tl.data.read(path))
