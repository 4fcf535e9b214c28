import jax
import numpy as np
import pytest

import tunix_like as tl
from tests import lowering, tiny
from tunix_like.devices import memory, sharding
from tunix_like.generate import capacity
from tunix_like.kernels import cudnn
from tunix_like.training import budget


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite"])
def test_qwen3_8b_lowers_sharded_for_a_tpu_with_its_kernels(shared, kind):
    model = lowering.abstract_model(shared / "hf/Qwen3-8B", kind, "tpu", {"fsdp": 4, "tp": 2})
    training, sampling = lowering.training_step(model), lowering.sampling_step(model)
    assert all(f"splash_mha_{part}" in training for part in ("fwd", "dq", "dkv")) and "tpu_custom_call" in training
    assert "splash_mha_fwd" in sampling and 'kernel_name = "cached_attention"' in sampling


def test_the_plain_setting_leaves_the_kernels_out(folder):
    model = lowering.abstract_model(folder, "TPU v6 lite", "tpu", {"fsdp": 4, "tp": 2}, attention="plain")
    assert "tpu_custom_call" not in lowering.training_step(model) + lowering.sampling_step(model)


@pytest.mark.smoke
@pytest.mark.parametrize("sizes", [tiny.ONE_DEVICE, {"fsdp": 4, "tp": 2}])
def test_a_gpu_gets_cudnn_in_training_and_in_decoding(folder, monkeypatch, sizes):
    monkeypatch.setattr(cudnn, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn.fused, "check_is_flash_attention", lambda *args, **kwargs: None)
    monkeypatch.setattr(sharding, "platform", lambda mesh=None: "gpu")
    model = lowering.abstract_model(folder, None, "gpu", sizes)
    training, sampling = lowering.training_step(model), lowering.sampling_step(model)
    marker = "CustomSPMDPartitioning" if sizes == tiny.ONE_DEVICE and "__cudnn$fmha" not in training else "__cudnn$fmha"
    assert training.count(marker) == 2 and sampling.count(marker) == 1 + 2 * len(model.layers)


def test_the_grpo_workload_is_planned_within_16_gib(shared):
    model = lowering.abstract_model(shared / "hf/Qwen3-0.6B", "NVIDIA H100", "gpu", tiny.ONE_DEVICE)
    count = sum(x.size for x in jax.tree.leaves(model))
    spare = int(memory.USABLE_SHARE * 16 * 2**30) - count * (4 + 8 + 2 + 2)  # weights, moments, cast and reference
    sizes = capacity.choose(model, [(256, 8)] * 32, tl.RolloutConfig(), spare)
    allowed = budget.choose(model, tl.TrainingConfig(), spare - 4 * count, np.full(256, 512), training=True)
    assert 32 <= sizes.slots < 256 and allowed.recompute and allowed.limit >= 256 + 8 * 256


def test_a_job_that_cannot_fit_says_what_needs_how_much(loaded, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda mesh: 1000)
    with pytest.raises(tl.UserError, match=r"GiB for optimizer state, .* for gradients, but has .* Use LoRA"):
        tiny.rl_learner(loaded).train(tiny.prompts(1))
    with pytest.raises(tl.UserError, match=r"GiB for the weights.*quantised base"):
        tiny.load()


def test_a_kernels_failure_names_the_setting():
    with pytest.raises(tl.UserError, match="--attention plain"), sharding.using(sharding.make_mesh()):
        raise jax.errors.JaxRuntimeError("INTERNAL: Mosaic failed to compile TPU kernel")
