"""transformers is the reference."""

import json

import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.devices import sharding
from tunix_like.models import token_rows
from tunix_like.models.hf.load import build
from tunix_like.models.rope import apply_rope
from tunix_like.shapes import pad

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.parity

SEQUENCES = [
    np.random.default_rng(size).integers(tiny.TOKENS, size=size).tolist() for size in (2, 33, 150)
]


def reference(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options)


def reference_log_probs(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]


def assert_same_log_probs(ours, theirs, sequences, tolerance):
    for ids, got in zip(sequences, tl.log_probs(ours, sequences), strict=True):
        np.testing.assert_allclose(got, reference_log_probs(theirs, ids).detach(), atol=tolerance)


def assert_same_greedy_text(loaded, theirs, questions):
    chats, tokenizer = [[{"role": "user", "content": text}] for text in questions], loaded[1]
    greedy = tl.RolloutConfig(temperature=0, max_tokens_to_generate=24)
    for chat, completion in zip(chats, tl.Sampler(*loaded).generate(chats, greedy), strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        no_token = list(range(len(tokenizer), loaded[0].spec.vocab_size)) or None
        stops = [tokenizer.eos_token_id, theirs.config.eos_token_id]
        output = theirs.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=24,
            eos_token_id=stops,
            suppress_tokens=no_token,
        )
        expected = output[0, inputs["input_ids"].shape[1] :].tolist()
        assert (completion.tokens, completion.text) == (
            expected,
            tokenizer.decode(expected, skip_special_tokens=True),
        )


def test_smollm2_and_its_export(tmp_path):
    loaded, theirs = tiny.load(tiny.SMOLLM2), reference(tiny.SMOLLM2, dtype=torch.float32)
    texts = [
        "In 1969, 3 astronauts flew 384400 km to the Moon. " * 8,
        "def f(x):\n    return x + 1\n",
    ]
    sequences = [loaded[1].encode(text) for text in texts]
    assert_same_log_probs(loaded[0], theirs, sequences, 1e-3)
    assert_same_greedy_text(
        loaded, theirs, ["What is 12 + 7?", "Name three rivers.", "Write a haiku about rain."]
    )

    config = tl.GRPOConfig(beta=0, num_generations=4)
    learner = tiny.rl_learner(
        loaded, config=config, rewards=lambda completions: [0, 1, 2, 3], learning_rate=1e-5
    )
    assert learner.step([{"prompt": "Once upon a"}])["grad_norm"] > 0
    assert_same_log_probs(loaded[0], reference(tl.export(*loaded, tmp_path)), sequences, 1e-3)
    exported, chat = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        [{"role": "user", "content": texts[0]}],
    )
    assert (
        exported.apply_chat_template(chat)["input_ids"]
        == loaded[1].apply_chat_template(chat)["input_ids"]
    )


@pytest.mark.parametrize("name", ["Llama-3.2-1B-Instruct", "Llama-3.1-8B-Instruct"])
def test_llama3_rotations_at_large_positions(shared, name):
    config = transformers.LlamaConfig(
        **json.loads((shared / "hf" / name / "config.json").read_text())
    )
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    rope = build(shared / "hf" / name, sharding.make_mesh()).spec.layers[0].mixer.rope
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq, rtol=1e-6)
    positions, half = np.array([8191, 100_000]), len(rope.frequencies)
    cos, sin = (x[0, :, :half] for x in theirs(torch.zeros(1), torch.tensor(positions[None])))
    unit = np.tile(np.repeat(np.float32([1, 0]), half), (2, 1, 1))
    np.testing.assert_allclose(
        apply_rope(unit, rope.cos_sin(positions))[:, 0], np.concatenate([cos, sin], -1), atol=1e-2
    )


def test_sft_loss_on_smollm2():
    model, tokenizer = tiny.load(tiny.SMOLLM2)
    theirs = reference(tiny.SMOLLM2, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
        for q, a in [("Hi", "Hello there!"), ("What is 2 + 2, and why?", "4")]
    ]
    ids = [
        tokenizer.apply_chat_template(chat)["input_ids"][:-1] for chat in chats
    ]  # less the line break after the end
    starts = [
        len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        for chat in chats
    ]
    labels = pad(
        [[-100] * start + row[start:] for start, row in zip(starts, ids, strict=True)],
        np.int64,
        value=-100,
    )
    expected = theirs(torch.tensor(pad(ids, np.int64)), labels=torch.tensor(labels)).loss.item()
    assert tl.SFTLearner(model, tokenizer).step([{"messages": chat} for chat in chats])[
        "loss"
    ] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("source", ["tiny", tiny.SMOLLM2])
def test_a_trained_adapter_in_peft_merged_and_unmerged(source, tmp_path):
    peft = pytest.importorskip("peft")
    source = tiny.folder() if source == "tiny" else source
    loaded = tiny.load(source, lora=tl.LoRAConfig(rank=4, rank_stabilized=True))
    before = tl.log_probs(loaded[0], SEQUENCES[1:2])[0]
    tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=1e-3)).step(
        [{"text": "Hello there, world."}]
    )
    assert np.abs(tl.log_probs(loaded[0], SEQUENCES[1:2])[0] - before).max() > 0.01
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        tl.export(*loaded, tmp_path / "adapter", merge=False), dtype=torch.float32
    )
    assert_same_log_probs(loaded[0], adapted, SEQUENCES[1:2], 1e-3)
    assert_same_log_probs(loaded[0], adapted.merge_and_unload(), SEQUENCES[1:2], 1e-3)
    assert_same_log_probs(
        loaded[0], reference(tl.export(*loaded, tmp_path / "merged")), SEQUENCES[1:2], 1e-3
    )


@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_in_peft_and_in_a_merged_export(tied, tmp_path):
    peft = pytest.importorskip("peft")
    loaded = tiny.load(tiny.base_folder(tied), lora=tl.LoRAConfig(rank=2))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    tl.SFTLearner(*loaded, training_config=tiny.training(learning_rate=3e-2)).step(
        [{"messages": chat}]
    )
    sequences = [loaded[1].apply_chat_template(chat)["input_ids"]]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        tl.export(*loaded, tmp_path / "adapter", merge=False)
    )
    assert adapted.peft_config["default"].trainable_token_indices["model.embed_tokens"] == [
        tiny.START,
        tiny.END,
    ]
    assert_same_log_probs(loaded[0], adapted, sequences, 1e-4)
    merged = reference(tl.export(*loaded, tmp_path / "merged"))
    assert_same_log_probs(loaded[0], merged, sequences, 1e-4)
    assert merged.generation_config.eos_token_id == [tiny.END_OF_TEXT, tiny.END]


@pytest.mark.parametrize(
    ("tied", "indices"),
    [
        (True, [7, 2]),
        (True, {"embed_tokens": [2], "lm_head": [2]}),
        (False, [7, 2]),
        (False, {"lm_head": [7, 2]}),
    ],
)
def test_trainable_tokens_that_peft_wrote(tied, indices, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["k_proj"], trainable_token_indices=indices)
    theirs = peft.get_peft_model(reference(tiny.base_folder(tied)), config)
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(0)
            )
    theirs.save_pretrained(tmp_path)
    assert_same_log_probs(tiny.load(tmp_path)[0], theirs, [[5, 2, 7, 9, 2, 7]], 1e-4)


def test_gemmas_settings_have_no_effect_in_a_llama():
    path = tiny.folder(
        model_type="llama", attn_logit_softcapping=0.1, hidden_activation="gelu_pytorch_tanh"
    )
    assert_same_log_probs(tiny.load(path)[0], reference(path), SEQUENCES[1:2], 1e-4)


def test_the_rows_that_smollm2_never_trained():
    tuned, tokenizer = tiny.load(tiny.SMOLLM2)
    assert token_rows.never_trained(tuned, tokenizer) == []
    base = tiny.load(tiny.SMOLLM2.removesuffix("-Instruct"))[0]
    assert tokenizer.convert_ids_to_tokens(token_rows.never_trained(base, tokenizer)) == [
        "<|im_start|>",
        "<|im_end|>",
    ]


def test_an_adapter_that_peft_wrote(folder, tmp_path):
    peft = pytest.importorskip("peft")
    theirs = peft.get_peft_model(
        reference(folder),
        peft.LoraConfig(r=3, target_modules=["k_proj", "v_proj"], init_lora_weights=False),
    )
    theirs.save_pretrained(tmp_path)
    assert_same_log_probs(tiny.load(tmp_path)[0], theirs, SEQUENCES, 1e-4)


@pytest.mark.parametrize("lora", [None, tl.LoRAConfig(rank=2)])
def test_a_reward_model_scores_alike_as_a_sequence_classifier(lora, tmp_path):
    model, tokenizer = tiny.load(tiny.folder(tie_word_embeddings=False), lora=lora)
    learner = tl.RewardLearner(
        model,
        tokenizer,
        training_config=tiny.training(learning_rate=1e-2, max_steps=3, batch_size=1),
    )
    learner.train([{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    kind = transformers.AutoModelForSequenceClassification
    classifiers = [kind.from_pretrained(tl.export(model, tokenizer, tmp_path / "merged"))]
    if lora:
        base = kind.from_pretrained(model.source.folder, num_labels=1, pad_token_id=tiny.END)
        classifiers.append(
            pytest.importorskip("peft").PeftModel.from_pretrained(
                base, tl.export(model, tokenizer, tmp_path / "adapter", merge=False)
            )
        )
    chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "yes"}]
    inputs = tokenizer(
        [tokenizer.apply_chat_template(chat, tokenize=False), "a b"],
        padding=True,
        return_tensors="pt",
    )
    ours = tl.RewardModel(model, tokenizer)([chat[:1], "a"], ["yes", " b"])
    for theirs in classifiers:
        np.testing.assert_allclose(ours, theirs(**inputs).logits[:, 0].detach(), atol=1e-5)
