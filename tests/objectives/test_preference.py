import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import oracle
from tunix_like.objectives import distillation, preference, reduce
from tunix_like.objectives.pairs import PairLoss

CONFIGS = {
    "dpo_loss": lambda beta, label_smoothing, **_: tl.DPOConfig(
        beta=beta, label_smoothing=label_smoothing
    ),
    "ipo_loss": tl.IPOConfig,
    "simpo_loss": tl.SimPOConfig,
    "orpo_loss": lambda lam, **_: tl.ORPOConfig(beta=lam),
}


def in_pairs(chosen, rejected):
    """Puts each rejected answer after its chosen one."""
    return jnp.stack([chosen, rejected], 1).reshape(2 * len(chosen), -1)


@oracle.cases("preference_losses.json", *CONFIGS)
def test_oracle_pair_losses(case):
    arrays, loss = case["arrays"], PairLoss(CONFIGS[case["op"]](**case["params"]))
    mask = in_pairs(arrays["chosen_mask"], arrays["rejected_mask"]) > 0
    reference = mask * in_pairs(arrays["ref_chosen_logps"], arrays["ref_rejected_logps"])
    value, grads = jax.value_and_grad(
        lambda *sides: loss(in_pairs(*sides), mask, reference)[0].mean(), (0, 1)
    )(arrays["chosen_logps"], arrays["rejected_logps"])
    oracle.check(case, loss=value, grad_chosen_logps=grads[0], grad_rejected_logps=grads[1])


@oracle.cases("preference_losses.json", "kto_loss")
def test_oracle_kto(case):
    arrays = case["arrays"]

    def loss(log_probs):
        ratios = reduce.sequence_sums(log_probs - arrays["ref_logps"], arrays["mask"] > 0)
        mismatched = np.mean(arrays["mismatched_logps"] - arrays["ref_mismatched_logps"])
        return preference.kto(ratios, arrays["desirable"] > 0, mismatched, **case["params"])[
            0
        ].mean()

    value, grad = jax.value_and_grad(loss)(arrays["logps"])
    oracle.check(case, loss=value, grad_logps=grad)


@oracle.cases("preference_losses.json", "bradley_terry_loss")
def test_oracle_bradley_terry(case):
    arrays, params = case["arrays"], case["params"]
    margin = arrays["margin"] if params["use_margin"] else 0.0
    value, grads = jax.value_and_grad(
        lambda *sides: preference.bradley_terry(*sides, margin, params["center_coef"])[0].mean(),
        (0, 1),
    )(arrays["chosen_scores"], arrays["rejected_scores"])
    oracle.check(case, loss=value, grad_chosen_scores=grads[0], grad_rejected_scores=grads[1])


@oracle.cases("distillation.json", "divergence_loss", "hinton_loss")
def test_oracle_distillation(case):
    arrays, params = case["arrays"], case["params"]
    beta, temperature = params.get("beta", 0), params["temperature"]

    def loss(student):
        kind = {0: "forward_kl", 1: "reverse_kl"}.get(beta, "jsd")
        values = distillation.divergence(student, arrays["teacher_logits"], kind, temperature, beta)
        if case["op"] == "hinton_loss":
            labels = jnp.take_along_axis(
                jax.nn.log_softmax(student), arrays["labels"].astype(int)[..., None], -1
            )[..., 0]
            values = distillation.mix(values, labels, params["alpha"], temperature)
        return oracle.token_mean(values, arrays["mask"] > 0)

    value, grad = jax.value_and_grad(loss)(arrays["student_logits"])
    oracle.check(case, loss=value, grad_student_logits=grad)


def test_label_smoothing_is_refused_where_it_would_do_nothing():
    with pytest.raises(tl.UserError, match="label_smoothing would have no effect"):
        PairLoss(tl.DPOConfig(loss_fn="ipo", label_smoothing=0.1))
