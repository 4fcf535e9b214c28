import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.batching.sequences import Sequences
from tunix_like.devices import arrays
from tunix_like.models import _stages
from tunix_like.models.variables import ungroup
from tunix_like.objectives import reduce
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.shapes import pad
from tunix_like.training import passes
from tunix_like.training.objective import LossBatch, Objective
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy
from tunix_like.training.trainer import Trainer


def groups_with_prompts():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(tiny.TOKENS, size=size).tolist() for size in (5, 17, 30)]
    rows = [
        (prompt, rng.integers(tiny.TOKENS, size=rng.integers(1, 20)).tolist())
        for prompt in prompts
        for _ in range(4)
    ]
    mask = pad([[False] * len(prompt) + [True] * len(answer) for prompt, answer in rows], bool)
    return Sequences(
        pad([prompt + answer for prompt, answer in rows], np.int32), mask, np.arange(12) // 4
    )


def by_token(outputs, mask):
    return -(outputs["log_probs"] + 0.1 * outputs["entropy"]), {}


def coupling_rows(outputs, mask):
    return jnp.var(reduce.sequence_sums(outputs["log_probs"], mask)), {}


def token_mean_weights(shape, mask):
    """Averages a loss for each token over the mask, and takes a scalar as it is."""
    return mask * reduce.token_weights(mask)[:, None] if shape else np.ones(shape)


def objective_of(loss, temperature=1.0):
    return Objective(LogProbsAndEntropy(temperature), loss, token_mean_weights)


def batch_with_prompts():
    sequences = groups_with_prompts()
    return LossBatch(sequences, sequences.mask)


def plan_of(trainer, sequences):
    return trainer.planner.plan(trainer.compute_copy(), sequences)


def gradient(loss, mesh=tiny.ONE_DEVICE, repeats=1, dtype="float32", attention="fused", **options):
    model, _ = tiny.load(mesh=mesh, compute_dtype=dtype, attention=attention)
    trainer = Trainer(model, tiny.training(**options), 0.0)
    trainer.start()
    batch = batch_with_prompts()
    objective = objective_of(loss, temperature=0.8)
    plan = plan_of(trainer, batch.sequences)
    for _ in range(repeats):
        grads, metrics = trainer.gradients(trainer.compute_copy(), plan, batch, objective)
    named = jax.tree.map(np.array, ungroup(grads))
    return named | {"loss": metrics["loss"]}, len(plan.micro_batches)


@functools.cache
def uncut_gradient(loss):
    return gradient(loss)


@pytest.mark.parametrize("loss", [by_token, coupling_rows])
@pytest.mark.parametrize(
    ("options", "micro_batches"),
    [
        pytest.param(
            {"micro_batch_tokens": 80}, 3, id="several micro-batches", marks=pytest.mark.smoke
        ),
        pytest.param({"micro_batch_tokens": 80, "repeats": 2}, 3, id="a later step"),
        pytest.param({"micro_batch_tokens": 1}, 12, id="no shared prompts"),
        pytest.param({"recompute": True}, 1, id="recomputed"),
        pytest.param({"mesh": {"fsdp": 8}}, 1, id="fsdp"),
        pytest.param(
            {"mesh": {"data": 2, "fsdp": 2, "tp": 2}, "micro_batch_tokens": 1},
            3,
            id="all axes",
            marks=pytest.mark.smoke,
        ),
        pytest.param({"attention": "plain"}, 1, id="in a view, as on accelerators"),
        pytest.param(
            {"attention": "plain", "mesh": {"data": 2, "fsdp": 2, "tp": 2}},
            1,
            id="in a sharded view",
        ),
        pytest.param({"mesh": {"tp": 8}}, 1, id="more tensor shards than heads"),
    ],
)
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(loss, options, micro_batches):
    (whole, one), (cut, count) = uncut_gradient(loss), gradient(loss, **options)
    assert (one, count) == (1, micro_batches)
    tiny.assert_close(cut, whole)


def test_bfloat16_compute_gives_nearly_the_same_float32_gradient():
    narrow = gradient(by_token, dtype="bfloat16")[0]
    assert narrow["layers.0.mlp.up_proj.weight"].dtype == np.float32
    tiny.assert_close(narrow, uncut_gradient(by_token)[0], 0.05)


def test_the_mean_is_over_the_whole_batch_and_not_over_micro_batches(loaded):
    sequences = Sequences(
        np.array([[5, 6, 0, 0], [7, 8, 9, 10]]),
        np.array([[0, 1, 0, 0], [0, 1, 1, 1]], bool),
        np.arange(2),
    )
    trainer = Trainer(loaded[0], tiny.training(micro_batch_tokens=1), 0.0)

    def loss(outputs, inputs):
        return 0 * outputs["log_probs"] + inputs["losses"][:, None], {}

    def weights(shape, inputs):
        return token_mean_weights(shape, inputs["mask"])

    batch = LossBatch(sequences, {"mask": sequences.mask, "losses": np.array([4, 1])})
    assert len(plan_of(trainer, sequences).micro_batches) == 2
    assert trainer.step(batch, Objective(LogProbs(), loss, weights), 0.0)["loss"] == 1.75


def steps(trainer, loss, count):
    batch = batch_with_prompts()
    objective = objective_of(loss)
    return [trainer.step(batch, objective, 1e-3) for _ in range(count)]


def test_small_updates_add_up_in_a_bfloat16_run():
    model, _ = tiny.load(tiny.folder(dtype="bfloat16"), compute_dtype="bfloat16")
    before = tiny.weights(model)
    nudge = optax.stateless(
        lambda grads, params: jax.tree.map(lambda g: jnp.full_like(g, -1e-5), grads)
    )
    steps(Trainer(model, tiny.training(optimizer=nudge), 0.0), by_token, 100)
    for name, value in tiny.weights(model).items():
        np.testing.assert_allclose(value - np.float32(before[name]), -1e-3, rtol=0.01)


def test_the_default_optimizer_is_optax_adamw_after_clipping():
    ours, theirs = tiny.load()[0], tiny.load()[0]
    rule = optax.adamw(
        1e-3, weight_decay=0.5, mask=lambda params: jax.tree.map(lambda w: w.ndim > 1, params)
    )
    steps(Trainer(ours, tiny.training(weight_decay=0.5, max_grad_norm=0.1), 0.0), by_token, 3)
    steps(
        Trainer(
            theirs,
            tiny.training(optimizer=optax.chain(optax.clip_by_global_norm(0.1), rule)),
            0.0,
        ),
        by_token,
        3,
    )
    tiny.assert_close(tiny.weights(ours), tiny.weights(theirs))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 4 / 3, 2 / 3]),
        ("cosine", [1, 2, 2, 1.5, 0.5]),
    ],
)
def test_schedules(schedule, rates):
    settings = ResolvedSettings.of(tiny.training(schedule=schedule, warmup_steps=2), {})
    found = [2 * settings.rate_factor(step, 5) for step in range(5)]
    assert found == pytest.approx(rates)


def test_a_gradient_that_is_not_finite_is_skipped_and_then_stops_the_run(loaded):
    before, trainer = (
        tiny.weights(loaded[0]),
        Trainer(loaded[0], tiny.training(max_skipped_steps=3), 0.0),
    )

    def broken(outputs, mask):
        return jnp.sqrt(outputs["log_probs"]).sum(), {}

    assert [metrics["skipped_steps"] for metrics in steps(trainer, broken, 2)] == [1, 2]
    tiny.assert_close(tiny.weights(loaded[0]), before, 0)
    steps(trainer, by_token, 1)
    assert steps(trainer, broken, 2)[-1]["skipped_steps"] == 4
    with pytest.raises(tl.UserError, match="not finite in 3 updates in a row"):
        steps(trainer, broken, 1)
    assert all(np.isfinite(value).all() for value in tiny.weights(loaded[0]).values())


def test_optimizer_state_is_sharded_like_the_weights_and_old_weights_are_donated():
    model, _ = tiny.load(mesh={"fsdp": 4, "tp": 2})
    trainer = Trainer(model, tiny.training(), 0.0)
    trainer.start()  # It copies the weights that the model came with.
    old = model.variables()["layers.0.mlp.up_proj.weight"].get_value()
    steps(trainer, by_token, 1)
    assert old.is_deleted()
    matrices = [x for x in jax.tree.leaves((trainer.optimizer.state, model)) if x.ndim == 2]
    assert matrices and all(8 * x.addressable_shards[0].data.size == x.size for x in matrices)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tape_keeps_no_copy_of_a_weight_and_little_when_recomputing(dtype, monkeypatch):
    loaded_model, _ = tiny.load(tiny.folder(hidden_size=40), compute_dtype=dtype)
    trainer = Trainer(loaded_model, tiny.training(), 0.0)
    trainer.start()
    model = trainer.compute_copy()
    micro = plan_of(trainer, groups_with_prompts()).micro_batches[0]
    trained = {name: variable.get_value() for name, variable in model.variables().items()}
    kept = {False: [], True: []}  # What the stages save, apart from their own inputs.
    forward = _stages._forward

    def recording(structure, differentiated, recompute, leaves):
        result, saved = forward(structure, differentiated, recompute, leaves)
        kept[recompute] += jax.tree.leaves(saved)
        return result, saved

    monkeypatch.setattr(_stages, "_forward", recording)
    for recompute in kept:
        tape = _stages.Tape(trained, {}, recompute)
        with jax.set_mesh(model.mesh):
            passes.forward(model, arrays.put(micro, model.mesh), LogProbs(), tape)
    assert not {x.shape for x in kept[False]} & {
        w.shape for w in jax.tree.leaves(model) if w.ndim == 2
    }
    assert sum(x.size for x in kept[True]) < 0.001 * sum(x.size for x in kept[False])


def test_less_memory_means_smaller_micro_batches_then_recomputation_then_an_error(loaded):
    def plan(spare_bytes):
        trainer = Trainer(loaded[0], tiny.training(), 0.0)
        trainer.planner.spare_bytes = spare_bytes
        made = plan_of(trainer, groups_with_prompts())
        return len(made.micro_batches) > 1, made.recompute

    assert [plan(10**9), plan(2 * 10**6)] == [(False, False), (True, True)]
    with pytest.raises(tl.UserError, match="tokens needs"):
        plan(10**5)
