import itertools

import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tests.agents.test_episodes import watched
from tests.learners.test_rl_family import ALGORITHMS

ROW = [{"prompt": "Ask."}]


class Counting(tl.Problem):
    """No two nodes tie."""

    def __init__(self):
        self.count = itertools.count(1)

    def reward(self, context, probe, response):
        return next(self.count)


def echo(prompts):
    return [f"{len(prompt)}" for prompt in prompts]


def grow(loaded, problem=None, target=echo, seed=0, **shape):
    graphs = []

    class Keeping(tl.PPOLearner):
        def flatten(self, graph):
            graphs.append(graph)
            return super().flatten(graph)

    learner, batches = watched(
        loaded,
        tl.TreeSampler(problem or Counting(), target, **shape),
        Keeping,
        tl.PPOConfig(num_iterations=1),
        seed=seed,
    )
    learner.step(ROW)
    return graphs[0], batches[0], learner


def test_width_2_and_depth_3_give_14_nodes_14_ppo_steps_and_7_pairs(loaded):
    graph, batch, learner = grow(loaded)
    assert len(list(graph.walk())) == len(batch.rewards) == 14 and len(graph.groups()) == 7
    leaf = graph.children[1].children[0].children[1]
    assert leaf.response == "5" and [m["content"] for m in leaf.context] == [
        "Ask.",
        graph.children[1].probe,
        "1",
        graph.children[1].children[0].probe,
        "3",
    ]
    assert learner.evaluate(ROW)["tokens"] <= 3 * 8 and len(learner.samples) == 3
    for config in (tl.OnlineDPOConfig(), tl.OnlineIPOConfig()):
        learner, batches = watched(
            loaded, tl.TreeSampler(Counting(), echo), tl.OnlineDPOLearner, config
        )
        learner.step(ROW)
        assert (
            len(batches[0].rewards) == 2 * 7
            and (batches[0].rewards[::2] > batches[0].rewards[1::2]).all()
        )


def test_the_same_seed_gives_the_same_tree():
    def texts(seed):
        target = {
            "target": tiny.load(tiny.folder(seed=1)),
            "target_config": tl.RolloutConfig(max_tokens_to_generate=8),
        }
        return [
            (node.probe, node.response)
            for node in grow(tiny.load(), seed=seed, tree_depth=2, **target)[0].walk()
        ]

    assert texts(0) == texts(0) != texts(1) and len(set(texts(0))) == 6


def test_shared_history_is_computed_once_and_each_probe_is_scored_once(loaded):
    _, batch, learner = grow(loaded)
    prefixes = {
        tuple(ids[:end])
        for ids, mask in zip(batch.token_ids, batch.response_mask, strict=True)
        for end in range(1, np.flatnonzero(mask)[-1] + 1)
    }
    trainer = learner.trainer
    (micro,) = trainer.planner.plan(trainer.compute_copy(), batch.sequences()).micro_batches
    assert (
        max(micro.chunks[-1].sources) + 1 == len(prefixes) and batch.response_mask.sum(1).max() <= 8
    )


def test_rewards_are_backed_up_with_a_discount(loaded):
    assert grow(loaded, tree_depth=2, discount=0.5)[1].rewards.tolist() == pytest.approx(
        [1 + 3.5 / 2, 3, 4, 2 + 5.5 / 2, 5, 6], abs=1e-5
    )


def test_ppo_works_at_width_1_and_pairwise_solvers_refuse_it(loaded):
    assert len(grow(loaded, tree_width=1)[1].rewards) == 3
    with pytest.raises(tl.UserError, match="width of 2"):
        watched(loaded, tl.TreeSampler(Counting(), echo, tree_width=1), tl.OnlineDPOLearner)


def test_a_reward_can_use_the_log_probs_of_all_three_models(loaded):
    target, found = tiny.load(tiny.folder(seed=1)), {}

    class Natural(tl.Problem):
        uses_reference = True

        def reward(self, context, probe, response):
            found.update(
                {
                    name: self.log_probs(name, ["ab"], ["cd"])[0]
                    for name in ("actor", "reference", "target")
                }
            )
            return found["target"].mean()

    expected = [
        tl.log_probs(model, [loaded[1].encode("abcd")])[0][1:]
        for model in (loaded[0], loaded[0], target[0])
    ]
    grow(
        loaded,
        Natural(),
        target,
        tree_depth=1,
        target_config=tl.RolloutConfig(max_tokens_to_generate=8),
    )
    np.testing.assert_allclose(list(found.values()), expected, atol=1e-5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_takes_trees(loaded, name):
    kind, config = ALGORITHMS[name]
    assert (
        watched(loaded, tl.TreeSampler(Counting(), echo, tree_depth=2), kind, config())[0].step(
            ROW
        )["grad_norm"]
        > 0
    )
