import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import tunix_like as tl
from tests import tiny
from tunix_like.devices import sharding
from tunix_like.models.hf import tensors
from tunix_like.models.hf.chat_fallbacks import exported_template
from tunix_like.models.hf.load import build


def stored(path):
    return {
        name: value
        for file in tensors.weight_files(path)
        for name, value in safetensors.numpy.load_file(file).items()
    }


def edited(path, tmp_path, **changes):
    copy = shutil.copytree(path, tmp_path / "edited")
    (copy / "config.json").write_text(
        json.dumps(json.loads((path / "config.json").read_text()) | changes)
    )
    return copy


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("file_bytes", [tensors.FILE_BYTES, 20_000])
def test_export_returns_the_tensors_that_were_loaded(tmp_path, monkeypatch, dtype, file_bytes):
    source = tiny.folder(dtype=dtype, tie_word_embeddings=False)
    monkeypatch.setattr(tensors, "FILE_BYTES", file_bytes)
    model, tokenizer = tiny.load(source, mesh={"fsdp": 4, "tp": 2})
    tl.export(model, tokenizer, tmp_path)
    assert (len(tensors.weight_files(tmp_path)) > 1) == (file_bytes == 20_000)
    assert {value.dtype.name for value in stored(tmp_path).values()} == {dtype}
    tiny.assert_close(stored(tmp_path), stored(source), 0)
    again, its_tokenizer = tiny.load(tmp_path)
    tiny.assert_close(tiny.weights(again), tiny.weights(model), 0)
    assert its_tokenizer.chat_template == exported_template(tokenizer)


def test_trained_weights_export_as_float32_unless_asked(tmp_path):
    model, tokenizer = tiny.load(tiny.folder(dtype="bfloat16"))
    tiny.rl_learner((model, tokenizer)).step(tiny.prompts(2))
    tiny.assert_close(
        tiny.weights(tiny.load(tl.export(model, tokenizer, tmp_path))[0]), tiny.weights(model), 0
    )
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    tl.export(model, tokenizer, tmp_path, dtype="bfloat16")
    assert {value.dtype.name for value in stored(tmp_path).values()} == {"bfloat16"}


def test_export_replaces_an_earlier_model_and_nothing_else(loaded, tmp_path, monkeypatch):
    tl.export(*tiny.load(tiny.folder(seed=1)), tmp_path)
    for name in ("notes.txt", "mine.safetensors"):
        (tmp_path / name).write_text("keep me")
    monkeypatch.setattr(tensors, "FILE_BYTES", 20_000)
    tl.export(*loaded, tmp_path)
    tiny.assert_close(tiny.weights(tiny.load(tmp_path)[0]), tiny.weights(loaded[0]), 0)
    assert (
        (tmp_path / "notes.txt").read_text()
        == (tmp_path / "mine.safetensors").read_text()
        == "keep me"
    )


def test_weights_are_born_sharded():
    model, _ = tl.load(tiny.folder())
    matrices = [v.get_value() for v in model.variables().values() if v.get_value().ndim == 2]
    assert all(x.addressable_shards[0].data.size * jax.device_count() == x.size for x in matrices)


def test_a_users_own_mesh_may_have_fewer_axes_in_any_order():
    given = jax.make_mesh((2, 4), ("tp", "fsdp"))
    np.testing.assert_array_equal(sharding.make_mesh(given).devices.squeeze(), given.devices.T)


def test_both_spellings_of_rope_load_alike_and_export_for_both(tmp_path):
    old, new = (
        tiny.folder(rope_theta=500.0),
        tiny.folder(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    )
    assert tiny.load(old)[0].spec == tiny.load(new)[0].spec != tiny.load()[0].spec
    config = json.loads((tl.export(*tiny.load(new), tmp_path) / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "Unknown model type 'gpt2'. Known: gemma2, .*llama.*qwen2, qwen3"),
        (
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            "RoPE type 'dynamic' is not supported",
        ),
        ({"rope_scaling": {"type": "novel"}}, "RoPE type 'novel' is not supported"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"intermediate_size": 65}, r"has shape \(32, 64\), but the config implies \(32, 65\)"),
        ({"num_hidden_layers": 3}, "lacks 11 weights"),
        ({"num_hidden_layers": 1}, "11 weights that its config has no place for"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(folder, tmp_path, changes, message):
    with pytest.raises(tl.UserError, match=message):
        tiny.load(edited(folder, tmp_path, **changes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:50])]
)
def test_a_missing_or_damaged_file_is_named(folder, tmp_path, name, damage):
    copy = edited(folder, tmp_path)
    damage(copy / name)
    with pytest.raises(tl.UserError, match=name):
        tiny.load(copy)


def test_a_wrong_path_or_mesh_is_refused(folder, tmp_path):
    with pytest.raises(tl.UserError, match="no model folder"):
        tl.load(tmp_path / "absent")
    with pytest.raises(tl.UserError, match="needs 16 devices"):
        tl.load(folder, mesh={"fsdp": 16})
    with pytest.raises(tl.UserError, match="axes must be among"):
        tl.load(folder, mesh={"model": 2})


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen2.5-0.5B-Instruct", 494_032_768),
        ("Llama-3.1-8B-Instruct", 8_030_261_248),
    ],
)
def test_real_configs_have_their_published_sizes(shared, name, count):
    model = build(shared / "hf" / name, sharding.make_mesh())
    assert sum(variable.get_value().size for variable in model.variables().values()) == count


def test_a_padding_token_without_an_embedding_is_not_exported_as_the_padding(tmp_path):
    model, tokenizer = tiny.load(tiny.folder(vocab_size=tiny.TOKENS))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert tiny.load(tl.export(model, tokenizer, tmp_path))[1].pad_token_id == tiny.END
    with pytest.raises(tl.UserError, match="no embedding for the padding token"):
        tl.RewardLearner(model, tokenizer)
