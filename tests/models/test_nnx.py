"""The loaded model as an ordinary Flax NNX module."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tunix_like as tl
from tests import tiny
from tests.models import families, logits_oracle
from tests.models.logits_oracle import POSITIONS, TOKEN_IDS
from tunix_like.models.variables import Constant, named_variables

MESH = {"fsdp": 2, "tp": 2}
# They share a prefix, differ in length, and pass the sliding windows.
ROWS = [
    {"prompt": "the same start, which is long: ", "completion": completion}
    for completion in ("one", "and a longer one")
]


def plain_sft_loss(model, tokenizer):
    """Returns the loss of `ROWS`, as a user would write it, as a function of the model."""
    ids = np.zeros((len(ROWS), 50), np.int32)
    mask = np.zeros(ids.shape, bool)
    for i, row in enumerate(ROWS):
        tokens = [*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id]
        ids[i, : len(tokens)] = tokens
        mask[i, len(row["prompt"]) : len(tokens)] = True

    def loss(model):
        logits = model(ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        return (losses * mask[:, 1:]).sum() / mask.sum()

    return loss


def by_name(state):
    return {name: np.array(leaf.get_value()) for name, leaf in named_variables(state).items()}


def step_gradient(model, tokenizer, **options):
    config = tiny.training(optimizer=tiny.RECORDER, **options)
    learner = tl.SFTLearner(model, tokenizer, training_config=config)
    loss = learner.step(ROWS)["loss"]
    return loss, tiny.recorded_gradient(learner)


@pytest.mark.parametrize("family", families.CONFIGS)
def test_a_call_gives_transformers_logits(family):
    model, _ = tiny.load(families.folder(family))
    logits = model(TOKEN_IDS)
    assert logits.dtype == jnp.float32 and logits.shape == (*TOKEN_IDS.shape, model.vocab_size)
    np.testing.assert_allclose(logits[:, POSITIONS], np.load(logits_oracle.FILE)[family], atol=1e-4)


@pytest.mark.parity
@pytest.mark.parametrize("family", families.CONFIGS)
def test_the_stored_logits_are_those_of_the_installed_transformers(family):
    stored = np.load(logits_oracle.FILE)[family]
    np.testing.assert_allclose(logits_oracle.from_transformers(family), stored, atol=1e-5)


@pytest.mark.parametrize("family", families.CONFIGS)
def test_the_training_step_has_the_gradient_that_nnx_grad_gives(family):
    model, tokenizer = tiny.load(families.folder(family))
    expected_loss, expected = nnx.jit(nnx.value_and_grad(plain_sft_loss(model, tokenizer)))(model)
    loss, gradient = step_gradient(model, tokenizer)
    assert loss == pytest.approx(float(expected_loss), abs=1e-5)
    tiny.assert_close(gradient, by_name(expected), 1e-4)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text", "gemma4_text"])
def test_cached_decoding_equals_a_call_with_a_window_a_recurrence_or_a_shared_cache(family):
    model, tokenizer = tiny.load(families.folder(family))
    prompts = ["ab" * 13, "c"] * 2
    config = tl.RolloutConfig(max_tokens_to_generate=15)
    completions = tl.Sampler(model, tokenizer).generate(prompts, config)
    assert max(len(completion.tokens) for completion in completions[::2]) == 15
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = np.zeros_like(TOKEN_IDS)  # The program of the test above serves for this shape.
        end = len(prompt) + len(completion.tokens)
        ids[0, :end] = tokenizer.encode(prompt) + completion.tokens
        log_probs = np.array(jax.nn.log_softmax(model(ids)[0]))
        expected = log_probs[np.arange(len(prompt) - 1, end - 1), completion.tokens]
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)


@pytest.mark.smoke
def test_on_a_mesh_it_splits_merges_and_says_how_it_is_sharded():
    model, _ = tiny.load(mesh=MESH, lora=tl.LoRAConfig(rank=2, base_bits=8))
    graphdef, adapters, params, constants = nnx.split(model, nnx.LoRAParam, nnx.Param, Constant)
    assert {name.rpartition(".")[2] for name in by_name(adapters)} == {"lora_A", "lora_B"}
    assert {str(value.dtype) for value in by_name(params).values()} == {"float32"}
    assert by_name(constants)["layers.0.mlp.up_proj.weight"].dtype == np.int8

    specs = named_variables(nnx.get_partition_spec(nnx.state(model)))
    assert specs["layers.0.mlp.up_proj.weight"].get_value() == jax.P("tp", "fsdp")
    for name, variable in model.variables().items():
        assert specs[name].get_value() == variable.get_value().sharding.spec, name

    @jax.jit
    def hidden_states(*states):
        return nnx.merge(graphdef, *states).hidden_states(TOKEN_IDS[:1, :7])

    hidden = hidden_states(adapters, params, constants)
    tl.shard(model, tiny.ONE_DEVICE)
    assert nnx.get_partition_spec(model.embed_tokens.weight).get_value() == jax.P()
    np.testing.assert_allclose(hidden, model.hidden_states(TOKEN_IDS)[:1, :7], atol=1e-5)


def test_it_displays_without_its_tokenizer(loaded, capsys):
    nnx.display(loaded[0])
    shown = capsys.readouterr().out
    assert "q_proj" in shown and "im_start" not in shown


@pytest.mark.smoke
def test_a_loop_of_plain_nnx_trains_it_and_a_learner_sees_the_result():
    model, tokenizer = tiny.load(mesh=MESH)
    optimizer = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.Param)
    loss = plain_sft_loss(model, tokenizer)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    losses = [float(step(model, optimizer)) for _ in range(10)]
    assert losses[-1] < losses[0] / 2
    assert tl.SFTLearner(model, tokenizer).evaluate(ROWS)["loss"] == pytest.approx(
        float(step(model, optimizer)), abs=1e-4
    )


def test_a_clone_from_before_training_keeps_its_weights(loaded):
    model, tokenizer = loaded
    clone = nnx.clone(model)
    before = tiny.weights(model)
    tl.SFTLearner(model, tokenizer, training_config=tiny.training(learning_rate=0.1)).step(ROWS)
    tiny.assert_close(tiny.weights(clone), before, 0)
    assert not np.array_equal(tiny.weights(model)["norm.weight"], before["norm.weight"])


def test_a_snapshot_stays_whole_after_training_goes_back_to_it(loaded):
    model, _ = loaded
    learner = tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=0.1))
    learner.step(ROWS)
    best = jax.tree.map(jnp.copy, model)
    weights = tiny.weights(best)
    loss = learner.step(ROWS)["loss"]
    nnx.update(model, nnx.state(best))
    assert learner.step(ROWS)["loss"] == loss
    tiny.assert_close(tiny.weights(best), weights, 0)


def test_bad_token_ids_are_refused_or_give_nan_from_there_on(loaded):
    model, _ = loaded
    with pytest.raises(tl.UserError, match=r"shape \[batch, length\]"):
        model([1, 2, 3])
    ids = TOKEN_IDS.copy()
    ids[0, 5] = model.vocab_size
    is_nan = np.isnan(model(ids)).any(-1)
    assert is_nan[0].tolist() == [False] * 5 + [True] * 36 and not is_nan[1].any()
