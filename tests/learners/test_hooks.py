"""What users can build from the public hooks."""

import ast
import inspect
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like import registry
from tunix_like.training import passes

TEXTS = [{"prompt": "a" * i, "completion": "xyz"[: 1 + i % 3] * i} for i in range(1, 9)]
SAMPLES = ([70, 71, tiny.END], "stop"), ([10, 11, 72, tiny.END], "stop"), ([12, tiny.END], "stop")


def sft_gradient(kind=tl.SFTLearner, config=None, **options):
    learner = kind(*tiny.load(), config, tiny.training(optimizer=tiny.RECORDER, **options))
    return learner.step(TEXTS), tiny.recorded_gradient(learner)


def rl_gradient(kind, config, rewards=tiny.share_of_letters, **options):
    cluster = {"rollout_engine": tiny.Scripted(*SAMPLES)}
    learner = tiny.rl_learner(
        tiny.load(), kind, config, rewards, cluster=cluster, optimizer=tiny.RECORDER, **options
    )
    return learner.step(tiny.prompts(3)), tiny.recorded_gradient(learner)


@pytest.fixture
def forward_passes(monkeypatch):
    """Has, for each micro-batch's forward pass, whether it was recorded for a backward pass."""
    recorded = []
    forward = passes.forward

    def watched(*args, **kwargs):
        recorded.append("run" in kwargs)
        return forward(*args, **kwargs)

    monkeypatch.setattr(passes, "forward", watched)
    return recorded


@registry.register_sft_loss_fn("dft_for_tests")
def dft(log_probs, **_):
    return -jax.lax.stop_gradient(jnp.exp(log_probs)) * log_probs


def test_a_registered_sft_loss_and_the_hook_give_the_loss_worked_from_log_probs():
    class DFT(tl.SFTLearner):
        def compute_loss(self, log_probs, batch):
            return dft(log_probs), {"entropy": batch.entropy}

    model, tokenizer = tiny.load()
    sequences = [[*tokenizer.encode(r["prompt"] + r["completion"]), tiny.END] for r in TEXTS]
    by_row = zip(TEXTS, tl.log_probs(model, sequences), strict=True)
    log_probs = np.concatenate([values[len(row["prompt"]) - 1 :] for row, values in by_row])
    metrics, gradient = sft_gradient(config=tl.SFTConfig(loss_fn="dft_for_tests"))
    assert metrics["loss"] == pytest.approx(-(np.exp(log_probs) * log_probs).mean(), rel=1e-5)
    hook_metrics, hook_gradient = sft_gradient(DFT)
    tiny.assert_close(hook_gradient, gradient)
    assert 0 < hook_metrics["entropy"] < np.log(model.vocab_size)


def test_a_supervised_hook_with_the_signature_of_rl_is_refused(loaded):
    class Mistaken(tl.SFTLearner):
        def compute_loss(self, new_log_probs, batch, advantages):
            return -new_log_probs

    with pytest.raises(tl.UserError, match=r"must take \(self, log_probs, batch\)"):
        Mistaken(*loaded)


@pytest.mark.parametrize(
    ("loss", "needs_first_pass"),
    [
        (lambda x, mask: x**2, False),
        (lambda x, mask: x.sum(1) ** 2 / mask.sum(1), False),
        (lambda x, mask: x.sum() ** 2 / 1000, True),
        (lambda x, mask: (x - x.mean()) ** 2, True),
        (lambda x, mask: x / mask.sum(), True),
        (lambda x, mask: x.sum(1) / len(x), True),
        (lambda x, mask: x * jax.lax.stop_gradient(x.min()), True),
        (lambda x, mask: jax.nn.log_softmax(x.sum(1).reshape(-1, 4) / 9).ravel(), True),
    ],
    ids=["token", "sequence", "scalar", "centred", "count", "length", "extreme", "groups"],
)
def test_the_cut_changes_no_gradient_and_only_a_coupled_loss_costs_a_pass(
    loss, needs_first_pass, forward_passes
):
    class Own(tl.SFTLearner):
        def compute_loss(self, log_probs, batch):
            return loss(log_probs, batch.response_mask)

    metrics, gradient = sft_gradient(Own, micro_batch_tokens=64)
    assert forward_passes.count(True) > 1 and (False in forward_passes) == needs_first_pass
    whole_metrics, whole = sft_gradient(Own)
    tiny.assert_close(gradient, whole, 1e-4)
    assert metrics["loss"] == pytest.approx(whole_metrics["loss"], rel=1e-5)


def test_in_a_large_batch_a_micro_batchs_loss_sees_few_sequences():
    seen = []

    class Own(tl.SFTLearner):
        def compute_loss(self, log_probs, batch):
            seen.append(len(log_probs))
            return -log_probs

    rows = [{"prompt": f"{i:03}", "completion": "xyz"[: 1 + i % 3]} for i in range(200)]
    config = tiny.training(optimizer=tiny.RECORDER, micro_batch_tokens=128)
    learner = Own(*tiny.load(), None, config)
    learner.step(rows)
    assert set(seen) == {1, 64, 200}  # The check, the micro-batches, and the metrics.
    config = tiny.training(optimizer=tiny.RECORDER, micro_batch_tokens=4096)
    whole = tl.SFTLearner(*tiny.load(), None, config)
    whole.step(rows)
    tiny.assert_close(tiny.recorded_gradient(learner), tiny.recorded_gradient(whole), 1e-4)


def test_an_estimator_sees_each_reward_functions_unweighted_scores():
    seen = {}

    @registry.register_advantage_estimator("watching")
    def watching(rewards, rewards_per_func, **_):
        seen.update(rewards=rewards, scores=rewards_per_func)
        return rewards

    def lengths(completion_ids):
        return [len(ids) if len(ids) > 2 else None for ids in completion_ids]

    def constant(completions):
        return [1.0] * len(completions)

    config = tl.AlgorithmConfig(
        advantage_estimator="watching", reward_weights=[2, -1], num_generations=3
    )
    rl_gradient(tl.RLLearner, config, [lengths, constant])
    np.testing.assert_array_equal(seen["scores"], [[3, 1], [4, 1], [np.nan, 1]] * 3)
    np.testing.assert_array_equal(seen["rewards"], [5, 7, -1] * 3)


def test_a_plain_learner_whose_config_names_gae_is_ppo():
    as_ppo = {"num_generations": 3, "num_iterations": 1, "beta": 0.0, "loss_agg_mode": "token-mean"}
    config = tl.AlgorithmConfig(advantage_estimator="gae", **as_ppo)
    metrics, gradient = rl_gradient(tl.RLLearner, config)
    ppo_metrics, ppo_gradient = rl_gradient(tl.PPOLearner, tl.PPOConfig(**as_ppo))
    tiny.assert_close(gradient, ppo_gradient, 0)
    assert metrics["critic/loss"] == ppo_metrics["critic/loss"] > 0


@dataclass(frozen=True, slots=True)
class Pairs:
    better: tl.SequenceBatch
    worse: tl.SequenceBatch
    note: list


class FromNothing(tl.RLLearner):
    def flatten(self, graph):
        ranked = sorted(graph.steps(), key=lambda step: step.total_reward)
        return [(ranked[-1], ranked[0])]

    def collate_fn(self, pairs):
        better, worse = zip(*pairs, strict=True)
        prompts = [step.context_ids for step in worse]
        responses = [step.completion.tokens for step in worse]
        by_tokens = tl.SequenceBatch.from_tokens(prompts, responses)
        return Pairs(tl.SequenceBatch.from_steps(better), by_tokens, note=[object()])

    def compute_loss(self, new_log_probs, batch, advantages):
        assert advantages is None and batch.note is None
        better = (new_log_probs["better"] - batch.better.ref_log_probs).sum(1)
        worse = (batch.worse.log_probs - batch.worse.ref_log_probs).sum(1)
        return -jax.nn.log_sigmoid(0.1 * (better - worse))


@pytest.mark.parametrize("micro_batch_tokens", [None, 40, 1])
def test_a_solver_from_nothing_has_the_gradient_of_online_dpo(micro_batch_tokens):
    config = tl.AlgorithmConfig(num_generations=3, beta=0.1)
    metrics, gradient = rl_gradient(FromNothing, config, micro_batch_tokens=micro_batch_tokens)
    _, expected = rl_gradient(tl.OnlineDPOLearner, tl.OnlineDPOConfig(num_generations=3))
    tiny.assert_close(gradient, expected, 1e-4)
    assert metrics["loss"] == pytest.approx(np.log(2), abs=1e-5)


def test_a_rollout_batch_may_name_further_sequences_of_another_number_and_width():
    @dataclass(kw_only=True)
    class WithDemonstrations(tl.RolloutBatch):
        shown: tl.SequenceBatch

    _, tokenizer = tiny.load()
    prompts = [tokenizer.encode(row["prompt"]) for row in TEXTS]
    answers = [[*tokenizer.encode(row["completion"]), tiny.END] for row in TEXTS]

    class Imitates(tl.GRPOLearner):
        def collate_fn(self, steps):
            shown = tl.SequenceBatch.from_tokens(prompts, answers)
            return WithDemonstrations.from_steps(steps, shown=shown)

        def compute_loss(self, new_log_probs, batch, advantages):
            assert new_log_probs.shape == batch.token_ids.shape == advantages.shape
            return -batch.shown.log_probs.sum() / batch.shown.response_mask.sum()

    config = tl.GRPOConfig(num_generations=3, beta=0)
    _, gradient = rl_gradient(Imitates, config, micro_batch_tokens=64)
    tiny.assert_close(gradient, sft_gradient()[1], 1e-4)


def test_a_batch_that_names_no_sequences_is_refused():
    class Mistaken(FromNothing):
        def collate_fn(self, pairs):
            return {"pairs": pairs}

    with pytest.raises(tl.UserError, match=r"collate_fn must return.*SequenceBatch"):
        rl_gradient(Mistaken, tl.AlgorithmConfig(num_generations=3))


@pytest.mark.parametrize("learner", [tl.PPOLearner, tl.DAPOLearner, tl.OnlineDPOLearner])
def test_a_built_in_algorithm_uses_no_private_name_of_the_loop(learner):
    nodes = list(ast.walk(ast.parse(inspect.getsource(learner))))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert not [name for name in defined if name[0] == "_" and hasattr(tl.RLLearner, name)]
    assert not [name for name in used - defined if name[0] == "_"]


def test_a_loss_that_is_set_as_an_attribute_is_checked_for_coupling_too():
    def centred(*args):
        learner = tl.SFTLearner(*args)
        learner.compute_loss = lambda log_probs, batch: (log_probs - log_probs.mean()) ** 2
        return learner

    tiny.assert_close(
        sft_gradient(centred, micro_batch_tokens=64)[1], sft_gradient(centred)[1], 1e-4
    )


def test_a_compiled_loss_sees_the_current_step(loaded):
    class Supervised(tl.SFTLearner):
        def compute_loss(self, log_probs, batch):
            return -log_probs, {"seen": self.steps_done}

    class Reinforced(tl.GRPOLearner):
        def compute_loss(self, new_log_probs, batch, advantages):
            return -new_log_probs, {"seen": self.steps_done}

    cluster = {"rollout_engine": tiny.Scripted(*SAMPLES)}
    config = tl.GRPOConfig(num_generations=3, beta=0)
    for learner in (
        Supervised(*loaded),
        tiny.rl_learner(loaded, Reinforced, config, cluster=cluster),
    ):
        assert [learner.step(TEXTS[:2])["seen"] for _ in range(3)] == [0, 1, 2]


def test_mask_truncated_acts_on_a_batch_that_the_user_collates(loaded):
    class Collates(tl.GRPOLearner):
        def collate_fn(self, steps):
            return tl.RolloutBatch.from_steps(steps)

    cluster = {"rollout_engine": tiny.Scripted(([70, 71], "length"), ([10, 11], "length"))}
    config = tl.GRPOConfig(num_generations=2, mask_truncated=True)
    assert "grad_norm" not in tiny.rl_learner(loaded, Collates, config, cluster=cluster).step(TEXTS)
