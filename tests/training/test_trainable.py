"""Freezing weights with `TrainingConfig.trainable`."""

import jax
import numpy as np
import pytest
from flax import nnx

import tunix_like as tl
from tests import tiny
from tests.models.test_nnx import ROWS, step_gradient
from tunix_like.cli.main import main
from tunix_like.models import _stages
from tunix_like.models.trainable import trained_names

LORA = tl.LoRAConfig(rank=2)


@pytest.mark.parametrize(
    ("trainable", "is_trained"),
    [
        (nnx.PathContains("mlp"), lambda name: ".mlp." in name),
        (
            nnx.All(nnx.PathContains(1), nnx.PathContains("q_proj")),
            lambda name: ".1.self_attn.q_p" in name,
        ),
        ("layers.1", lambda name: name.startswith("layers.1.")),
        (["norm", "layers.[0].mlp"], lambda name: name.startswith(("norm.", "layers.0.mlp."))),
        ("!embed_tokens", lambda name: name != "embed_tokens.weight"),
        (["*_proj", "!self_attn"], lambda name: ".mlp." in name),
        (["mlp", nnx.PathContains("norm")], lambda name: ".mlp." in name or name == "norm.weight"),
        ({"mlp"}, lambda name: ".mlp." in name),
        (..., lambda name: True),
    ],
)
def test_filters_and_patterns_pick_their_weights(loaded, trainable, is_trained):
    model, _ = loaded
    assert trained_names(model, trainable) == list(filter(is_trained, model.variables()))


def test_the_default_is_the_adapters_and_codes_are_never_trained():
    model, _ = tiny.load(lora=tl.LoRAConfig(rank=2, base_bits=8))
    assert all("lora_" in name for name in trained_names(model))
    assert all("lora_" in name and ".mlp." in name for name in trained_names(model, "!self_attn"))
    assert not any(name.endswith(("_proj.weight", "scales")) for name in trained_names(model, ...))


@pytest.mark.parametrize("trainable", ["mpl", ["mlp", "!atn"], nnx.LoRAParam, ["mlp", "!mlp"], []])
def test_a_choice_of_nothing_is_refused_with_some_names(loaded, trainable):
    with pytest.raises(tl.UserError, match=r"no weight.*embed_tokens\.weight"):
        tl.SFTLearner(*loaded, training_config=tiny.training(trainable=trainable))


def test_frozen_weights_get_no_gradient_and_no_backward_pass_below_the_trained(monkeypatch):
    _, whole = step_gradient(*tiny.load())
    calls = []
    backward = _stages._backward
    monkeypatch.setattr(_stages, "_backward", lambda *args: calls.append(1) or backward(*args))
    _, gradient = step_gradient(*tiny.load(), trainable="layers.1.mlp")
    tiny.assert_close(gradient, {k: v for k, v in whole.items() if k.startswith("layers.1.mlp.")})
    assert len(calls) == 3  # They are the head, the gather before it, and the last layer.


def test_frozen_weights_stay_and_have_no_optimizer_state_and_no_copy_in_the_reference(loaded):
    model, tokenizer = loaded
    before = tiny.weights(model)
    config = tiny.training(trainable="mlp", learning_rate=0.01, weight_decay=0.1)
    learner = tl.DPOLearner(model, tokenizer, training_config=config)
    learner.step([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    changed = [k for k, v in tiny.weights(model).items() if not np.array_equal(v, before[k])]
    assert changed == [name for name in before if ".mlp." in name]
    moments = [x for x in jax.tree.leaves(learner.trainer.optimizer.state) if x.ndim]
    assert sum(x.size for x in moments) == 2 * sum(before[name].size for name in changed)
    assert (
        learner.reference.model.embed_tokens.weight.get_value()
        is model.embed_tokens.weight.get_value()
    )


def test_a_run_resumes_only_with_the_same_weights_however_they_are_named(tmp_path):
    def train(steps, trainable):
        config = tiny.training(
            output_dir=tmp_path, max_steps=steps, trainable=trainable, batch_size=2
        )
        return tl.SFTLearner(*tiny.load(), training_config=config).train(ROWS)

    train(1, "layers.1.mlp")
    assert len(train(2, nnx.All(nnx.PathContains(1), nnx.PathContains("mlp")))) == 1
    with pytest.raises(tl.UserError, match="trainable picks other weights"):
        train(3, None)


def test_with_trained_base_weights_the_export_is_merged_and_an_adapter_is_refused(tmp_path):
    model, tokenizer = tiny.load(lora=LORA)
    config = tiny.training(output_dir=tmp_path, trainable=["lora_?", "norm"], learning_rate=0.01)
    tl.SFTLearner(model, tokenizer, training_config=config).train(ROWS)
    assert not (tmp_path / "adapter").exists()
    exported = tiny.weights(tiny.load(tmp_path / "model")[0])["norm.weight"]
    np.testing.assert_array_equal(exported, tiny.weights(model)["norm.weight"])
    with pytest.raises(tl.UserError, match="base were trained too"):
        tl.export(model, tokenizer, tmp_path / "alone", merge=False)


def test_an_adapter_is_refused_once_anything_has_changed_the_base(tmp_path):
    model, tokenizer = tiny.load(lora=LORA)
    model.norm.weight[...] *= 2
    with pytest.raises(tl.UserError, match="base were trained too"):
        tl.export(model, tokenizer, tmp_path, merge=False)
    model.norm.weight[...] /= 2
    assert (tl.export(model, tokenizer, tmp_path, merge=False) / "adapter_config.json").exists()


def test_a_reference_keeps_the_frozen_weights_that_another_learner_trains(loaded):
    model, _ = loaded
    full = tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=0.01))
    full.step(ROWS)
    before = tiny.weights(model)
    partial = tl.DPOLearner(*loaded, training_config=tiny.training(trainable="mlp"))
    full.step(ROWS)
    tiny.assert_close(tiny.weights(partial.reference.model), before, 0)


def test_the_flag_may_be_repeated_and_is_kept_in_the_recipe(tmp_path, folder):
    (tmp_path / "rows.txt").write_text("some text")
    flags = f"--model {folder} --data {tmp_path}/rows.txt --output_dir {tmp_path}/out --mesh.fsdp 1"
    main(["sft", *flags.split(), "--trainable", "layers.1", "--trainable", "!self_attn"])
    before = tiny.weights(tiny.load()[0])
    after = tiny.weights(tiny.load(tmp_path / "out/model")[0])
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert changed == [n for n in before if n.startswith("layers.1.") and "self_attn" not in n]
    assert "!self_attn" in (tmp_path / "out/config.yaml").read_text()
