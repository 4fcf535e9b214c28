import numpy as np
import pytest

import tunix_like as tl
from tunix_like import registry
from tunix_like.rewards.manager import SequenceRewardManager


def manage(*fns, weights=None):
    return SequenceRewardManager(fns, tl.GRPOConfig(reward_weights=weights))(
        ["p"] * 3, ["a", "b", "c"], answer=["a"] * 3
    )


def test_weights_apply_and_none_means_not_scored():
    result = manage(
        lambda completions: [1, None, None],
        lambda **_: [np.float32(0.5), True, None],
        weights=[1, 10],
    )
    np.testing.assert_array_equal(result["rewards"], [6, 10, np.nan])
    parts = {name: reducer(values) for name, (values, reducer) in result["log_metrics"].items()}
    assert parts == {
        "rewards/<lambda>": 1,
        "rewards/<lambda>_2": 0.75,
        "unscored/<lambda>": 2,
        "unscored/<lambda>_2": 1,
    }


def test_a_function_can_come_from_a_file_or_the_registry(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def size(completions):\n    return [len(c) for c in completions]\n"
    )
    assert manage(f"{tmp_path}/mine.py:size", "exact_match")["rewards"].tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda completions: 1 / 0, "<lambda> raised ZeroDivisionError"),
        (lambda completions: [1, 2], "must return 3 values, one a completion, but returned 2"),
        (lambda completions: 1.0, "must return 3 values"),
        (lambda completions: None, "but returned None"),
        (lambda completions: [1, float("nan"), 1], "returned nan for completion 2"),
        (lambda completions: [1, 1, "1"], "returned '1' for completion 3"),
        (lambda completions, gold: gold, "needs a column 'gold'"),
        ("exact", "Unknown reward 'exact'. Known: .*exact_match"),
        ("absent.py:fn", "no file"),
    ],
)
def test_a_bad_reward_function_is_named(fn, message):
    with pytest.raises(tl.UserError, match=message):
        manage(fn)


def test_a_built_in_name_cannot_be_taken_but_ones_own_can_be_replaced(monkeypatch):
    with pytest.raises(tl.UserError, match="built in"):
        registry.register_scorer("exact_match")(manage)
    monkeypatch.setitem(registry.scorers, "mine", print)
    assert registry.register_scorer("mine")(manage) is registry.scorers["mine"]
