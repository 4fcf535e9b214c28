"""What transformers 4, transformers 5 and llama.cpp read in an export's small files."""

import io
import json
import shutil

import pytest
import sentencepiece

import tunix_like as tl
from tests import tiny
from tests.models import families
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.models import score_head
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_fallbacks import probe_call, probe_tool
from tunix_like.models.hf.folder import read_json

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def base(folder, tmp_path):
    """A model never tuned on chat: it has no template, and stops only at the end of a text."""
    path = shutil.copytree(folder, tmp_path / "base")
    tiny.write_tokenizer(path, eos_token="<|endoftext|>")
    return path


@pytest.fixture
def with_pieces(base):
    """The same with a SentencePiece model for its only tokenizer."""
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog ate the hat"]),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=30,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (base / "tokenizer.model").write_bytes(pieces.getvalue())
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").unlink()
    return base


@pytest.mark.parametrize(
    "generation", [None, {"eos_token_id": 0, "top_k": 7, "_from_model_config": True}]
)
@pytest.mark.parametrize("lora", [None, tl.LoRAConfig(rank=1)])
def test_a_base_model_with_a_chat_template_stops_at_the_end_of_its_turn(
    base, tmp_path, generation, lora
):
    if generation:
        (base / "generation_config.json").write_text(json.dumps(generation))
    model, tokenizer = tiny.load(base, lora=lora)
    tokenizer.chat_template = tiny.TEMPLATE
    export = tl.export(model, tokenizer, tmp_path / "export", merge=not lora)
    kept = {"top_k": 7} if generation else {}
    assert (
        read_json(export / "generation_config.json")
        == {"eos_token_id": [tiny.END_OF_TEXT, tiny.END]} | kept
    )
    assert files.load_tokenizer(export).eos_token == "<|endoftext|>"


def test_an_end_of_turn_that_llama_cpp_does_not_know_becomes_the_end_token(base, tmp_path):
    tiny.write_tokenizer(base, ["<|endoftext|>", "<turn>", "<done>"], eos_token="<|endoftext|>")
    model, tokenizer = tiny.load(base)
    tokenizer.chat_template = (
        "{{ eos_token }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<done>{% endfor %}"
    )
    exported = files.load_tokenizer(tl.export(model, tokenizer, tmp_path / "export"))
    assert (tokenizer.eos_token, exported.eos_token) == ("<|endoftext|>", "<done>")
    assert (
        exported.apply_chat_template(CHAT, tokenize=False)
        == "<|endoftext|><turn>user:Hi<done><turn>assistant:Hello<done>"
    )
    assert read_json(tmp_path / "export/generation_config.json")["eos_token_id"] == [0, 2]

    score_head.attach(model, tokenizer.pad_token_id)
    assert (
        files.load_tokenizer(tl.export(model, tokenizer, tmp_path / "reward")).eos_token
        == "<|endoftext|>"
    )


def test_the_exported_template_writes_tools_as_they_were_trained(loaded, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [probe_call("look_up", "Oslo")]}
    chat, tools = (
        [CHAT[0], call, {"role": "tool", "content": "Cold"}, CHAT[1]],
        [probe_tool("look_up")],
    )
    text = files.load_tokenizer(tl.export(*loaded, tmp_path)).apply_chat_template(
        chat, tools, tokenize=False
    )
    assert "Oslo" in text and text == ChatCodec(loaded[1]).render(chat, tools)
    assert loaded[1].chat_template == tiny.TEMPLATE


def test_transformers_4_finds_the_tokenizers_settings(base, tmp_path):
    tiny.write_tokenizer(
        base, bos_token="<|im_start|>", extra_special_tokens={"image_token": "<|endoftext|>"}
    )
    export = tl.export(*tiny.load(base), tmp_path / "export")
    config = read_json(export / "tokenizer_config.json")
    assert config["model_input_names"] == [
        "input_ids",
        "attention_mask",
    ]  # its default has token_type_ids
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["extra_special_tokens"] == {"image_token": "<|endoftext|>"}
    assert config["add_bos_token"] and not config["add_prefix_space"]
    assert files.load_tokenizer(export).image_token == "<|endoftext|>"


def test_transformers_4_finds_the_rope_of_each_kind_of_layer(tmp_path):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    loaded = tiny.load(
        tiny.folder(model_type="gemma3_text", rope_parameters=rope, **families.ALTERNATING)
    )
    config = read_json(tl.export(*loaded, tmp_path) / "config.json")
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (500, 50)
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 8.0}
    assert tiny.load(tmp_path)[0].spec == loaded[0].spec


def test_llama_cpp_finds_the_sentence_pieces_and_the_added_tokens(with_pieces, tmp_path):
    pieces = (with_pieces / "tokenizer.model").read_bytes()
    model, tokenizer = tiny.load(with_pieces, lora=tl.LoRAConfig(rank=1))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]})
    model, tokenizer = tiny.load(tl.export(model, tokenizer, tmp_path / "adapter", merge=False))
    shutil.rmtree(with_pieces)
    shutil.rmtree(tmp_path / "adapter")
    export = tl.export(model, tokenizer, tmp_path / "export")
    assert (export / "tokenizer.model").read_bytes() == pieces
    added = read_json(export / "tokenizer_config.json")["added_tokens_decoder"]["30"]
    assert (added["content"], added["special"]) == ("<new>", True)


def test_sentence_pieces_of_another_tokenizer_are_left_out(with_pieces, loaded, tmp_path):
    export = tl.export(tiny.load(with_pieces)[0], loaded[1], tmp_path / "export")
    assert not (export / "tokenizer.model").exists()


def test_a_sentence_piece_model_is_read_with_the_settings_beside_it(with_pieces):
    reference = sentencepiece.SentencePieceProcessor(
        model_file=str(with_pieces / "tokenizer.model")
    )
    assert files.load_tokenizer(with_pieces).encode("the cat") == reference.encode(
        "the cat", add_bos=True
    )
    (with_pieces / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    (with_pieces / "added_tokens.json").write_text('{"<new>": 30}')
    assert files.load_tokenizer(with_pieces).encode("the cat<new>") == [
        *reference.encode("the cat"),
        30,
    ]
