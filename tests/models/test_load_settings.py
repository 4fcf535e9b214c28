"""A setting acts as it does in transformers and PEFT, or is refused by name.

That holds for both config.json and adapter_config.json.
"""

import json
import shutil

import pytest

import tunix_like as tl
from tests import tiny
from tests.models import families
from tunix_like.devices import sharding
from tunix_like.models.hf.folder import read_json
from tunix_like.models.hf.load import build

# The family, and settings that transformers ignores in it.
IGNORED = [
    *(
        (name, {"attn_logit_softcapping": 0.1, "hidden_activation": "gelu_pytorch_tanh"})
        for name in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text")
    ),
    ("qwen3_moe", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
    ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}),
]


def spec(folder, family, **changes):
    config = tiny.CONFIG | {"model_type": family} | families.CONFIGS.get(family, {}) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return build(folder, sharding.make_mesh(tiny.ONE_DEVICE)).spec


@pytest.mark.parametrize(("family", "settings"), IGNORED)
def test_a_setting_that_transformers_ignores_has_no_effect(tmp_path, family, settings):
    assert spec(tmp_path, family, **settings) == spec(tmp_path, family)


def test_gemma3_caps_its_logits_only_without_a_vision_tower(tmp_path):
    text = tiny.CONFIG | {"model_type": "gemma3_text", "final_logit_softcapping": 3.0}
    assert spec(tmp_path, "gemma3_text", final_logit_softcapping=3.0).logit_cap == 3
    assert spec(tmp_path, "gemma3", text_config=text).logit_cap is None


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        *(
            (name, "partial_rotary_factor", 0.5)
            for name in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2")
        ),
        ("qwen3", "is_causal", False),
        ("qwen3", "transformers_weights", "other.safetensors"),
        ("qwen3", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("qwen3", "layer_types", ["sliding_attention", "full_attention"]),
        ("gemma4_text", "attn_logit_softcapping", 0.1),
        ("gemma4_text", "per_layer_config", {"1": {"attention_bias": True}}),
    ],
)
def test_a_setting_that_we_would_compute_differently_is_refused(tmp_path, family, key, value):
    with pytest.raises(tl.UserError, match=key):
        spec(tmp_path, family, **{key: value})


@pytest.fixture(scope="module")
def stored_adapter(tmp_path_factory):
    loaded = tiny.load(lora=tl.LoRAConfig(rank=2, targets=["k_proj", "v_proj"]))
    return tl.export(*loaded, tmp_path_factory.mktemp("adapter"), merge=False)


@pytest.fixture
def adapter(stored_adapter, tmp_path):
    return shutil.copytree(stored_adapter, tmp_path / "adapter")


def configure(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(read_json(path) | changes))
    return adapter


@pytest.mark.parametrize(
    "changes",
    [
        {"use_qalora": True},
        {"arrow_config": {"top_k": 2}},
        {"a_variant_of_next_year": True},
        {"revision": "v1"},
        {"task_type": "TOKEN_CLS"},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["k_proj"]},
        {"target_modules": r".*\.0\..*_proj"},
        {"exclude_modules": ["v_proj"]},
        {"layers_to_transform": 0, "target_modules": ["k_proj", "v_proj"]},
        {"trainable_token_indices": [272]},
        {"trainable_token_indices": {"lm_head": [2]}},
    ],
)
def test_an_adapter_that_peft_would_apply_differently_is_refused(adapter, changes):
    with pytest.raises(tl.UserError, match=next(iter(changes))):
        tiny.load(configure(adapter, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {
            "target_modules": "all-linear",
            "lora_dropout": 0.1,
            "use_dora": False,
            "loftq_config": {},
        },
        {"target_modules": r".*\.[kv]_proj"},
        {
            "target_modules": ["k_proj", "v_proj"],
            "layers_to_transform": [0, 1],
            "exclude_modules": ["q_proj"],
        },
    ],
)
def test_other_spellings_of_the_same_adapter_load(adapter, stored_adapter, changes):
    expected = tiny.weights(tiny.load(stored_adapter)[0])
    tiny.assert_close(tiny.weights(tiny.load(configure(adapter, **changes))[0]), expected, 0)


def test_an_adapter_is_not_passed_over_for_the_files_beside_it(adapter, folder):
    shutil.copy(folder / "config.json", adapter)
    assert tiny.load(adapter)[0].source.lora.rank == 2
    shutil.copy(folder / "model.safetensors", adapter)
    with pytest.raises(tl.UserError, match="holds both a model and an adapter"):
        tiny.load(adapter)


def test_an_adapters_own_template_is_used_with_the_vocabulary_of_its_base(adapter):
    (adapter / "tokenizer.json").unlink()
    (adapter / "tokenizer_config.json").unlink()
    (adapter / "chat_template.jinja").write_text("its own")
    tokenizer = tiny.load(adapter)[1]
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == ("its own", tiny.END)
