import jax.numpy as jnp
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tests.learners.test_rl_family import ROWS
from tests.learners.test_supervised import PAIRS
from tests.training.test_trainer import batch_with_prompts, by_token, objective_of
from tunix_like.training import loss_scale
from tunix_like.training.trainer import Trainer


def step(dtype, factor, scale=None):
    """Returns the trainer, metrics and gradient of a step on `factor` times the usual loss."""
    learner = tl.SFTLearner(
        *tiny.load(compute_dtype=dtype), training_config=tiny.training(optimizer=tiny.RECORDER)
    )
    trainer = learner.trainer
    if scale:
        trainer.loss_scale.value = scale
    objective = objective_of(lambda outputs, mask: (factor * by_token(outputs, mask)[0], {}))
    metrics = trainer.step(batch_with_prompts(), objective, 0.0)
    return trainer, metrics, tiny.recorded_gradient(learner)


def test_scaling_keeps_gradients_that_float16_would_round_away():
    expected = step("float32", 1e-6)[2]
    tiny.assert_close(step("float16", 1e-6)[2], expected, 2e-2)
    with pytest.raises(AssertionError):
        tiny.assert_close(step("float16", 1e-6, scale=1)[2], expected, 0.5)


def test_an_overflow_lowers_the_scale_and_loses_no_step():
    (_, true_metrics, expected), (_, metrics, found) = step("float32", 300), step("float16", 300)
    tiny.assert_close(found, expected, 1e-2)
    assert metrics["loss_scale"] < loss_scale.INITIAL_SCALE and metrics["skipped_steps"] == 0
    assert metrics["grad_norm"] == pytest.approx(true_metrics["grad_norm"], rel=1e-2)


def test_a_gradient_that_no_scale_mends_is_skipped_and_leaves_the_scale():
    model, _ = tiny.load(compute_dtype="float16")
    trainer = Trainer(model, tiny.training(max_skipped_steps=1), 0.0)
    objective = objective_of(lambda outputs, _: (jnp.sqrt(0 * outputs["entropy"]).sum(), {}))
    with pytest.raises(tl.UserError, match='compute_dtype="float32"'):
        trainer.step(batch_with_prompts(), objective, 0.0)
    assert trainer.loss_scale.value == loss_scale.INITIAL_SCALE


def test_the_scale_grows_and_a_resumed_run_has_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    monkeypatch.setattr(loss_scale.LossScale.__init__, "__defaults__", (4.0, 0))

    def run(name, steps):
        config = tiny.training(
            output_dir=tmp_path / name, max_steps=steps, batch_size=2, learning_rate=1e-3
        )
        learner = tl.SFTLearner(*tiny.load(compute_dtype="float16"), training_config=config)
        return [step["loss_scale"] for step in learner.train(PAIRS)], tiny.weights(learner.model)

    scales, expected = run("unbroken", 5)
    run("resumed", 3)
    later_scales, found = run("resumed", 5)
    assert scales == [4, 4, 8, 8, 16] and later_scales == scales[3:]
    tiny.assert_close(found, expected, 0)


@pytest.mark.smoke
def test_grpo_learns_in_float16():
    learner = tiny.rl_learner(
        tiny.load(compute_dtype="float16"), learning_rate=1e-2, batch_size=4, max_steps=20
    )
    history = learner.train(ROWS)
    assert history[-1]["reward"] > history[0]["reward"] + 0.2 and history[-1]["skipped_steps"] == 0


def test_an_export_has_the_digits_that_float16_lacks(tmp_path):
    folder = tiny.folder(dtype="bfloat16")
    tl.export(*tiny.load(folder, compute_dtype="float16", lora=tl.LoRAConfig(rank=2)), tmp_path)
    found, expected = (tiny.weights(tiny.load(path)[0]) for path in (tmp_path, folder))
    assert any((np.float16(value) != value).any() for value in expected.values())
    tiny.assert_close(found, expected, 0)


def test_a_family_that_overflows_float16_refuses_it():
    with pytest.raises(tl.UserError, match="overflow float16"):
        tiny.load(tiny.folder(model_type="gemma3_text"), compute_dtype="float16")
