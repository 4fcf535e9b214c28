import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import oracle, tiny
from tunix_like.objectives import policy
from tunix_like.rl.batch import BatchTree
from tunix_like.rl.losses import LossInputs

MODES = {
    "seq_mean_token_mean": "sequence-mean-token-mean",
    "token_mean": "token-mean",
    "seq_mean_token_sum_const": "sequence-mean-token-sum-norm",
}


def batch_of(arrays):
    mask = arrays["mask"] > 0
    return tl.RolloutBatch(
        token_ids=np.zeros(mask.shape, np.int32),
        response_mask=mask,
        sampler_log_probs=arrays.get("old_logps"),
        old_log_probs=arrays.get("old_logps"),
        ref_log_probs=arrays["ref_logps"],
        token_rewards=np.zeros(mask.shape),
        rewards=arrays["rewards"],
        group_ids=np.zeros(len(mask), np.int32),
        group_size=len(mask),
    )


def check_learner_loss(case, learner, advantages):
    """Through the learner's own `compute_loss` and reduction."""
    batch = batch_of(case["arrays"])
    advantages = np.broadcast_to(advantages.reshape(len(advantages), -1), batch.response_mask.shape)

    # The learner sets these before each update.
    batch.token_weights = learner._averaging.token_weights(batch.response_mask)
    batch.sequence_count = learner._averaging.is_counted(batch.response_mask).sum()
    inputs = LossInputs(BatchTree.of(batch), advantages)

    def loss(log_probs):
        values, _ = learner.compute_loss(log_probs, batch, advantages)
        return (values * learner._current_objective().weights(values.shape, inputs)).sum()

    value, grad = jax.value_and_grad(loss)(jnp.asarray(case["arrays"]["logps"]))
    oracle.check(case, loss=value, grad_logps=grad)


@oracle.cases(
    "policy_losses.json",
    "clipped_policy_loss",
    where=lambda case: case["role"] == "reference" or case["id"] == "grpo_k3_token_mean",
)
def test_oracle_clipped_loss(case, loaded):
    params = case["params"]
    config = tl.GRPOConfig(
        policy_loss_fn={"token": "clipped", "sequence": "gspo", "sequence_token": "gspo-token"}[
            params["ratio"]
        ],
        epsilon=params["eps_low"],
        epsilon_high=params["eps_high"],
        dual_clip=params["dual_clip"],
        beta=params["kl_coef"],
        loss_agg_mode=MODES[params["aggregation"]],
    )
    learner = tiny.rl_learner(
        loaded, config=config, rollout={"max_tokens_to_generate": params["norm_length"] or 1}
    )
    check_learner_loss(case, learner, case["arrays"][params["advantage_key"]])


@oracle.cases("policy_losses.json", "cispo_loss")
def test_oracle_cispo(case, loaded):
    learner = tiny.rl_learner(
        loaded, tl.CISPOLearner, tl.CISPOConfig(epsilon_high=case["params"]["weight_max"] - 1)
    )
    check_learner_loss(case, learner, case["arrays"]["advantages"])


@oracle.cases(
    "policy_losses.json", "reinforce_loss", where=lambda case: case["role"] != "peer_quirk"
)
def test_oracle_reinforce(case, loaded):
    config = tl.REINFORCEConfig(baseline=case["params"]["baseline"], beta=case["params"]["kl_coef"])
    learner = tiny.rl_learner(loaded, tl.REINFORCELearner, config)
    case = case | {"arrays": case["arrays"] | {"old_logps": case["arrays"]["logps"]}}
    check_learner_loss(case, learner, learner.compute_advantages(batch_of(case["arrays"])))


@oracle.cases("policy_losses.json", "value_loss")
def test_oracle_value_loss(case):
    arrays, config = case["arrays"], tl.PPOConfig(value_clip=case["params"]["clip"])

    def loss(values):
        return oracle.token_mean(
            policy.clipped_value(values, arrays["old_values"], arrays["returns"], config)[0],
            arrays["mask"] > 0,
        )

    value, grad = jax.value_and_grad(loss)(arrays["values"])
    oracle.check(case, loss=value, grad_values=grad)


def test_a_huge_gap_to_the_reference_is_finite_and_padding_adds_nothing():
    mask = np.array([[True, False]])

    def loss(log_probs):
        return oracle.token_mean(policy.kl_k3(log_probs, jnp.zeros((1, 2))), mask)

    value, grad = jax.value_and_grad(loss)(jnp.full((1, 2), -100.0))
    assert np.isfinite(value) and np.isfinite(np.square(grad)).all()
    assert grad[0, 0] < 0 and grad[0, 1] == 0
    assert loss(jnp.array([[0.0, -100.0]])) == 0


@pytest.mark.parametrize(
    ("log_prob", "expected"), [(-1.0, 0), (-2.0, 1 - np.e), (0.0, 1 - 1 / np.e)]
)
def test_the_kl_penalty_pulls_toward_the_reference(log_prob, expected):
    assert jax.grad(policy.kl_k3)(log_prob, -1.0) == pytest.approx(expected)


def test_importance_weights_are_capped_and_carry_no_gradient():
    old, sampler = jnp.log(jnp.array([0.1, 0.9])), jnp.log(jnp.array([0.2, 0.1]))
    np.testing.assert_allclose(policy.importance_weights(old, sampler, 2.0), [0.5, 2.0], rtol=1e-6)
    assert not jax.grad(lambda x: policy.importance_weights(x, sampler, 2.0).sum())(old).any()
