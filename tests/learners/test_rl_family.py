from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like import registry
from tunix_like.training.readouts import Scores

ALGORITHMS = {
    "grpo": (tl.GRPOLearner, tl.GRPOConfig),
    "dapo": (tl.DAPOLearner, tl.DAPOConfig),
    "drgrpo": (tl.DrGRPOLearner, tl.DrGRPOConfig),
    "gspo": (tl.GSPOLearner, tl.GSPOConfig),
    "gspo-token": (tl.GSPOLearner, tl.GSPOTokenConfig),
    "cispo": (tl.CISPOLearner, tl.CISPOConfig),
    "rloo": (tl.RLOOLearner, tl.RLOOConfig),
    "reinforce": (tl.REINFORCELearner, tl.REINFORCEConfig),
    "ppo": (tl.PPOLearner, tl.PPOConfig),
    "online-dpo": (tl.OnlineDPOLearner, tl.OnlineDPOConfig),
    "online-ipo": (tl.OnlineDPOLearner, tl.OnlineIPOConfig),
    "online-simpo": (tl.OnlineDPOLearner, tl.OnlineSimPOConfig),
}
ROWS = [{"prompt": text} for text in ("1+1", "2+2", "3+3", "4+4")]


def flipped(kind):
    class Flipped(kind):
        def compute_advantages(self, batch):
            return -super().compute_advantages(batch)

        def flatten(self, graph):  # a pair's credit is its order
            return super().flatten(graph)[::-1]

    return Flipped


@pytest.mark.parametrize("flip", [False, True], ids=["as it is", "with the advantage flipped"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_and_does_not_with_the_wrong_sign(loaded, name, flip):
    kind, config = ALGORITHMS[name]
    options = {"learning_rate": 1e-2, "batch_size": 4, "max_steps": 16}
    settings = {"beta": 0.003} if config.kl_in_reward else {}
    settings |= (
        {"overlong_penalty": 0} if name == "dapo" else {}
    )  # at 8 tokens, it would pay to say nothing
    history = tiny.rl_learner(
        loaded, flipped(kind) if flip else kind, config(num_generations=8, **settings), **options
    ).train(ROWS)
    start, end = history[0]["reward"], np.mean([metrics["reward"] for metrics in history[-3:]])
    assert end < start if flip else end > start + 0.2


def test_the_critic_comes_to_explain_the_returns():
    def by_prompt(completions, prompts):
        return [int(prompt[0]) / 4 for prompt in prompts]

    config = tl.PPOConfig(num_generations=8, beta=0, critic_learning_rate=1e-2)
    learner = tiny.rl_learner(
        tiny.load(lora=tl.LoRAConfig(rank=8)),
        tl.PPOLearner,
        config,
        by_prompt,
        learning_rate=0,
        batch_size=4,
        max_steps=16,
    )
    history = learner.train(ROWS)
    assert (
        history[0]["critic/explained_variance"] == 0
        and history[-1]["critic/explained_variance"] > 0.8
    )
    assert not tiny.weights(learner.model)["layers.0.mlp.up_proj.lora_B"].any(), (
        "the critic's updates reached the actor"
    )


def watch(kind, loaded, config, rewards, *samples, rows=ROWS[:1], **options):
    """One step on scripted samples. Returns the batch, the advantages and the metrics."""
    seen = []

    class Watching(kind):
        def compute_advantages(self, batch):
            seen.extend([batch, super().compute_advantages(batch)])
            return seen[-1]

    cluster = {
        "rollout_engine": tiny.Scripted(*((tokens, "stop") for tokens in samples))
    } | options.pop("cluster", {})
    metrics = tiny.rl_learner(loaded, Watching, config, rewards, cluster=cluster, **options).step(
        rows
    )
    return *(seen or [None, None]), metrics


def test_ppo_gives_the_reward_as_it_is_to_the_last_token(loaded):
    config = tl.PPOConfig(gae_lambda=0.5, whiten_advantages=False, num_iterations=2)
    batch, advantages, metrics = watch(
        tl.PPOLearner, loaded, config, lambda completions: [0.7], [50, 51, tiny.END]
    )
    np.testing.assert_allclose(advantages[batch.response_mask], [0.175, 0.35, 0.7], atol=1e-6)
    assert metrics["reward"] == 0.7


def test_ppo_takes_the_kl_from_each_tokens_reward_and_clips_against_the_old_policy(loaded):
    other, ids = tiny.load(tiny.folder(seed=1))[0], [*loaded[1].encode("1+1"), 50, 51]
    ratios = (tl.log_probs(loaded[0], [ids])[0] - tl.log_probs(other, [ids])[0])[-2:]
    config = tl.PPOConfig(beta=0.5, num_iterations=2)
    batch, _, metrics = watch(
        tl.PPOLearner,
        loaded,
        config,
        lambda completions: [1],
        [50, 51],
        cluster={"reference": other},
        learning_rate=0,
    )
    np.testing.assert_allclose(
        batch.token_rewards[batch.response_mask], [0, 1] - 0.5 * ratios, atol=1e-5
    )
    assert metrics["clip_share"] == 0 and metrics["kl"] > 0.01


@pytest.mark.parametrize("mini_batches", [1, 2])
def test_ppos_values_are_the_critics_before_its_updates_of_which_there_is_one_a_mini_batch(
    loaded, mini_batches
):
    seen = []

    class Watched(tl.PPOLearner):
        def collate_fn(self, steps):
            batch = super().collate_fn(steps)
            seen.append((batch, self.critic.trainer.score(batch.sequences(), Scores())["scores"]))
            return batch

    config = tl.PPOConfig(num_iterations=2, num_mini_batches=mini_batches)
    learner = tiny.rl_learner(loaded, Watched, config, learning_rate=1e-2, micro_batch_tokens=1)
    for _ in range(2):
        learner.step(ROWS)
    batch, before = seen[-1]
    assert before.any() and not learner.critic.trainer._latest_loss.needs_all_outputs
    np.testing.assert_allclose(batch.values, before, atol=1e-5)
    assert learner.critic.trainer.optimizer.state[0][0].count == 2 * 2 * mini_batches


def test_the_adaptive_coefficient_moves_toward_the_target(loaded):
    learner = tiny.rl_learner(
        loaded, tl.PPOLearner, tl.PPOConfig(beta=0.1, kl_target=6, kl_horizon=8)
    )
    learner.step(ROWS)
    assert learner.beta == pytest.approx(0.1 * (1 - 0.2 * 4 / 8))


def test_rewards_for_single_tokens_land_on_them(loaded):
    rewards = [lambda completion_ids: [[1, 2], None], lambda completions: [10, 20]]
    batch, _, _ = watch(
        tl.GRPOLearner,
        loaded,
        tl.GRPOConfig(num_generations=2, reward_weights=[0.5, 1]),
        rewards,
        [50, 51],
        [52],
    )
    assert batch.token_rewards[batch.response_mask].tolist() == [
        0.5,
        11,
        20,
    ] and batch.rewards.tolist() == [11.5, 20]


def test_an_entropy_bonus_raises_the_entropy():
    learner = tiny.rl_learner(
        tiny.load(),
        config=tl.GRPOConfig(beta=0, entropy_coef=1),
        rewards=lambda completions: [0] * 32,
        learning_rate=1e-2,
    )
    entropies = [learner.step(ROWS)["entropy"] for _ in range(4)]
    assert entropies[-1] > entropies[0] + 0.05


def test_mini_batches_and_epochs_each_take_an_update(loaded):
    learner = tiny.rl_learner(loaded, config=tl.GRPOConfig(num_iterations=3, num_mini_batches=2))
    learner.step(ROWS)
    assert learner.trainer.optimizer.state[0][0].count == 6


def test_online_dpo_pairs_the_best_with_the_worst_and_a_tie_gives_no_pair(loaded):
    config, samples = tl.OnlineDPOConfig(num_generations=3), ([50], [51], [52])
    batch, _, metrics = watch(
        tl.OnlineDPOLearner,
        loaded,
        config,
        lambda completions: [1, 0, 2, 5, 5, None],
        *samples,
        rows=ROWS[:2],
    )
    assert batch.token_ids[batch.response_mask].tolist() == [52, 51] and metrics[
        "loss"
    ] == pytest.approx(np.log(2))
    assert (
        watch(tl.OnlineDPOLearner, loaded, config, lambda completions: [1] * 3, *samples)[0] is None
    )
    with pytest.raises(tl.UserError, match="at least 2"):
        tl.OnlineDPOConfig(num_generations=1)
    assert tiny.rl_learner(loaded, tl.OnlineDPOLearner, tl.OnlineSimPOConfig()).reference is None


def test_dapo_draws_until_the_batch_is_full_and_no_further_than_its_bound(loaded):
    def every_fourth(completions, index):
        return [i % 2 if row % 4 == 0 else 1 for i, row in enumerate(index)]

    def run(rounds):
        config = tl.DAPOConfig(num_generations=2, max_sampling_rounds=rounds)
        learner = tiny.rl_learner(
            loaded, tl.DAPOLearner, config, every_fourth, batch_size=4, max_steps=1, shuffle=False
        )
        (metrics,) = learner.train([{"prompt": "a", "index": i} for i in range(99)])
        return metrics["informative_groups"], metrics["sampling_rounds"], learner.rows_done

    assert (run(10), run(2)) == ((4, 4, 16), (2, 2, 8))


def test_dapos_overlong_penalty_counts_tokens(loaded):
    config = tl.DAPOConfig(num_generations=3, overlong_buffer=4)
    batch, _, _ = watch(
        tl.DAPOLearner,
        loaded,
        config,
        lambda completions: [1, 1, 0],
        [50] * 4,
        [tiny.START] * 6,
        [50] * 8,
    )
    assert batch.rewards.tolist() == [1, 0.5, -1]


def test_a_setting_that_an_algorithm_does_not_read_is_refused():
    with pytest.raises(tl.UserError, match="reinforce does not use epsilon"):
        tl.REINFORCEConfig(epsilon=0.1)


@pytest.fixture
def mine(monkeypatch):
    def register(fn):
        monkeypatch.setitem(registry.policy_losses, "mine", fn)
        return tl.GRPOConfig(policy_loss_fn="mine", beta=0, importance_cap=0)

    return register


@pytest.mark.parametrize("coupling", [0, 1])
def test_a_users_scalar_loss_has_one_gradient_with_one_and_with_four_micro_batches(
    loaded, mine, coupling
):
    config = mine(
        lambda log_probs, advantages, **_: (
            -jnp.mean(log_probs * advantages) + coupling * log_probs.sum(1).std()
        )
    )

    def gradient(**options):
        learner = tiny.rl_learner(loaded, config=config, optimizer=tiny.RECORDER, **options)
        planner = learner.trainer.planner
        plans, plan = [], planner.plan
        planner.plan = lambda *arguments: plans.append(plan(*arguments)) or plans[-1]
        learner.step(ROWS)
        return tiny.recorded_gradient(learner), len(plans[0].micro_batches)

    (whole, one), (cut, four) = gradient(), gradient(micro_batch_tokens=64)
    assert (one, four) == (1, 4)
    tiny.assert_close(cut, whole)


def test_a_users_scalar_loss_sees_no_padding_of_ours(loaded, mine):
    config = mine(lambda response_mask, log_probs, **_: jnp.mean(response_mask + 0 * log_probs))
    assert watch(tl.GRPOLearner, loaded, config, tiny.share_of_letters, *[[50, 51]] * 8)[2][
        "loss"
    ] == pytest.approx(2 / 5)


def test_a_subclass_of_the_batch_carries_its_fields_into_the_loss(loaded):
    @dataclass(slots=True, kw_only=True)
    class Weighted(tl.RolloutBatch):
        weights: np.ndarray
        notes: list

    class Learner(tl.GRPOLearner):
        def collate_fn(self, steps):
            return Weighted.from_steps(
                steps, weights=np.full(len(steps), 3.0), notes=[step.probe for step in steps]
            )

        def compute_loss(self, new_log_probs, batch, advantages):
            return 0 * new_log_probs.sum(1) + batch.weights, {"size": batch.group_size}

    metrics = tiny.rl_learner(loaded, Learner, tl.GRPOConfig(num_mini_batches=2)).step(ROWS)
    assert (metrics["loss"], metrics["size"]) == (3, 8)


def test_a_wrong_result_from_users_code_names_the_function(loaded, mine):
    def too_wide(log_probs, **_):
        return log_probs[..., None]

    class Wrong(tl.GRPOLearner):
        def compute_advantages(self, batch):
            return batch.rewards[:3]

    with pytest.raises(tl.UserError, match="too_wide must give a loss"):
        tiny.rl_learner(loaded, config=mine(too_wide)).step(ROWS)
    with pytest.raises(tl.UserError, match="compute_advantages must return advantages of shape"):
        tiny.rl_learner(loaded, Wrong).step(ROWS)
