"""A user's own NNX module, in place of a loaded model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import tunix_like as tl
from examples import own_model
from examples.own_model import Transformer
from tests import tiny

TOKENIZER = own_model.make_tokenizer()
VOCAB = len(TOKENIZER)
ROWS = [{"prompt": "ab=", "completion": "b"}, {"prompt": "abcde=", "completion": "eee"}]


class RunningMean(nnx.Module):
    """Predicts from the mean embedding so far. Its head is its embedding, by a shared reference."""

    def __init__(self, positions=None, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCAB, 8, rngs=rngs)
        self.same_embed = self.embed
        self.positions = nnx.Embed(positions, 8, rngs=rngs) if positions else None
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.gain = jnp.full(8, 5.0)

    def __call__(self, token_ids):
        x = self.embed(token_ids)
        steps = jnp.arange(token_ids.shape[1])
        if self.positions:
            x = x + self.positions(steps)
        means = (jnp.tri(len(steps)) / (steps[:, None] + 1)) @ x
        return self.same_embed.attend(self.dropout(means) * self.gain)


class WithHeadAndCache(RunningMean):
    def hidden_states(self, token_ids):
        counts = jnp.arange(1, token_ids.shape[1] + 1)[:, None]
        return self.embed(token_ids).cumsum(1) / counts * self.gain

    def logits(self, hidden_states):
        return self.embed.attend(hidden_states)

    def init_cache(self, batch_size, max_length):
        return jnp.zeros((batch_size, 8))

    def decode_step(self, token_ids, position, cache):
        cache = cache + self.embed(token_ids)
        return self.logits(cache / (position + 1) * self.gain), cache


def on_one_device(model):
    tl.shard(model, tiny.ONE_DEVICE)
    return model


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_the_examples_model_learns(method, devices):
    model = Transformer(VOCAB)
    tl.shard(model, {"fsdp": devices})
    assert own_model.accuracy(model, TOKENIZER) < 0.3
    own_model.train(method, model, TOKENIZER, max_steps=30, progress=False)
    assert own_model.accuracy(model, TOKENIZER) > 0.9
    assert len(model.blocks[0].up.kernel.get_value().sharding.device_set) == devices


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [RunningMean, WithHeadAndCache])
def test_the_gradient_is_that_of_nnx_grad_with_a_shared_weight_and_without_dropout(kind):
    plain = kind()
    plain.eval()

    def loss(model):
        total = 0
        for row in ROWS:
            ids = jnp.array([*TOKENIZER.encode(row["prompt"] + row["completion"]), 0])
            losses = optax.softmax_cross_entropy_with_integer_labels(
                model(ids[None])[0, :-1], ids[1:]
            )
            total += losses[len(row["prompt"]) - 1 :].sum()
        return total / 6

    expected = nnx.jit(nnx.grad(loss))(plain)["embed"]["embedding"].get_value()
    model = kind()
    tl.shard(model, {"fsdp": 2})
    config = tiny.training(optimizer=tiny.RECORDER)
    learner = tl.SFTLearner(model, TOKENIZER, training_config=config)
    learner.step(ROWS)
    tiny.assert_close(tiny.recorded_gradient(learner), {"embed.embedding": np.array(expected)})
    assert learner.model is model and not model.dropout.deterministic


def test_samples_are_the_same_with_a_cache_and_have_the_models_log_probs():
    prompts = ["a", "abcdef=", "a", "fe"] * 2
    config = tl.RolloutConfig(max_tokens_to_generate=6, stop_strings=["ab"], temperature=2)
    plain, cached = (
        tl.Sampler(on_one_device(kind()), TOKENIZER).generate(prompts, config)
        for kind in (RunningMean, WithHeadAndCache)
    )
    assert [c.tokens for c in plain] == [c.tokens for c in cached]
    assert {c.finish_reason for c in plain} == {"stop", "length"}
    sequences = [TOKENIZER.encode(p) + c.tokens for p, c in zip(prompts, plain, strict=True)]
    expected = tl.log_probs(on_one_device(RunningMean()), sequences, temperature=2)
    for completions in (plain, cached):
        for completion, log_probs in zip(completions, expected, strict=True):
            np.testing.assert_allclose(
                completion.log_probs, log_probs[-len(completion.tokens) :], atol=1e-5
            )


def test_a_resumed_run_equals_an_unbroken_one_and_exports_its_weights(tmp_path):
    def train(folder, steps):
        model = on_one_device(Transformer(VOCAB))
        own_model.train(
            "grpo", model, TOKENIZER, max_steps=steps, output_dir=folder, progress=False
        )
        return np.array(model.blocks[0].up.kernel[...])

    unbroken = train(None, 3)
    train(tmp_path, 2)
    np.testing.assert_array_equal(train(tmp_path, 3), unbroken)
    exported = safetensors.numpy.load_file(tmp_path / "model/model.safetensors")
    np.testing.assert_array_equal(exported["blocks.0.up.kernel"], unbroken)


def test_padding_stays_within_a_table_of_positions_and_a_longer_row_is_refused():
    learner = tl.SFTLearner(on_one_device(RunningMean(positions=12)), TOKENIZER)
    assert np.isfinite(learner.step(ROWS)["grad_norm"])
    with pytest.raises(tl.UserError, match="max_positions = 12"):
        learner.step([{"prompt": "a" * 12, "completion": "b"}])


def test_annotations_decide_the_sharding_and_other_matrices_use_fsdp():
    model = Transformer(VOCAB)
    model.blocks[0].up.kernel.set_metadata("out_sharding", (None, "tp"))
    tl.shard(model, {"fsdp": 2, "tp": 4})
    block = model.blocks[0]
    assert block.up.kernel.get_value().sharding.spec == jax.P(None, "tp")
    assert block.down.kernel.get_value().sharding.spec == jax.P("fsdp")
    assert block.down.bias.get_value().sharding.spec == jax.P()


def test_it_can_be_a_student_a_teacher_and_learn_by_kto():
    student = on_one_device(RunningMean())
    config = tiny.training(learning_rate=0.05)
    learner = tl.DistillLearner(student, TOKENIZER, None, config, teacher=RunningMean(seed=1))
    losses = [learner.step(ROWS)["loss"] for _ in range(10)]
    assert losses[-1] < losses[0] / 2
    labelled = [row | {"label": bool(i)} for i, row in enumerate(ROWS)]
    assert tl.KTOLearner(student, TOKENIZER).step(labelled)["grad_norm"] > 0


class Masked(RunningMean):
    """It has three more logits than there are tokens, and sows what it returns."""

    def __init__(self, fill, scale=1.0):
        super().__init__(positions=12)
        self.fill = fill
        self.scale = scale

    def __call__(self, token_ids):
        logits = self.scale * super().__call__(token_ids)
        self.seen = nnx.Intermediate((logits,))  # This is what `sow` leaves.
        return jnp.pad(logits, [(0, 0), (0, 0), (0, 3)], constant_values=self.fill)


def test_a_mask_of_minus_infinity_trains_as_a_finite_one_does():
    def metrics(fill):
        model = on_one_device(Masked(fill))
        model(jnp.zeros((1, 2), int))
        learner = tl.GRPOLearner(
            tl.RLCluster(model, TOKENIZER),
            reward_fns=lambda completions: [float(text.count("a")) for text in completions],
            rollout_config=tl.RolloutConfig(max_tokens_to_generate=3),
        )
        results = learner.step(ROWS[:1])
        return [results["entropy"], results["grad_norm"]]

    finite = metrics(-500.0)
    assert min(finite) > 0
    np.testing.assert_allclose(metrics(-jnp.inf), finite, rtol=1e-5)


def test_a_run_does_not_resume_with_another_attribute_but_does_in_another_mode(tmp_path):
    def train(model, steps):
        config = tiny.training(output_dir=tmp_path, max_steps=steps)
        tl.SFTLearner(on_one_device(model), TOKENIZER, training_config=config).train(ROWS)

    train(Masked(-500.0), 1)
    with pytest.raises(tl.UserError, match="scale"):
        train(Masked(-500.0, scale=9.0), 2)
    evaluating = Masked(-500.0)
    evaluating.eval()
    train(evaluating, 2)


def test_a_layer_that_is_replaced_under_a_learner_is_refused():
    model = on_one_device(RunningMean(positions=12))
    learner = tl.SFTLearner(model, TOKENIZER)
    model.positions = nnx.Embed(12, 8, rngs=nnx.Rngs(1))
    with pytest.raises(tl.UserError, match=r"new weight, positions\.embedding"):
        learner.step(ROWS)


class LooksAhead(RunningMean):
    def __call__(self, token_ids):
        x = self.embed(token_ids)
        return self.embed.attend(x + x.mean(1, keepdims=True))


class SeesTheNextToken(RunningMean):
    def __init__(self, **options):
        super().__init__()
        self.conv = nnx.Conv(8, 8, 3, rngs=nnx.Rngs(1), **options)

    def __call__(self, token_ids):
        x = self.embed(token_ids)
        return self.embed.attend(x + self.conv(x))


class WillLearnToSeeTheNextToken(SeesTheNextToken):
    def __init__(self):
        super().__init__(kernel_init=nnx.initializers.zeros)


class LooksAheadBehindAMask(LooksAhead):
    def __call__(self, token_ids):
        return super().__call__(token_ids).at[..., -1].set(-jnp.inf)


class GivesTheLastLogits(RunningMean):
    def __call__(self, token_ids):
        return super().__call__(token_ids)[:, -1]


class NeedsAMask(RunningMean):
    def __call__(self, token_ids, mask):
        return super().__call__(token_ids)


class HasAnotherHead(WithHeadAndCache):
    def hidden_states(self, token_ids):
        return 2 * super().hidden_states(token_ids)


class ForgetsItsCache(WithHeadAndCache):
    def decode_step(self, token_ids, position, cache):
        return super().decode_step(token_ids, position, 0 * cache)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (LooksAhead, "not causal"),
        (SeesTheNextToken, "not causal"),
        (WillLearnToSeeTheNextToken, "not causal"),
        (LooksAheadBehindAMask, "not causal"),
        (GivesTheLastLogits, r"\[batch, length, vocabulary\]"),
        (NeedsAMask, "failed on integers.*mask"),
        (HasAnotherHead, "must equal"),
        (ForgetsItsCache, "decode_step must give"),
        (dict, "must come from tl.load"),
    ],
)
def test_a_module_that_is_no_causal_language_model_is_refused(kind, message):
    model = kind()
    with pytest.raises(tl.UserError, match=message):
        tl.SFTLearner(model if kind is dict else on_one_device(model), TOKENIZER)


def test_what_needs_a_scalar_head_or_a_second_model_says_so():
    model = on_one_device(RunningMean())
    with pytest.raises(tl.UserError, match="scalar head"):
        tl.RewardLearner(model, TOKENIZER)
    with pytest.raises(tl.UserError, match="scalar head"):
        tl.PPOLearner(tl.RLCluster(model, TOKENIZER), reward_fns=tiny.share_of_letters)
    with pytest.raises(tl.UserError, match="the very model"):
        tl.DPOLearner(model, TOKENIZER, reference=model)
