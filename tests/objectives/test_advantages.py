import numpy as np
import pytest

from tests import oracle
from tunix_like import objectives, registry


@oracle.cases("advantages.json", "group_advantages")
def test_oracle_group_advantages(case):
    params, rewards = case["params"], case["arrays"]["rewards"]
    name = {
        ("group_mean", "group_std"): "grpo",
        ("group_mean", "none"): "drgrpo",
        ("leave_one_out", "none"): "rloo",
    }[params["baseline"], params["scale"]]
    groups = np.arange(len(rewards)) // case["arrays"]["group_size"]
    oracle.check(
        case, advantages=registry.advantage_estimators[name](rewards, groups, eps=params["eps"])
    )


@pytest.mark.parametrize(
    "rewards", [[0.35] * 7, [0.99] * 7, [1, 1, np.nan, 1], [np.nan, np.nan], [3, np.nan]]
)
def test_equal_rewards_give_exactly_zero(rewards):
    rewards = np.array(rewards, np.float32)
    assert not objectives.advantages.group_normalized(rewards, np.zeros(len(rewards), int)).any()


def test_groups_need_not_be_consecutive():
    got = objectives.advantages.group_normalized(
        np.array([0, 10, 2, 30.0]), np.array([7, 3, 7, 3]), eps=0
    )
    np.testing.assert_allclose(got, np.array([-1, -1, 1, 1]) / np.sqrt(2))


@oracle.cases("advantages.json", "gae")
def test_oracle_gae(case):
    arrays, mask = case["arrays"], case["arrays"]["mask"] > 0
    found = objectives.advantages.gae(
        arrays["token_rewards"], arrays["values"], mask, **case["params"]
    )
    whitened = objectives.advantages.whiten(found, mask)
    oracle.check(
        case,
        advantages=found,
        returns=found + mask * arrays["values"],
        whitened_advantages=whitened,
    )


@oracle.cases("advantages.json", "overlong_penalty")
def test_oracle_overlong_penalty(case):
    params = {name: value for name, value in case["params"].items() if name != "capped"}
    oracle.check(
        case, penalty=objectives.advantages.overlong_penalty(case["arrays"]["lengths"], **params)
    )


def test_gae_by_hand():
    rewards, mask = np.array([[0, 0, 1.0, 0, 0]]), np.array([[1, 1, 1, 0, 0]], bool)
    assert objectives.advantages.gae(rewards, np.zeros((1, 5)), mask, 1, 0.5).tolist() == [
        [0.25, 0.5, 1, 0, 0]
    ]
