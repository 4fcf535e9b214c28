"""LoRA also trains the rows of the template's tokens that pretraining never saw."""

import json

import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.models import token_rows

LORA = tl.LoRAConfig(rank=2)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
ROWS = [{"messages": CHAT}]


def sft(loaded, **options):
    return tl.SFTLearner(
        *loaded, training_config=tiny.training(learning_rate=3e-2, batch_size=1, **options)
    )


def log_probs(model, tokenizer):
    """Of the chat, up to its last end token."""
    return tl.log_probs(model, [tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]])[0]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (lambda table: table[tiny.END], []),
        (lambda table: table[100] + 0.05 * table[tiny.END], [tiny.END]),
        (lambda table: table[100] + 0.2 * table[tiny.END], []),
        (lambda table: 0 * table[tiny.END], [tiny.END]),
        (lambda table: 0.2 * table[tiny.END], [tiny.END]),
    ],
)
@pytest.mark.parametrize("name", ["embed_tokens", "lm_head"])
def test_a_row_was_never_trained_if_it_is_short_or_nearly_another(row, expected, name):
    model, tokenizer = tiny.load(tiny.folder(tie_word_embeddings=False))
    weight = getattr(model, name).weight
    table = weight.get_value()
    # The end of text is in neither the template nor the tokenizer's settings, so training does not
    # teach it.
    weight.set_value(table.at[tiny.END].set(row(table)).at[tiny.END_OF_TEXT].set(0))
    assert token_rows.never_trained(model, tokenizer) == expected


def test_a_mean_row_and_a_token_added_after_loading_were_never_trained(loaded):
    model, tokenizer = loaded
    weight = model.embed_tokens.weight
    table = weight.get_value() + 0.1
    weight.set_value(table.at[tiny.START].set(table.mean(0)))
    tokenizer.add_tokens(["<new>"])
    assert token_rows.never_trained(model, tokenizer) == [tiny.START, tiny.TOKENS]


@pytest.mark.parametrize(("tied", "mesh"), [(True, tiny.ONE_DEVICE), (False, {"fsdp": 2, "tp": 2})])
def test_lora_learns_an_end_token_that_was_never_trained_and_exports_it(tmp_path, tied, mesh):
    model, tokenizer = tiny.load(tiny.base_folder(tied), lora=LORA, mesh=mesh)
    earlier_sampler = tl.Sampler(model, tokenizer)
    sft((model, tokenizer), max_steps=40).train(ROWS)
    trained = log_probs(model, tokenizer)
    assert np.exp(trained[-1]) > 0.9  # with 15 equal rows, the adapters alone could reach 1/15
    for merge in (True, False):
        again = tiny.load(
            tl.export(model, tokenizer, tmp_path / str(merge), merge=merge), mesh=mesh
        )
        np.testing.assert_allclose(log_probs(*again), trained, atol=1e-4)
    if tied:
        greedy = tl.RolloutConfig(temperature=0, max_tokens_to_generate=8)
        assert earlier_sampler.generate([CHAT[:1]], greedy)[0].tokens[-1] == tiny.END


def test_the_reference_stays_the_base_model():
    model, tokenizer = tiny.load(tiny.base_folder(), lora=LORA)
    learner = tl.DPOLearner(model, tokenizer, training_config=tiny.training(learning_rate=3e-2))
    pair = [{"prompt": CHAT[:1], "chosen": "Yes", "rejected": "No"}]
    assert learner.step(pair)["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert np.any(model.embedding_rows.update.get_value())
    assert not np.any(learner.reference.model.embedding_rows.update.get_value())


@pytest.mark.parametrize("began_with", [[tiny.START, tiny.END], []])
def test_a_run_goes_on_with_the_rows_that_it_began_with(tmp_path, monkeypatch, began_with):
    with monkeypatch.context() as patch:
        patch.setattr(token_rows, "never_trained", lambda *_: began_with)
        sft(tiny.load(tiny.base_folder(), lora=LORA), max_steps=1, output_dir=str(tmp_path)).train(
            ROWS
        )
    loaded = tiny.load(tiny.base_folder(), lora=LORA)
    history = sft(loaded, max_steps=2, output_dir=str(tmp_path)).train(ROWS)
    assert [metrics["step"] for metrics in history] == [2]
    written = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert written.get("trainable_token_indices", {}).get("model.embed_tokens", []) == began_with


@pytest.mark.dry_run
def test_a_dry_run_plans_rows_without_reading_weights():
    with tl.dry_run("a100:2"):
        model, tokenizer = tl.load(tiny.base_folder(), lora=LORA)
        tokenizer.add_tokens(["<new>"])
        assert sft((model, tokenizer), max_steps=1).train(ROWS) == []
    assert model.embedding_rows.ids == (tiny.TOKENS,)
