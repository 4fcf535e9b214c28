import csv
import json

import numpy as np
import pytest
from scipy import stats

import tunix_like as tl
from tunix_like.rl.comparison import paired_difference
from tunix_like.rl.results import RowValues


def rows(values, weights=None):
    values = np.asarray(values, float)
    return RowValues(
        values, np.ones(len(values)) if weights is None else np.asarray(weights, float)
    )


@pytest.mark.parametrize("count", [2, 5, 200])
def test_for_losses_it_is_scipys_paired_interval(count):
    ours, theirs = np.random.default_rng(count).gamma(2, size=(2, count))
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    found = paired_difference(rows(ours), rows(theirs))
    assert found == pytest.approx((np.mean(ours - theirs), *expected))


def test_for_right_and_wrong_it_is_bonett_and_prices_interval():
    # 9 rows are won and 2 lost of 48: the centre is (10 - 3) / 50, and the variance is
    # (13 / 50 - 0.14^2) / 50.
    ours = [1] * 9 + [0] * 2 + [1] * 20 + [0] * 17
    theirs = [0] * 9 + [1] * 2 + [1] * 20 + [0] * 17
    found = paired_difference(rows(ours), rows(theirs))
    assert found == pytest.approx((7 / 48, 0.14 - 0.135904, 0.14 + 0.135904), abs=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([1] * 30, [1] * 30),
        ([0, 1, 1], [0, 1, 1]),
        ([1], [0]),
        ([2.5], [3.5]),
        ([3.1, 4.7, 5.3], [3.1, 4.7, 5.3]),
        ([-7, -7], [-7, -7]),
        ([1.2, 1.2], [0.2, 0.2]),
    ],
)
def test_few_rows_or_no_disagreement_prove_nothing(ours, theirs):
    found = paired_difference(rows(ours), rows(theirs))
    assert found.low < 0 < found.high and found.low <= found.mean <= found.high


@pytest.mark.parametrize("count", [5, 30, 300])
@pytest.mark.parametrize(
    ("outcomes", "chances"),
    [
        ([(1, 1), (0, 0), (1, 0), (0, 1)], [0.4, 0.3, 0.2, 0.1]),
        ([(1, 1), (0, 0), (1, 0)], [0.5, 0.47, 0.03]),
        ([(1.2, 1.2), (0, 0), (0.2, 0), (0, 0.2), (1.2, 0.2)], [0.3, 0.4, 0.15, 0.1, 0.05]),
    ],
)
def test_the_interval_covers_the_true_difference_of_rewards(outcomes, chances, count):
    truth = np.dot(chances, [ours - theirs for ours, theirs in outcomes])
    draws = np.random.default_rng(0).choice(outcomes, (500, count), p=chances)
    intervals = [paired_difference(rows(draw[:, 0]), rows(draw[:, 1])) for draw in draws]
    assert np.mean([found.low <= truth <= found.high for found in intervals]) >= 0.93


def test_the_interval_covers_the_true_difference_of_a_loss_over_tokens():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        # Long rows gain 0.5 a token and short ones nothing. They hold 0.9 of all tokens.
        tokens = rng.choice([10, 90], 60)
        theirs = rng.gamma(4, size=60)
        ours = theirs - 0.5 * (tokens == 90) + rng.normal(0, 0.3, 60)
        found = paired_difference(rows(ours, tokens), rows(theirs, tokens))
        assert found.mean == pytest.approx(np.dot(ours - theirs, tokens) / tokens.sum())
        covered.append(found.low <= -0.45 <= found.high)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_only_rows_that_both_models_were_scored_on_are_paired():
    found = paired_difference(rows([5, 7, 99, 0], [1, 1, 1, 0]), rows([4, 4, 0, 99], [1, 1, 0, 1]))
    assert found.mean == 2


def test_evaluations_of_different_rows_are_not_compared():
    first, second = (tl.Evaluation({}, [], {"reward": rows([1])}, digest) for digest in (1, 2))
    with pytest.raises(tl.UserError, match="different rows"):
        tl.compare(first, second)


TEXTS = ["=1+1", " @SUM(A1)", "+A1", "-2+3", "\t=x", "-5", 'a,"b"\r\nc', "日本語\x00", "007"]


def test_no_text_becomes_a_formula_and_no_file_is_replaced(tmp_path):
    records = [{"completion": text, "scores": {"mine": -1.5, "other": None}} for text in TEXTS]
    evaluation = tl.Evaluation({}, records, {}, 0)
    with evaluation.write(tmp_path / "new/a.CSV").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["completion"] for line in lines] == [f"'{text}" for text in TEXTS[:5]] + TEXTS[5:]
    assert (lines[0]["scores/mine"], lines[0]["scores/other"]) == ("-1.5", "")

    path = evaluation.write(tmp_path / "a.jsonl")
    with pytest.raises(tl.UserError, match="already exists"):
        tl.Evaluation({}, [], {}, 0).write(path)
    assert [json.loads(line) for line in path.read_bytes().splitlines()] == records
