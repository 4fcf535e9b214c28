"""Settings that a learner would not read, and fields that are changed after it was made."""

import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like import registry

ROWS = [{"prompt": "1 + 1", "completion": " 2"}, {"prompt": "2 + 2", "completion": " 4"}]
SAMPLES = ([70, 71, 72, tiny.END], "stop"), ([40, 41, tiny.END], "stop")


def rl(config, kind=None, samples=SAMPLES, cluster=None, **options):
    roles = {"rollout_engine": tiny.Scripted(*samples)} | (cluster or {})
    return tiny.rl_learner(tiny.load(), kind, config, cluster=roles, **options)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        (tl.GRPOLearner, tl.DAPOConfig(), "A DAPOConfig needs DAPOLearner"),
        (tl.RLLearner, tl.OnlineDPOConfig(), "needs OnlineDPOLearner"),
        (
            tl.RLOOLearner,
            tl.RLOOConfig(loss_agg_mode="token-mean"),
            "loss_agg_mode would have no effect",
        ),
        (
            tl.GRPOLearner,
            tl.GRPOConfig(policy_loss_fn="reinforce", epsilon=0.1),
            "epsilon would have no effect",
        ),
        (
            tl.REINFORCELearner,
            tl.REINFORCEConfig(advantage_estimator="grpo", baseline="none"),
            "baseline would",
        ),
    ],
)
def test_a_learner_refuses_what_it_would_leave_out(kind, config, message):
    with pytest.raises(tl.UserError, match=message):
        rl(config, kind)


def test_a_plain_learner_leaves_out_no_part_of_ppo():
    def step(kind):
        metrics = rl(tl.PPOConfig(num_generations=2, num_iterations=1), kind).step(ROWS)
        return {name: value for name, value in metrics.items() if "second" not in name}

    plain = step(tl.RLLearner)
    assert "critic/loss" in plain and plain == step(tl.PPOLearner)


def test_a_model_that_nothing_would_read_is_refused(loaded):
    other = tiny.load()[0]
    with pytest.raises(tl.UserError, match="The reference would have no effect"):
        rl(tl.GRPOConfig(beta=0), cluster={"reference": other})
    with pytest.raises(tl.UserError, match="The reference would have no effect"):
        tl.DPOLearner(*loaded, tl.SimPOConfig(), reference=other)
    with pytest.raises(tl.UserError, match="Only PPO has a critic"):
        rl(tl.GRPOConfig(), cluster={"critic": other})


def test_a_stage_that_would_never_be_called_is_refused(loaded):
    class Mine(tl.SFTLearner):
        def compute_advantages(self, batch):
            raise AssertionError

    class WithAdvantages(tl.SFTLearner):
        def compute_loss(self, log_probs, batch, advantages):
            raise AssertionError

    with pytest.raises(tl.UserError, match=r"Mine\.compute_advantages would never be called"):
        Mine(*loaded)
    with pytest.raises(tl.UserError, match=r"WithAdvantages\.compute_loss must take"):
        WithAdvantages(*loaded)


def test_two_lengths_that_contradict_each_other_are_refused(loaded):
    with pytest.raises(tl.UserError, match="num_epochs=2 ends at step 2, but max_steps is 3"):
        tl.SFTLearner(*loaded, None, tiny.training(num_epochs=2, max_steps=3, batch_size=2)).train(
            ROWS
        )


def test_the_reinforce_estimator_takes_the_batchs_mean_under_any_config():
    estimate = registry.advantage_estimators["reinforce"](
        rewards=np.array([1.0, 2.0, 6.0]), config=tl.GRPOConfig()
    )
    np.testing.assert_allclose(estimate, [-2, -1, 3])


def test_a_field_that_is_changed_later_acts_as_if_it_had_been_given():
    options = {"learning_rate": 0.0}
    changed = rl(tl.GRPOConfig(num_generations=2), **options)
    changed.step(ROWS)
    changed.algo_config.entropy_coef, changed.training_config.learning_rate = 0.5, 1e-2
    given = rl(tl.GRPOConfig(num_generations=2, entropy_coef=0.5), learning_rate=1e-2)
    found, expected = changed.step(ROWS), given.step(ROWS)
    assert found["loss"] == expected["loss"] < -1 and found["learning_rate"] == 1e-2


def test_a_preference_loss_follows_a_change_of_its_config(loaded):
    learner = tl.DPOLearner(*loaded, tl.SimPOConfig(gamma=0), tiny.training())
    pair = [{"prompt": "1 + 1", "chosen": " 2", "rejected": " 3"}]
    before = learner.evaluate(pair)["loss"]
    learner.algo_config.gamma = 100
    margin = -np.log(np.expm1(before))
    assert learner.evaluate(pair)["loss"] == pytest.approx(100 - margin, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "field", "value", "message"),
    [
        ("rollout_config", "temperature", 0.5, "can no longer act"),
        ("algo_config", "policy_loss_fn", "gspo", "can no longer act"),
        ("algo_config", "beta", 0.1, "has no reference"),
        ("algo_config", "epsilon", -1, "at least 0"),
        ("training_config", "output_dir", "elsewhere", "can no longer act"),
    ],
)
def test_a_later_change_that_cannot_act_is_refused(config, field, value, message):
    learner = rl(tl.GRPOConfig(num_generations=2, beta=0))
    setattr(getattr(learner, config), field, value)
    for _ in range(2):
        with pytest.raises(tl.UserError, match=message):
            learner.step(ROWS)


def test_the_length_of_a_run_cannot_change_while_it_goes_on(loaded):
    class Extends(tl.Callback):
        def on_step(self, learner, metrics):
            learner.training_config.max_steps = 9

    with pytest.raises(tl.UserError, match="max_steps was changed during train"):
        tl.SFTLearner(*loaded, None, tiny.training(max_steps=3)).train(ROWS, callbacks=[Extends()])


def test_a_users_loss_on_tokens_sees_no_padding_of_ours():
    class Normalizes(tl.GRPOLearner):
        def compute_advantages(self, batch):
            return np.ones(len(batch.rewards))

        def compute_loss(self, new_log_probs, batch, advantages):
            return jnp.ones_like(new_log_probs) / advantages.mean(), {}

    # Two rows of 5 + 4 tokens, of which 4 and 3 are trained.
    assert rl(tl.GRPOConfig(num_generations=2, beta=0), Normalizes).step(ROWS[:1])[
        "loss"
    ] == pytest.approx(18 / 7)


def test_masked_rows_do_not_dilute_a_loss_on_rows():
    class Constant(tl.RLOOLearner):
        def compute_advantages(self, batch):
            return np.ones(len(batch.rewards))

    cut = ([40, 41, 42], "length")
    alone = rl(tl.RLOOConfig(num_generations=2, beta=0), Constant).step(ROWS)
    among_cut = rl(tl.RLOOConfig(beta=0, mask_truncated=True), Constant, [*SAMPLES, cut, cut]).step(
        ROWS
    )
    assert among_cut["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-5)


def test_a_stop_token_that_the_model_does_not_have_is_refused():
    with pytest.raises(
        tl.UserError, match=r"stop_token_ids has \[99999\], but the model's ids end at 271"
    ):
        rl(tl.GRPOConfig(), rollout={"stop_token_ids": [99999]})


def test_a_lora_config_that_is_changed_after_loading_leaves_the_model_alone():
    config = tl.LoRAConfig(rank=2)
    model, _ = tiny.load(lora=config)
    config.rank = 8
    assert model.source.lora.rank == 2
