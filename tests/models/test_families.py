import json

import jax
import numpy as np
import pytest

import tunix_like as tl
from tests import lowering, templates, tiny
from tests.agents.test_episodes import Chatty, watched
from tests.kernels.test_attention import assert_same_with_gradients, normal
from tests.learners.test_supervised import PAIRS
from tests.models import families
from tests.models.test_load_export import stored
from tunix_like.devices import sharding
from tunix_like.generate import kv_cache
from tunix_like.kernels.experts import routed
from tunix_like.models.families import common


@pytest.fixture(params=families.CONFIGS)
def family(request):
    return families.folder(request.param)


@pytest.mark.parity
def test_cached_decoding_equals_the_full_pass_with_shared_prompts_and_across_turns(family):
    loaded = tiny.load(family)
    prompts = ["ab" * 25, "c"] * 2
    completions = tl.Sampler(*loaded).generate(prompts, tl.RolloutConfig(max_tokens_to_generate=30))
    sequences = [
        loaded[1].encode(prompt) + done.tokens
        for prompt, done in zip(prompts, completions, strict=True)
    ]
    for done, expected in zip(completions, tl.log_probs(loaded[0], sequences), strict=True):
        np.testing.assert_allclose(done.log_probs, expected[-len(done.tokens) :], atol=1e-4)
    learner, _ = watched(
        loaded, tl.Episodes(Chatty, 3, 256), config=tl.GRPOConfig(num_generations=2, beta=0)
    )
    metrics = learner.step([{"prompt": "a"}])
    assert metrics["sampler_gap"] < 2e-5 and metrics["turns"] == 3


def test_load_then_export_returns_the_same_tensors(family, tmp_path):
    tiny.assert_close(
        stored(tl.export(*tiny.load(family, mesh={"fsdp": 2, "expert": 2, "tp": 2}), tmp_path)),
        stored(family),
        0,
    )


@pytest.mark.parity
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_text", "gemma4_text"])
def test_the_gradient_does_not_depend_on_the_mesh_or_on_micro_batches(name):
    def gradient(mesh, **options):
        config = tiny.training(
            optimizer=tiny.RECORDER, expert_balance=0.1 * ("moe" in name), **options
        )
        learner = tl.DPOLearner(
            *tiny.load(families.folder(name), mesh=mesh), tl.ORPOConfig(), config
        )
        learner.step(PAIRS[:3])
        return tiny.recorded_gradient(learner)

    tiny.assert_close(
        gradient({"fsdp": 2, "expert": 2, "tp": 2}, micro_batch_tokens=1),
        gradient(tiny.ONE_DEVICE),
        1e-4,
    )


@pytest.mark.parity
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_text", "gemma4_text"])
def test_ppo_runs_with_lora_in_bfloat16(name):
    loaded = tiny.load(families.folder(name), lora=tl.LoRAConfig(rank=2), compute_dtype="bfloat16")
    metrics = tiny.rl_learner(loaded, tl.PPOLearner, tl.PPOConfig(num_iterations=1)).step(
        tiny.prompts(8)
    )
    assert (
        metrics["grad_norm"] > 0
        and metrics["critic/grad_norm"] > 0
        and metrics["sampler_gap"] < 0.1
    )


def test_a_windowed_layer_keeps_only_its_window_and_a_borrowing_one_nothing():
    layers = tiny.load(families.folder("gemma4_text"))[0].spec.layers
    states = [kv_cache.empty(layer.mixer, 1, 1000, "float32") for layer in layers]
    assert [state and state.keys.shape[2:] for state in states] == [
        (24, 16),
        (1000, 32),
        None,
        None,
        None,
    ]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_routed_experts_equal_the_dense_sum_when_most_tokens_choose_one(platform, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda: platform)
    rng = np.random.default_rng(0)
    chosen = np.stack(
        [np.full(50, 3), rng.choice([-1, 0, 1, 5, 6], 50)], 1
    )  # -1 and 6 are another shard's
    inputs = normal((50, 8), (50, 2), (6, 4, 8), (6, 4, 8), (6, 8, 4))

    def dense(x, shares, gate, up, down):
        each = (jax.nn.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
        return (each * (jax.nn.one_hot(chosen, 6) * shares[..., None]).sum(1).T[..., None]).sum(0)

    with jax.default_matmul_precision("highest"):
        assert_same_with_gradients(
            lambda x, shares, *w: routed(x, chosen, shares, w, jax.nn.silu, 12), dense, inputs, 1e-3
        )


def test_the_work_of_experts_follows_the_active_ones(monkeypatch):
    def operations(experts):
        weights = tuple(np.zeros((experts, 64, 64), np.float32) for _ in range(3))
        run = jax.jit(
            lambda x, chosen, weights: routed(
                x, chosen, chosen * 1.0, weights, jax.nn.silu, experts
            )
        )
        return run.lower(
            np.zeros((1024, 64), np.float32), np.zeros((1024, 2), np.int32), weights
        ).cost_analysis()["flops"]

    monkeypatch.setattr(
        sharding, "platform", lambda: "gpu"
    )  # XLA can't count the operations of the CPU's loop
    assert operations(64) < 1.2 * operations(4)


@pytest.mark.parametrize(
    "name", [name for name in templates.MODELS if name != "Qwen3-8B"]
)  # that one has its own test
def test_every_real_config_lowers_for_a_sharded_tpu_mesh(shared, name):
    model = lowering.abstract_model(
        shared / "hf" / name, "TPU v6 lite", {"fsdp": 2, "expert": 2, "tp": 2}
    )
    assert "splash_mha_dkv" in lowering.training_step(
        model, 2**35
    ) and "cached_attention" in lowering.sampling_step(model, 2**35)


def test_an_unsupported_setting_is_refused_by_name(shared):
    config = json.loads((shared / "hf/gemma-4-E2B-it/config.json").read_text())["text_config"]
    with pytest.raises(tl.UserError, match=r"enable_moe_block=True .* Supported: False"):
        tl.registry.families["gemma4"](config | {"enable_moe_block": True})
    with pytest.raises(
        tl.UserError,
        match=r"'chunked_attention' .* Supported: 'full_attention', 'sliding_attention'",
    ):
        common.attention(config, "chunked_attention")
    with pytest.raises(
        tl.UserError, match=r"num_kv_shared_layers=33 .* layer 4 .*'full_attention'"
    ):
        tl.registry.families["gemma4"](config | {"num_kv_shared_layers": 33})
    with pytest.raises(tl.UserError, match="expert axis divides the 8 experts"):
        tiny.load(families.folder("qwen3_moe"), mesh={"expert": 3})
