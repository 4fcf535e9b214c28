"""A checkpoint loads as a model, and a new run can branch from it."""

import json
import shutil

import numpy as np
import pytest

import tunix_like as tl
from tests import jobs, tiny
from tunix_like.cli.main import main

ROWS = [
    {"prompt": [{"role": "user", "content": f"{i}?"}], "chosen": f"yes<new>{i}", "rejected": "no"}
    for i in range(8)
]
IDS = np.arange(tiny.TOKENS + 1)[None, ::-1]
LORA = tl.LoRAConfig(rank=2)


def train(loaded, output, kind=tl.SFTLearner, **options):
    options = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2} | options
    return kind(*loaded, None, tiny.training(output_dir=output, **options)).train(ROWS)


def steps_kept(output):
    return sorted(int(path.name) for path in output.glob("checkpoints/[0-9]*"))


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("full")
    loaded = tiny.load()
    train(loaded, output, max_steps=4, checkpoint_every=1, keep_checkpoints=0)
    return output, tiny.weights(loaded[0])


@pytest.mark.parametrize(
    ("kind", "lora", "trainable"),
    [(tl.SFTLearner, LORA, None), (tl.SFTLearner, None, "mlp"), (tl.RewardLearner, LORA, None)],
)
def test_a_checkpoint_is_the_model_that_was_trained(tmp_path, kind, lora, trainable):
    model, tokenizer = tiny.load(tiny.folder(vocab_size=tiny.TOKENS), lora=lora)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = tiny.TEMPLATE.replace("\n", ": ")
    train((model, tokenizer), tmp_path / "out", kind, trainable=trainable)
    moved = shutil.move(tmp_path / "out/checkpoints/2", tmp_path / "kept")
    shutil.rmtree(tmp_path / "out")

    loaded, loaded_tokenizer = tiny.load(moved, mesh={"fsdp": 2})
    tiny.assert_close(tiny.weights(loaded), tiny.weights(model), 0)
    np.testing.assert_allclose(loaded(IDS), model(IDS), atol=1e-5)
    assert loaded_tokenizer.chat_template == tokenizer.chat_template
    assert loaded_tokenizer.get_vocab() == tokenizer.get_vocab()


def test_a_base_that_moved_can_be_named_and_another_one_is_refused(tmp_path):
    base = shutil.copytree(tiny.folder(), tmp_path / "base")
    model, tokenizer = tiny.load(base, lora=LORA)
    train((model, tokenizer), tmp_path / "out")
    base.rename(tmp_path / "moved")
    checkpoint = tmp_path / "out/checkpoints/2"
    with pytest.raises(tl.UserError, match=r"needs the model that its run began with.*base_model"):
        tiny.load(checkpoint)
    with pytest.raises(tl.UserError, match="is not the model that the run"):
        tiny.load(checkpoint, base_model=tiny.folder(seed=1))
    narrow, _ = tiny.load(checkpoint, base_model=tmp_path / "moved", compute_dtype="bfloat16")
    name = "layers.0.mlp.up_proj.lora_B"
    np.testing.assert_array_equal(tiny.weights(narrow)[name], tiny.weights(model)[name])


def test_a_run_from_a_checkpoint_outlives_it_unless_it_froze_its_weights(full_run, tmp_path):
    start = shutil.copytree(full_run[0] / "checkpoints/4", tmp_path / "start")
    models = {}
    for name, lora in {"full": None, "lora": LORA}.items():
        loaded = tiny.load(start, lora=lora)
        train(loaded, tmp_path / name)
        models[name] = loaded[0]
    assert not (tmp_path / "lora/adapter").exists()  # No base that peft could load fits it.
    for path in ("lora/checkpoints/2", "lora/model"):
        got = tiny.load(tmp_path / path)[0](IDS)
        np.testing.assert_allclose(got, models["lora"](IDS), atol=1e-4)
    shutil.rmtree(start)
    loaded, _ = tiny.load(tmp_path / "full/checkpoints/2")
    tiny.assert_close(tiny.weights(loaded), tiny.weights(models["full"]), 0)


def test_a_wrong_or_damaged_checkpoint_is_named(full_run, tmp_path):
    for name in ("", "checkpoints", "checkpoints/7"):
        with pytest.raises(tl.UserError, match=r"no checkpoint.*The steps there are 4, 3, 2, 1"):
            tiny.load(full_run[0] / name)
    copy = shutil.copytree(full_run[0] / "checkpoints/4", tmp_path / "4")
    (copy / "tokenizer/metadata").write_text("{}")
    with pytest.raises(tl.UserError, match="damaged: tokenizer/metadata"):
        tiny.load(copy)


def test_a_rerun_keeps_as_many_checkpoints_as_the_run_was_told_to(tmp_path):
    train(tiny.load(), tmp_path, checkpoint_every=1, keep_checkpoints=3)
    train(tiny.load(), tmp_path, checkpoint_every=1, max_steps=4)
    assert steps_kept(tmp_path) == [2, 3, 4]


def test_a_branch_without_changes_ends_as_its_parent_did(full_run, tmp_path):
    parent, expected = full_run
    options = {"branch_from": parent / "checkpoints/2", "max_steps": 4}
    loaded = tiny.load()
    assert len(train(loaded, tmp_path, **options)) == 2
    tiny.assert_close(tiny.weights(loaded[0]), expected, 0)
    losses = [[line["loss"] for line in jobs.logged(run)] for run in (tmp_path, parent)]
    assert losses[0] == losses[1]
    assert len(train(tiny.load(), tmp_path, **options | {"max_steps": 5})) == 1
    assert steps_kept(parent) == [1, 2, 3, 4]


def test_a_branch_that_would_harm_its_parent_or_not_fit_is_refused(full_run, tmp_path):
    parent, _ = full_run
    options = {"branch_from": parent / "checkpoints/2", "max_steps": 4}
    with pytest.raises(tl.UserError, match="leaves the old one as it is"):
        train(tiny.load(), parent, **options)
    with pytest.raises(tl.UserError, match=r"can't branch.*starting weights"):
        train(tiny.load(tiny.folder(seed=1)), tmp_path, **options)
    with pytest.raises(tl.UserError, match="where this job has ended"):
        train(tiny.load(), tmp_path, **options | {"max_steps": 2})
    assert not steps_kept(tmp_path)


def test_the_commands_take_a_checkpoint_and_a_branch_takes_its_parents_flags(tmp_path, capsys):
    flags = jobs.flags("sft", tmp_path, "--mesh", '{"fsdp": 1}', "--schedule", "constant")
    main([*flags, "--max_steps", "4", "--output_dir", f"{tmp_path}/a"])
    checkpoint = f"{tmp_path}/a/checkpoints/2"
    halved = ["--learning_rate", "5e-4", "--output_dir", f"{tmp_path}/b"]
    main(["sft", "--branch_from", checkpoint, *halved])
    assert "learning_rate was 0.001 and is 0.0005" in capsys.readouterr().err
    parent, branch = jobs.logged(tmp_path / "a"), jobs.logged(tmp_path / "b")
    assert [line["learning_rate"] for line in branch] == [1e-3, 1e-3, 5e-4, 5e-4]
    assert branch[2]["loss"] == parent[2]["loss"] and branch[3]["loss"] != parent[3]["loss"]

    main(["export", "--model", checkpoint, "--output_dir", f"{tmp_path}/export"])
    assert "`sft`, 2 steps" in (tmp_path / "export/README.md").read_text()
    capsys.readouterr()
    models = ["--model", checkpoint, "--compare_to", f"{tmp_path}/export"]
    main(["eval", "--config", f"{tmp_path}/a/config.yaml", *models])
    assert json.loads(capsys.readouterr().out)["difference/loss"] == 0


def test_a_checkpoint_with_frozen_tables_and_a_new_template_loads(tmp_path):
    base = shutil.copytree(tiny.base_folder(), tmp_path / "base")
    tiny.write_tokenizer(base, eos_token=tiny.CONTROL[tiny.END_OF_TEXT])
    model, tokenizer = tiny.load(base, chat_template=tiny.folder())
    train((model, tokenizer), tmp_path / "out", trainable="mlp")
    loaded, _ = tiny.load(tmp_path / "out/checkpoints/2")
    tiny.assert_close(tiny.weights(loaded), tiny.weights(model), 0)


def test_an_adapter_is_not_put_on_a_base_that_has_changed(tmp_path):
    tl.export(*tiny.load(), tmp_path / "base")
    adapter = tl.export(*tiny.load(tmp_path / "base", lora=LORA), tmp_path / "a", merge=False)
    tiny.load(adapter, compute_dtype="bfloat16")
    tl.export(*tiny.load(tiny.folder(seed=1)), tmp_path / "base")
    with pytest.raises(tl.UserError, match="base has changed since the adapter"):
        tiny.load(adapter)
    assert tiny.load(adapter, base_model=tmp_path / "base")[0].source.lora


def test_an_export_into_a_checkpoint_is_refused(full_run, loaded):
    with pytest.raises(tl.UserError, match="part of a checkpoint"):
        tl.export(*loaded, full_run[0] / "checkpoints/4/model")
