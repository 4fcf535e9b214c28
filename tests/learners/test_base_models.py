"""Every learner gives a base model what its data needs: a template, and rows for new tokens."""

import shutil

import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.cli.main import main

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
LORA = tl.LoRAConfig(rank=2)


@pytest.fixture
def base(tmp_path):
    path = shutil.copytree(tiny.folder(vocab_size=tiny.TOKENS), tmp_path / "base")
    tiny.write_tokenizer(path, eos_token="<|endoftext|>")
    return path


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"text": "Hi"}])
def test_only_chat_data_brings_the_default_template(base, tmp_path, capsys, row):
    config = tiny.training(max_steps=1, output_dir=str(tmp_path / "out"))
    for _ in range(2):  # The second call finds the same job, and trains nothing.
        tl.SFTLearner(*tiny.load(base), training_config=config).train([row])
    has_template = (tmp_path / "out/model/chat_template.jinja").exists()
    said = capsys.readouterr().err
    assert has_template == ("gets the default one" in said) == ("messages" in row)


def test_inspect_shows_the_template_that_training_would_use(base, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(f'{{"messages": {CHAT}}}'.replace("'", '"'))
    flags = ["inspect", "--model", str(base), "--data", str(tmp_path / "rows.jsonl")]
    main(flags)
    assert "### Assistant:\n⟦Yes<|endoftext|>⟧" in capsys.readouterr().out
    main([*flags, "--chat_template", str(tiny.folder())])
    assert "assistant\n⟦Yes<|im_end|>⟧" in capsys.readouterr().out


def test_rl_trains_the_rows_that_pretraining_left_out():
    model, tokenizer = tiny.load(tiny.base_folder(), lora=LORA)
    learner = tiny.rl_learner((model, tokenizer), learning_rate=1e-2)
    learner.step([{"prompt": CHAT[:1]}])
    assert model.embedding_rows.ids == (tiny.START, tiny.END)
    assert np.all(np.any(model.embedding_rows.update.get_value(), axis=1))
    assert not np.any(learner.reference.model.embedding_rows.update.get_value())


def test_a_token_that_is_added_in_python_gets_a_row_that_is_trained(base):
    model, tokenizer = tiny.load(base, lora=LORA)
    tokenizer.add_tokens(["<new>"])
    tl.SFTLearner(model, tokenizer).step([{"text": "a<new>b"}])
    assert model.embedding_rows.ids == (tiny.TOKENS,)
    assert np.any(model.embedding_rows.update.get_value())
