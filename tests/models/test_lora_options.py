"""DoRA, adapted and saved tables, and adapters from elsewhere. PEFT itself is in `make parity`."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import tunix_like as tl
from tests import tiny
from tunix_like.cli import loading
from tunix_like.cli.main import parse
from tunix_like.generate import programs
from tunix_like.models import low_rank
from tunix_like.models.hf.folder import read_json

SEQUENCES = [list(range(40))]
EVERYTHING = tl.LoRAConfig(
    rank=2,
    targets=["k_proj", "embed_tokens", "lm_head"],
    use_dora=True,
    dropout=0.1,
    rank_pattern={"lm_head": 3},
    modules_to_save=["norm", "mlp"],
    base_bits=8,
)


def log_probs(model):
    return tl.log_probs(model, SEQUENCES)[0]


def test_dora_norms_are_those_of_the_summed_matrix():
    rng = np.random.default_rng(0)
    weight, down, up = (rng.standard_normal(s, np.float32) for s in [(7, 5), (2, 5), (7, 2)])
    expected = np.linalg.norm(weight + 3 * up @ down, axis=1)
    np.testing.assert_allclose(low_rank._row_norms(weight, down, up, 3), expected, rtol=1e-5)


def test_all_options_at_once_train_sample_and_export(tmp_path, monkeypatch):
    mesh = {"fsdp": 2, "tp": 2}
    loaded = model, tokenizer = tiny.load(tiny.base_folder(), lora=EVERYTHING, mesh=mesh)
    before = log_probs(model)
    np.testing.assert_allclose(before, log_probs(tiny.load(tiny.base_folder())[0]), atol=0.02)

    learner = tl.DPOLearner(*loaded, training_config=tiny.training(learning_rate=1e-2))
    pair = {"prompt": [{"role": "user", "content": "Hi"}], "chosen": "Yes", "rejected": "No"}
    assert learner.step([pair])["loss"] == pytest.approx(np.log(2), abs=1e-5)
    learner.step([pair])
    trained = log_probs(model)
    assert np.abs(trained - before).max() > 0.1
    np.testing.assert_allclose(log_probs(learner.reference.model), before, atol=1e-5)

    for merge in (True, False):
        again, _ = tiny.load(tl.export(*loaded, tmp_path / str(merge), merge=merge), mesh=mesh)
        np.testing.assert_allclose(log_probs(again), trained, atol=1e-4)
    assert read_json(tmp_path / "True/config.json")["tie_word_embeddings"] is False

    def decode_without_norms(*arguments, decode=programs.decode):
        with monkeypatch.context() as patch:
            patch.delattr(low_rank, "_row_norms")
            return decode(*arguments)

    monkeypatch.setattr(programs, "decode", decode_without_norms)
    (sample,) = tl.Sampler(*loaded).generate(["Hi"], tl.RolloutConfig(max_tokens_to_generate=8))
    expected = tl.log_probs(model, [tokenizer.encode("Hi") + sample.tokens])[0][1:]
    assert len(sample.tokens) == 8
    np.testing.assert_allclose(sample.log_probs, expected, atol=1e-4)


def test_a_token_that_is_added_under_dora_gets_the_mean_logit():
    lora = tl.LoRAConfig(rank=2, targets=["lm_head"], use_dora=True)
    model, tokenizer = tiny.load(tiny.folder(vocab_size=tiny.TOKENS), lora=lora)
    tokenizer.add_tokens(["<new>"])
    tl.Sampler(model, tokenizer)
    logits = np.asarray(model.logits(np.ones((1, 32), np.float32)))[0]
    assert logits[tiny.TOKENS] == pytest.approx(logits[: tiny.TOKENS].mean(), abs=1e-5)


@pytest.mark.dry_run
def test_a_dry_run_plans_all_options_at_once():
    with tl.dry_run("a100:2"):
        base = tiny.folder(vocab_size=tiny.TOKENS, num_hidden_layers=1)
        lora = dataclasses.replace(EVERYTHING, modules_to_save=["norm"], base_bits=None)
        model, tokenizer = tl.load(base, lora=lora, added_tokens=["<new>"])
        learner = tl.SFTLearner(model, tokenizer, training_config=tiny.training(max_steps=1))
        assert learner.train([{"text": "a<new>"}]) == []
    assert model.embed_tokens.weight.get_value().shape == (tiny.TOKENS + 1, 32)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dropout": 1}, r"dropout must be in \[0, 1\)"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"rank_pattern": {"k_proj": 0}}, "numbers above 0"),
        ({"alpha_pattern": {"proj": 2}}, "'proj' in alpha_pattern decides for no targeted layer"),
        ({"modules_to_save": ["head"]}, "'head' names no layer. There are: .*lm_head"),
        ({"targets": ["lm_head"], "use_dora": True, "ensure_weight_tying": True}, "can't share"),
    ],
)
def test_settings_that_cannot_act_are_refused(fields, message):
    with pytest.raises(tl.UserError, match=message):
        tiny.load(lora=tl.LoRAConfig(**fields))


@pytest.fixture
def adapter(tmp_path):
    """Its base is a folder of its own, beside it."""
    base = shutil.copytree(tiny.folder(), tmp_path / "base")
    loaded = tiny.load(base, lora=tl.LoRAConfig(rank=2, seed=7))
    return tl.export(*loaded, tmp_path / "adapter", merge=False)


def test_settings_that_decide_nothing_leave_the_job_as_it_was(adapter):
    expected = tiny.load(adapter)[0].source.lora
    idle = {"ensure_weight_tying": True, "modules_to_save": ["absent"], "rank_pattern": {"x": 1}}
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(read_json(path) | idle))
    assert tiny.load(adapter)[0].source.lora == expected


def test_another_base_stands_in_for_one_that_is_quantised_or_gone(adapter, folder, tmp_path):
    expected = tiny.weights(tiny.load(adapter)[0])
    config = tmp_path / "base/config.json"
    quantised = {"quantization_config": {"quant_method": "bitsandbytes"}}
    config.write_text(json.dumps(read_json(config) | quantised))
    with pytest.raises(tl.UserError, match=r"quantised.*--base_model"):
        tiny.load(adapter)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(tl.UserError, match=r"no model folder.*--base_model"):
        tiny.load(adapter)

    flags = ["--model", str(adapter), "--base_model", str(folder), "--output_dir", "unused"]
    loaded = loading.load_model(parse(["export", *flags]))
    tiny.assert_close(tiny.weights(loaded[0]), expected, 0)
    again = tl.export(*loaded, tmp_path / "again", merge=False)
    assert read_json(again / "adapter_config.json")["base_model_name_or_path"] == str(folder)
    with pytest.raises(tl.UserError, match="is no adapter"):
        tiny.load(folder, base_model=folder)


@pytest.mark.parametrize("after", ["", "model."])
def test_names_from_a_compiled_model_load(adapter, tmp_path, after):
    expected = tiny.weights(tiny.load(adapter)[0])
    for path in (adapter / "adapter_model.safetensors", tmp_path / "base/model.safetensors"):
        stored = safetensors.numpy.load_file(path)
        renamed = {name.replace(after, f"{after}_orig_mod.", 1): x for name, x in stored.items()}
        safetensors.numpy.save_file(renamed, path)
    tiny.assert_close(tiny.weights(tiny.load(adapter)[0]), expected, 0)
