"""Each of PEFT's options gives PEFT's log-probs: on load, and after training and either export.

By default the options are tried in a few combinations. With TUNIX_LIKE_THOROUGH=1 each is also
tried alone, which takes minutes. `-s` prints the greatest differences.
"""

import os

import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tests.models import families

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::UserWarning")]

thorough = pytest.mark.skipif(
    not os.environ.get("TUNIX_LIKE_THOROUGH"), reason="TUNIX_LIKE_THOROUGH is not set"
)

TOLERANCE = 1e-4
TEXT = "<|im_start|>Hello there, <a> and <b>!<|im_end|>"
LAYERS = ["k_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
NEW_IDS = [tiny.TOKENS, tiny.TOKENS + 1]
# Beside `LoraConfig`'s arguments, "grow" adds two tokens and "cut" drops the spare rows.
OPTIONS = {
    "patterns": {
        "rank_pattern": {r"layers\.1\..*k_proj": 5, "absent": 9},
        "alpha_pattern": {"down_proj": 3},
        "use_rslora": True,
    },
    "dora": {"use_dora": True, "lora_dropout": 0.1},
    "embedding": {"target_modules": [*LAYERS, "embed_tokens"]},
    "head": {"target_modules": [*LAYERS, "lm_head"]},
    "tables": {"target_modules": [*LAYERS, *TABLES], "rank_pattern": {"lm_head": 3}},
    "tables_tied": {"target_modules": [*LAYERS, *TABLES], "ensure_weight_tying": True},
    "tables_dora": {"target_modules": [*LAYERS, *TABLES], "use_dora": True},
    "tables_dora_tied": {"target_modules": TABLES, "use_dora": True, "ensure_weight_tying": True},
    "saved_tables": {"modules_to_save": TABLES},
    "saved_embedding": {"modules_to_save": ["embed_tokens"]},
    "saved_head": {"modules_to_save": ["lm_head"]},
    "saved_tied": {"modules_to_save": TABLES, "ensure_weight_tying": True},
    "saved_inner": {"modules_to_save": ["norm", "input_layernorm", "layers.1.mlp", "absent"]},
    "tokens": {"trainable_token_indices": [1, 2]},
    "tokens_apart": {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2, 75]}},
    "grown": {"grow": True},
    "grown_tokens": {"grow": True, "trainable_token_indices": NEW_IDS},
    "grown_saved": {"grow": True, "modules_to_save": TABLES},
    "grown_saved_head": {"grow": True, "modules_to_save": ["lm_head"]},
    "grown_tables": {"grow": True, "target_modules": [*LAYERS, *TABLES]},
    "cut": {"cut": True},
}


def their_model(folder, vocab_size=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def difference(ours, theirs, ids):
    with torch.no_grad():
        logits = theirs.eval()(torch.tensor([ids])).logits[0, :-1]
    expected = logits.log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]
    return np.abs(tl.log_probs(ours, [ids])[0] - expected.numpy()).max()


def write_adapter(base, options, folder, is_trainable=False):
    """Has PEFT write an adapter whose weights are all random. Returns it as PEFT reads it."""
    options = {"r": 2, "target_modules": LAYERS} | options
    torch.manual_seed(0)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    grows, cuts = options.pop("grow", False), options.pop("cut", False)
    if grows:
        tokenizer.add_tokens(["<a>", "<b>"])
    size = len(tokenizer) if grows or cuts else None
    model = peft.get_peft_model(their_model(base, size), peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(
        their_model(base, size), folder, is_trainable=is_trainable
    )


def differences_after_training(loaded, base, folder):
    model, tokenizer = loaded
    ids = tokenizer.encode(TEXT)
    before = tl.log_probs(model, [ids])[0]
    learner = tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=1e-2))
    for _ in range(2):
        learner.step([{"text": TEXT}])
    trained = tl.log_probs(model, [ids])[0]
    assert np.abs(trained - before).max() > 0.01

    adapter = tl.export(*loaded, folder / "adapter", merge=False)
    theirs = peft.PeftModel.from_pretrained(their_model(base, model.vocab_size), adapter)
    merged = their_model(tl.export(*loaded, folder / "merged"))
    again = tl.log_probs(tiny.load(adapter)[0], [ids])[0]
    return {
        "adapter": difference(model, theirs, ids),
        "merged": difference(model, merged, ids),
        "reloaded": np.abs(again - trained).max(),
    }


def check(base, options, folder):
    theirs = write_adapter(base, options, folder / "theirs")
    model, tokenizer = tiny.load(folder / "theirs")
    found = {"load": difference(model, theirs, tokenizer.encode(TEXT))}
    found |= differences_after_training((model, tokenizer), base, folder)
    print({name: f"{value:.1e}" for name, value in found.items()})
    assert max(found.values()) < TOLERANCE, found


@pytest.mark.parametrize(
    "names",
    [
        ["patterns", "tables_dora", "grown"],
        ["grown_tokens", "saved_inner"],
        ["saved_head"],
        ["tables_tied"],
    ],
    ids="+".join,
)
def test_options_together(names, tmp_path):
    options = {key: value for name in names for key, value in OPTIONS[name].items()}
    check(tiny.folder(vocab_size=tiny.TOKENS), options, tmp_path)


@thorough
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_adapter_that_peft_wrote(name, tied, tmp_path):
    sizes = {"vocab_size": tiny.TOKENS} if "grow" in OPTIONS[name] else {}
    check(tiny.folder(tie_word_embeddings=tied, **sizes), OPTIONS[name], tmp_path)


@thorough
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "llama"])
def test_scaled_embeddings_recurrent_layers_and_biases(family, tmp_path):
    options = {"use_dora": True, "target_modules": ["o_proj", *TABLES]}
    if family == "gemma4_text":
        options["target_modules"].append("per_layer_model_projection")
    if family == "qwen3_5_text":
        options["modules_to_save"] = ["linear_attn"]
    check(families.folder(family), options, tmp_path)


@thorough
@pytest.mark.parametrize(
    "fields",
    [
        {"targets": [*LAYERS, "lm_head"], "use_dora": True},
        {"targets": [*LAYERS, *TABLES], "ensure_weight_tying": True},
        {"targets": LAYERS, "modules_to_save": ["lm_head"]},
        {"targets": LAYERS},
    ],
)
def test_our_own_adapters_with_new_tokens(fields, tmp_path):
    base = tiny.folder(vocab_size=tiny.TOKENS)
    loaded = tiny.load(base, lora=tl.LoRAConfig(rank=2, **fields), added_tokens=["<a>", "<b>"])
    found = differences_after_training(loaded, base, tmp_path)
    automatic = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    found["automatic"] = difference(loaded[0], automatic, loaded[1].encode(TEXT))
    assert max(found.values()) < TOLERANCE, found


@thorough
def test_the_gradient_of_dora_is_pefts(tmp_path):
    theirs = write_adapter(tiny.folder(), OPTIONS["tables_dora"], tmp_path, is_trainable=True)
    loaded = tiny.load(tmp_path)
    ids = torch.tensor([loaded[1].encode(TEXT)])
    theirs(ids, labels=ids).loss.backward()
    expected = sorted(float(w.grad.norm()) for w in theirs.parameters() if w.requires_grad)

    config = tiny.training(optimizer=tiny.RECORDER)
    learner = tl.SFTLearner(*loaded, training_config=config)
    learner.step([{"text": TEXT}])
    norms = sorted(map(np.linalg.norm, tiny.recorded_gradient(learner).values()))
    np.testing.assert_allclose(norms, expected, rtol=1e-4)


@thorough
def test_gemma_4_with_new_tokens(tmp_path):
    sizes = {"vocab_size": tiny.TOKENS, "vocab_size_per_layer_input": tiny.TOKENS}
    base = tiny.folder(model_type="gemma4_text", **families.CONFIGS["gemma4_text"] | sizes)
    loaded = tiny.load(base, lora=tl.LoRAConfig(rank=2), added_tokens=["<a>", "<b>"])
    tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=1e-2)).step([{"text": TEXT}])
    adapter = tl.export(*loaded, tmp_path / "adapter", merge=False)
    merged = tl.export(*loaded, tmp_path / "merged")
    for theirs in (peft.AutoPeftModelForCausalLM.from_pretrained(adapter), their_model(merged)):
        assert difference(loaded[0], theirs, loaded[1].encode(TEXT)) < 1e-3
