"""A template from elsewhere, and tokens that the model was not born with."""

import json
import shutil

import numpy as np
import pytest

import tunix_like as tl
from tests import templates, tiny
from tunix_like.data.chat import default_template
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder
from tunix_like.data.preview import marked
from tunix_like.models.hf import template_choice
from tunix_like.models.hf.folder import load_tokenizer, read_json
from tunix_like.runs.loading import load_without_weights

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
NEW_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
NEW_TOKENS = ["<|done|>", "<|system|>", "<|user|>", "<|assistant|>"]


def plain_tokenizer(path, **settings):
    """That of a base model, which has no template."""
    path.mkdir(exist_ok=True)
    tiny.write_tokenizer(path, eos_token="<|endoftext|>", **settings)
    return load_tokenizer(path)


def full_base(path, tied=True):
    """A base model whose table has no spare row."""
    shutil.copytree(tiny.folder(vocab_size=tiny.TOKENS, tie_word_embeddings=tied), path)
    plain_tokenizer(path)
    return path


def shown(codec):
    examples = ExampleBuilder(codec, 1000)
    (example,) = examples.supervised({"messages": CHAT})
    return marked(example, examples)


@pytest.fixture
def jinja(tmp_path):
    (tmp_path / "new.jinja").write_text(NEW_TEMPLATE)
    return tmp_path / "new.jinja"


def test_the_default_template_comes_only_with_conversations_and_is_announced(tmp_path, capsys):
    tokenizer = plain_tokenizer(tmp_path)
    codec = ChatCodec(tokenizer)
    texts = [{"text": "a"}, {"prompt": "a", "completion": "b"}] * 500
    default_template.set_if_needed(tokenizer, texts, None)
    assert tokenizer.chat_template is None and not capsys.readouterr().err

    default_template.set_if_needed(tokenizer, [*texts, {"messages": CHAT}])
    assert "gets the default one" in capsys.readouterr().err and len(tokenizer) == tiny.TOKENS
    assert shown(codec) == "### User:\nHi\n\n### Assistant:\n⟦Yes<|endoftext|>⟧"


@pytest.mark.parametrize("first", ["", "{{ bos_token }}"])
def test_a_model_that_needs_a_bos_token_gets_exactly_one(tmp_path, jinja, first):
    tokenizer = plain_tokenizer(tmp_path / "base", bos_token="<|im_start|>")
    jinja.write_text(first + NEW_TEMPLATE)
    template_choice.customize(tokenizer, jinja)
    assert set(tokenizer.get_added_vocab()) == {*tiny.CONTROL, *NEW_TOKENS}
    assert shown(ChatCodec(tokenizer)) == "<|im_start|><|user|>Hi<|done|><|assistant|>⟦Yes<|done|>⟧"


@pytest.mark.parametrize("name", templates.ALL)
def test_a_real_template_brings_its_tokens_to_a_base_model(shared, tmp_path, name):
    owner = templates.tokenizer(shared, name)
    owner.save_pretrained(tmp_path / "owner")
    tokenizer = plain_tokenizer(tmp_path / "base")
    template_choice.customize(tokenizer, tmp_path / "owner")

    def tokens(tokenizer):
        (example,) = ExampleBuilder(ChatCodec(tokenizer), 9999).supervised({"messages": CHAT})
        texts = tokenizer.convert_ids_to_tokens(example.ids.tolist())
        return ["end" if text in (owner.eos_token, "<|endoftext|>") else text for text in texts]

    assert tokens(tokenizer) == tokens(owner)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jinja", None, "no chat template file"),
        ("./absent/model", None, "chat_template: There is no model folder"),
        ("{{ messages }}", None, "not the Jinja itself"),
        ("base", None, "base has no chat template"),
        ("notes.txt", b"Hello", "never reads `messages`"),
        ("bad.jinja", b"{% for m in messages %}", "bad.jinja is not valid Jinja"),
        ("bad.jinja", b"\xff\xfe", "Can't read"),
        ("tokenizer_config.json", b"{}", "Give the model's folder"),
    ],
)
def test_what_is_no_template_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(tl.UserError, match=message):
        template_choice.customize(plain_tokenizer(tmp_path / "base"), name)


def test_new_rows_are_the_mean_or_the_end_of_text_on_any_mesh_and_reach_the_export(tmp_path, jinja):
    base = full_base(tmp_path / "base", tied=False)
    before = tiny.weights(tiny.load(base)[0])
    options = {"chat_template": jinja, "added_tokens": ["<plan>"]}
    model, tokenizer = tiny.load(base, mesh={"fsdp": 2, "tp": 2}, **options)
    after = tiny.weights(model)
    tiny.assert_close(tiny.weights(tiny.load(base, **options)[0]), after, 0)
    for name in ("embed_tokens.weight", "lm_head.weight"):
        expected = np.concatenate([before[name], np.tile(before[name].mean(0), (5, 1))])
        expected[tiny.TOKENS] = before[name][tiny.END_OF_TEXT]  # This one ends a turn.
        np.testing.assert_allclose(after[name], expected, atol=1e-7)
    assert load_without_weights(base, **options)[1].get_vocab() == tokenizer.get_vocab()
    assert model.lm_head.weight.get_value().sharding.shard_shape((264, 32)) == (132, 16)

    tokenizer.add_tokens(["<late>"])
    folder = tl.export(model, tokenizer, tmp_path / "out")
    assert read_json(folder / "config.json")["vocab_size"] == len(tokenizer) == tiny.TOKENS + 6
    assert tiny.TOKENS in read_json(folder / "generation_config.json")["eos_token_id"]
    tiny.assert_close(tiny.weights(tiny.load(folder)[0]), tiny.weights(model), 0)


def test_lora_learns_a_new_end_token_and_both_exports_keep_it(tmp_path, jinja):
    mesh = {"tp": 2}  # It does not divide the 263 rows.
    loaded = tiny.load(
        full_base(tmp_path / "base"), lora=tl.LoRAConfig(rank=2), chat_template=jinja, mesh=mesh
    )
    config = tiny.training(learning_rate=3e-2, batch_size=1, max_steps=25)
    tl.SFTLearner(*loaded, training_config=config).train([{"messages": CHAT}])
    ids = [loaded[1].apply_chat_template(CHAT)["input_ids"]]
    trained = tl.log_probs(loaded[0], ids)[0]
    assert ids[0][-1] == tiny.TOKENS and np.exp(trained[-1]) > 0.9
    for merge in (True, False):
        again, _ = tiny.load(tl.export(*loaded, tmp_path / str(merge), merge=merge), mesh=mesh)
        np.testing.assert_allclose(tl.log_probs(again, ids)[0], trained, atol=1e-4)
    written = json.loads((tmp_path / "False/adapter_config.json").read_text())
    assert written["trainable_token_indices"]["model.embed_tokens"][:4] == [259, 260, 261, 262]


@pytest.mark.parametrize("lora", [None, tl.LoRAConfig(rank=2, targets=["lm_head"], use_dora=True)])
def test_an_untrained_end_token_starts_as_the_end_of_text_but_only_once(tmp_path, lora):
    def end_logits(model):
        return np.asarray(model.logits(np.ones((1, 32), np.float32)))[
            0, [tiny.END_OF_TEXT, tiny.END]
        ]

    base = shutil.copytree(tiny.base_folder(), tmp_path / "base")
    plain_tokenizer(base)
    model, tokenizer = tiny.load(base, lora=lora, chat_template=tiny.folder())
    assert end_logits(model)[1] == pytest.approx(end_logits(model)[0], abs=1e-5)

    trained = model.embedding_rows.update if lora else model.embed_tokens.weight
    trained.set_value(trained.get_value().at[0 if lora else tiny.END].add(1e-3))
    folder = tl.export(model, tokenizer, tmp_path / "out", merge=not lora)
    again, _ = tiny.load(folder, chat_template=tiny.folder())
    np.testing.assert_allclose(end_logits(again), end_logits(model), atol=1e-5)


def test_a_given_reference_gets_the_same_new_rows(tmp_path, jinja):
    base = full_base(tmp_path / "base")
    reference, _ = tiny.load(base)
    learner = tl.DPOLearner(*tiny.load(base, chat_template=jinja), reference=reference)
    pair = [{"prompt": CHAT[:1], "chosen": "Yes", "rejected": "No"}]
    assert learner.evaluate(pair)["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert reference.vocab_size == tiny.TOKENS
