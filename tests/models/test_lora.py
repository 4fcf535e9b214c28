import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import tunix_like as tl
from tests import tiny
from tunix_like.models.quantize import dequantize, quantize

SEQUENCES = [list(range(3, 40))]


def trained(lora, **options):
    loaded = tiny.load(lora=lora, **options)
    tl.SFTLearner(
        *loaded, training_config=tiny.training(learning_rate=3e-2, max_steps=3, batch_size=1)
    ).train([{"text": "hello there"}])
    return loaded


def test_a_fresh_adapter_changes_nothing_and_only_its_targets_train(loaded):
    lora = tl.LoRAConfig(rank=2, targets=["k_proj", "layers.1.mlp.up_proj"])
    np.testing.assert_allclose(
        tl.log_probs(tiny.load(lora=lora)[0], SEQUENCES),
        tl.log_probs(loaded[0], SEQUENCES),
        atol=1e-6,
    )
    before, after = tiny.weights(tiny.load(lora=lora)[0]), tiny.weights(trained(lora)[0])
    layers = ["layers.0.self_attn.k_proj", "layers.1.self_attn.k_proj", "layers.1.mlp.up_proj"]
    assert {name for name in after if (after[name] != before[name]).any()} == {
        f"{layer}.lora_{x}" for layer in layers for x in "AB"
    }
    with pytest.raises(tl.UserError, match=r"'proj' names no layer. There are: down_proj"):
        tiny.load(lora=tl.LoRAConfig(targets=["proj"]))


@pytest.mark.parametrize(
    ("bits", "mesh"), [(None, tiny.ONE_DEVICE), (8, tiny.ONE_DEVICE), (4, {"fsdp": 4, "tp": 2})]
)
@pytest.mark.parametrize("merge", [True, False])
def test_an_export_loads_back_with_the_same_log_probs(tmp_path, bits, mesh, merge):
    model, tokenizer = trained(
        tl.LoRAConfig(rank=4, alpha=3, rank_stabilized=True, base_bits=bits), mesh=mesh
    )
    again = tiny.load(tl.export(model, tokenizer, tmp_path, merge=merge))[0]
    np.testing.assert_allclose(
        tl.log_probs(again, SEQUENCES), tl.log_probs(model, SEQUENCES), atol=2e-5
    )
    assert (again.source.lora is None) == merge


@pytest.mark.parametrize(("stored", "compute"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_merged_export_leaves_untouched_tensors_as_they_were(tmp_path, stored, compute):
    source = tiny.folder(dtype=stored)
    tl.export(
        *trained(tl.LoRAConfig(rank=2, targets=["v_proj"]), path=source, compute_dtype=compute),
        tmp_path,
    )
    before, after = (
        safetensors.numpy.load_file(path / "model.safetensors") for path in (source, tmp_path)
    )
    assert before.keys() == after.keys()
    for name, value in after.items():
        assert (value.dtype.name, np.array_equal(value, before[name])) == (
            ("float32", False) if "v_proj" in name else (stored, True)
        )


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_all_roles_of_an_rl_run_share_one_base(compute):
    model, tokenizer = tiny.load(lora=tl.LoRAConfig(rank=4), compute_dtype=compute)
    learner = tiny.rl_learner((model, tokenizer), learning_rate=3e-2)
    history = [learner.step(tiny.prompts(4)) for _ in range(3)]
    assert history[0]["kl"] < 1e-4 < history[-1]["kl"] and history[-1]["sampler_gap"] < 0.02

    def base(role):
        variables = role.variables()
        return [id(variables[name].get_value()) for name in variables if ".lora_" not in name]

    assert (
        base(learner.reference.model)
        == base(learner.trainer.compute_copy())
        == base(learner.rl_cluster.rollout_model())
        == base(model)
    )


@pytest.mark.parametrize(
    ("bits", "error"), [(8, 0.007), (4, 0.093)]
)  # 0.092 is NF4's error on normal weights
def test_quantisation_error_and_size(bits, error):
    weight = np.random.default_rng(0).standard_normal((256, 512), np.float32)
    weight[0] = 0
    codes, scales = quantize(weight, bits)
    restored = dequantize(codes, scales, jnp.float32)
    assert (
        np.linalg.norm(restored - weight) / np.linalg.norm(weight) < error and not restored[0].any()
    )
    assert 8 * (codes.nbytes + scales.nbytes) / weight.size == bits + 0.5
