import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tunix_like import registry
from tunix_like.rewards.manager import SequenceRewardManager, call_manager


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


def call(manager):
    columns = {"prompts": ["p"] * 3, "completions": ["a", "b", "c"]}
    return call_manager(manager, columns | {"completion_ids": [[1], [2, 3], [4]]})


def named(name, scores):
    def reward(completions):
        return scores

    reward.__name__ = name
    return reward


class EditsWhatItLogs(SequenceRewardManager):
    def _prepare_log_metrics(self, prompts, completions, rewards, sum_rewards):
        rewards[:] = 0
        return {}


@pytest.mark.parametrize("kind", [SequenceRewardManager, EditsWhatItLogs])
def test_each_functions_unweighted_scores_are_reported_in_order(kind):
    fns = [named("z", [1, None, 3]), named("per_token", [None, [0.5, 0.25], [2]])]
    result = call(kind(fns, tl.GRPOConfig(reward_weights=[10, 0])))
    assert list(result.scores.items()) == [("z", [1, None, 3]), ("per_token", [None, 0.75, 2])]
    assert result.rewards == [10, 0, 30]


def test_scores_have_the_logged_names_and_no_two_functions_share_one():
    fns = [named("a", [1] * 3), named("a_3", [2] * 3), named("a", [3] * 3)]
    result = call(SequenceRewardManager(fns, tl.GRPOConfig()))
    assert result.scores == {"a": [1] * 3, "a_3": [2] * 3, "a_3_3": [3] * 3}
    for name, scores in result.scores.items():
        values, _ = result.log_metrics[f"rewards/{name}"]
        assert values.tolist() == scores


def manager_returning(**entries):
    class Mine(tl.AbstractRewardManager):
        def __call__(self, prompts, completions, **columns):
            return {"rewards": [0, 0, 0], **entries}

    return Mine([], tl.GRPOConfig())


def test_a_users_manager_may_report_scores():
    assert call(manager_returning()).scores == {}
    scores = {"b": np.array([1, np.nan, 3]), "a": (None, True, 0.5)}
    reported = call(manager_returning(scores=scores)).scores
    assert list(reported.items()) == [("b", [1, None, 3]), ("a", [None, 1, 0.5])]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([[1, 2, 3]], " must give as 'scores' a dict"),
        (np.ones((3, 2)), " must give as 'scores' a dict"),
        ({0: [1, 2, 3]}, " must give as 'scores' a dict"),
        ({"a": [1, 2]}, ", in its scores of 'a', must return 3 values"),
        ({"a": [1, "2", 3]}, ", in its scores of 'a', gave the reward '2'"),
        ({"a": [1, np.inf, 3]}, ", in its scores of 'a', gave the reward inf"),
    ],
)
def test_a_managers_bad_scores_are_refused(scores, message):
    with pytest.raises(tl.UserError, match=f"^The reward manager Mine{message}"):
        call(manager_returning(scores=scores))


def logged_scores(rewards, num_completions):
    """Returns what a manager of the functions `first` and `second` logs for `rewards`."""
    manager = SequenceRewardManager([named("first", []), named("second", [])], tl.GRPOConfig())
    texts = ["a"] * num_completions
    metrics = manager._prepare_log_metrics(texts, texts, rewards, np.zeros(num_completions))
    return {name: values.tolist() for name, (values, _) in metrics.items()}


FORMS_OF_REWARDS = {
    "list of lists": lambda first, second: [first, second],
    "list of arrays": lambda first, second: [np.array(first), jnp.array(second)],
    "tuple": lambda first, second: (first, second),
    "array": lambda first, second: np.stack([first, second], axis=1),
}


@pytest.mark.parametrize("num_completions", [1, 2, 3])  # with 2, the shape does not show the form
@pytest.mark.parametrize("form", FORMS_OF_REWARDS)
def test_log_metrics_take_an_array_or_a_list_of_each_functions_scores(form, num_completions):
    first = [1, 2, 3][:num_completions]
    second = [10, 20, 30][:num_completions]
    logged = logged_scores(FORMS_OF_REWARDS[form](first, second), num_completions)
    assert logged == {"rewards/first": first, "rewards/second": second}


def test_log_metrics_leave_out_unscored_completions_in_either_form():
    expected = {"rewards/first": [1], "rewards/second": [20]}
    assert logged_scores([[1, None], [np.nan, 20]], 2) == expected
    assert logged_scores(np.array([[1, np.nan], [np.nan, 20]]), 2) == expected


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (np.ones((2, 3)), r"\[completions, functions\], but got one of shape \(2, 3\)"),
        ([[1, 10], [2, 20], [3, 30]], "Reward function 1, in the list .* must return 3 values"),
    ],
)
def test_log_metrics_refuse_either_form_the_wrong_way_round(rewards, message):
    with pytest.raises(tl.UserError, match=message):
        logged_scores(rewards, 3)
