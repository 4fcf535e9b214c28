import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.models.dropout import Dropout, token_seeds

ROWS = [{"text": f"{i} and then {'ab' * i}"} for i in range(4, 8)]
TARGETS = ["down_proj", "lm_head"]


def load(dropout, **options):
    """The adapters are not zero, so their dropout shows in the outputs."""
    lora = tl.LoRAConfig(rank=2, targets=TARGETS, dropout=dropout)
    model, tokenizer = tiny.load(lora=lora, **options)
    for name, variable in model.variables().items():
        if name.endswith("lora_B"):
            value = variable.get_value()
            variable.set_value(value + np.random.default_rng(0).normal(0, 0.2, value.shape))
    return model, tokenizer


def sft(loaded, **options):
    return tl.SFTLearner(*loaded, training_config=tiny.training(**options))


def gradient(loaded, **options):
    learner = sft(loaded, optimizer=tiny.RECORDER, **options)
    learner.step(ROWS)
    return tiny.recorded_gradient(learner)


def test_masks_drop_their_share_keep_the_mean_and_are_independent():
    def dropped(seed=0, salt=1, token=5, shift=0):
        seeds = token_seeds(np.uint32(seed), jnp.full(500, token), jnp.arange(500) + shift)
        return np.asarray(Dropout(seeds, np.uint32(salt), 0.25)(jnp.ones((500, 200))))

    usual = dropped()
    np.testing.assert_allclose(np.unique(usual), [0, 4 / 3])
    assert usual.mean() == pytest.approx(1, abs=0.01)
    others = [dropped(seed=1), dropped(salt=2), dropped(token=6), dropped(shift=1)]
    for other in [*others, np.roll(usual, 1, axis=1)]:
        assert abs(np.corrcoef(usual.ravel(), other.ravel())[0, 1]) < 0.015


def test_the_masks_follow_the_seed_and_not_the_cut_the_mesh_or_recomputation():
    usual = gradient(load(0.5))
    loaded = load(0.5, mesh={"fsdp": 2})
    tiny.assert_close(gradient(loaded, micro_batch_tokens=32, recompute=True), usual, 1e-4)
    for other in (gradient(load(0.5), seed=1), gradient(load(0))):
        for name, value in usual.items():
            assert np.linalg.norm(other[name] - value) > 0.1 * np.linalg.norm(value), name


def test_evaluation_has_none_and_each_update_draws_anew():
    learner = sft(load(0.5), optimizer=tiny.RECORDER)
    assert learner.evaluate(ROWS) == sft(load(0)).evaluate(ROWS)
    assert learner.step(ROWS)["grad_norm"] != learner.step(ROWS)["grad_norm"]


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    options = {"batch_size": 4, "learning_rate": 1e-2, "schedule": "constant", "warmup_steps": 0}
    unbroken = load(0.5)
    sft(unbroken, max_steps=2, **options).train(ROWS)
    for steps in (1, 2):
        resumed = load(0.5)
        sft(resumed, max_steps=steps, output_dir=str(tmp_path), **options).train(ROWS)
    tiny.assert_close(tiny.weights(resumed[0]), tiny.weights(unbroken[0]), 0)
    assert tiny.load(tmp_path / "adapter")[0].source.lora.dropout == 0.5


def test_a_run_from_before_dropout_goes_on_without_it(capsys):
    learner = sft(load(0.5), optimizer=tiny.RECORDER)
    state = learner.trainer.state()
    del state["attempts"]
    learner.trainer.restore(learner.trainer.arrays(), state)
    learner.step(ROWS)
    tiny.assert_close(tiny.recorded_gradient(learner), gradient(load(0)), 0)
    assert "goes on without" in capsys.readouterr().err


def test_in_rl_only_the_gradient_has_dropout():
    def step(dropout):
        learner = tiny.rl_learner(load(dropout), config=tl.GRPOConfig(beta=0.1, num_generations=4))
        return learner.step(tiny.prompts(2))

    with_dropout, without = step(0.5), step(0)
    assert with_dropout["sampler_gap"] < 1e-5 and with_dropout["kl"] < 1e-9
    assert with_dropout["entropy"] == pytest.approx(without["entropy"], rel=1e-6)
    assert with_dropout["grad_norm"] != pytest.approx(without["grad_norm"], rel=0.01)
