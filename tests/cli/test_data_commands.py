import csv
import json
import shlex
import shutil

import pytest

from tests import tiny
from tunix_like.cli.main import main
from tunix_like.models.hf import folder as files
from tunix_like.rl.evaluation import summarize

ONE_DEVICE = ["--mesh", '{"fsdp": 1}']
SHORT_RL = ["--max_tokens_to_generate", "4", "--num_generations", "2"]


def train(command, data, output, *flags):
    paths = ["--model", str(tiny.folder()), "--data", str(data), "--output_dir", str(output)]
    main([command, *paths, "--max_steps", "1", "--batch_size", "1", *ONE_DEVICE, *flags])
    return json.loads((output / "metrics.jsonl").read_text())


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\nHi,yes,no\n")
    return tmp_path / "pairs.csv"


@pytest.fixture(scope="module")
def real_tokenizer(tmp_path_factory):
    """The flag for a tiny model with SmolLM2's tokenizer and template."""
    path = shutil.copytree(
        tiny.folder(vocab_size=49152, num_hidden_layers=1),
        tmp_path_factory.mktemp("real") / "model",
    )
    files.load_tokenizer(files.locate(tiny.SMOLLM2, files.SMALL_FILES)).save_pretrained(path)
    return ["--model", str(path)]


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr("tunix_like.runs.preflight.SECONDS_TO_CHECK_AHEAD", 0.2)


@pytest.mark.parametrize(
    "command", ["sft", "dpo", "ipo", "orpo", "simpo", "kto", "reward", "distill"]
)
def test_each_command_trains_and_exports(command, pairs, tmp_path):
    flags = ["--teacher", str(tiny.folder(seed=1))] if command == "distill" else []
    assert train(command, pairs, tmp_path / "out", *flags)["grad_norm"] > 0
    assert (tmp_path / "out/model/model.safetensors").is_file()


def test_lora_export_and_eval(pairs, tmp_path, capsys):
    train("sft", pairs, tmp_path / "out", "--lora.rank", "2", "--learning_rate", "0.1")
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["r"] == 2
    paths = ["--model", f"{tmp_path}/out/adapter", "--output_dir", f"{tmp_path}/merged"]
    main(["export", *paths, *ONE_DEVICE])

    def evaluate(model, *flags):
        capsys.readouterr()
        main(["eval", "--model", str(model), *ONE_DEVICE, *flags])
        return json.loads(capsys.readouterr().out)

    def loss_of(model):
        return evaluate(model, "--data", str(pairs))["loss"]

    adapter_loss = loss_of(tmp_path / "out/adapter")
    assert loss_of(tmp_path / "merged") == pytest.approx(adapter_loss, abs=1e-5)
    assert abs(loss_of(tiny.folder()) - adapter_loss) > 0.01

    sampling = ["--num_samples", "4", "--max_tokens_to_generate", "4"]
    scored = evaluate(tiny.folder(), "--data", "sums:test", "--reward", "last_number", *sampling)
    assert scored["rows"] == 64 and scored["reward_low"] <= scored["accuracy"] <= scored["pass@4"]


def test_pass_at_k_and_intervals_by_hand():
    found = summarize([[1, 0, 0, 0], [0, 0, 0, 0]], [1, 2, 4])
    assert [found[f"pass@{k}"] for k in (1, 2, 4)] == [0.125, 0.25, 0.5]
    wilson = summarize([[1]] * 8 + [[0]] * 2, [1])
    assert (wilson["reward_low"], wilson["reward_high"]) == pytest.approx(
        (0.4902, 0.9433), abs=1e-4
    )
    assert summarize([[1.0], [3.0]], [1]) == pytest.approx(
        {"reward": 2, "reward_low": 0.04, "reward_high": 3.96}, abs=1e-3
    )


def test_inspect_marks_trained_tokens_and_lists_dropped_rows(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(f"prompt,completion\nHi\x1b[2J,yes\n{'x' * 90},no\n")
    flags = ["--data", f"{tmp_path}/rows.csv", "--chat", "true", "--max_length", "64"]
    main(["inspect", "--model", str(tiny.folder()), *flags])
    out = capsys.readouterr().out
    assert "<|im_start|>user\nHi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧" in out
    assert "line 3: It has 112 tokens" in out
    assert "2 rows, of which 1 would be dropped" in out
    assert "median 29" in out


SYSTEM_TURN = "<|im_start|>system\nBe brief.<|im_end|>\n"
ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
BRIEF = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
GOOD = [{"role": "assistant", "content": "Good"}]


@pytest.mark.parametrize(
    ("row", "flags", "shown"),
    [
        (
            {"system_prompt": "Be brief.", "prompt": "Hi", "completion": "Good"},
            [],
            f"{SYSTEM_TURN}{ASKED}⟦Good<",
        ),
        (
            {"prompt": "Hi", "chosen": json.dumps(GOOD), "rejected": "Bad"},
            ["--chat", "true"],
            f"{ASKED}⟦Good<",
        ),
        (
            {"prompt": "Hi", "messages": json.dumps(BRIEF)},
            ["--method", "rl"],
            f"{SYSTEM_TURN}{ASKED}\n",
        ),
        (
            {"prompt": "Hi", "messages": json.dumps(BRIEF + GOOD), "label": "true"},
            ["--method", "kto"],
            f"{SYSTEM_TURN}{ASKED}⟦Good<",
        ),
        (
            {
                "chosen": "\n\nHuman: Hi\n\nAssistant: It is cold.",
                "rejected": "\n\nHuman: Hi\n\nAssistant: It is warm.",
            },
            ["--chat", "true"],
            f"{ASKED}⟦It is warm.<",
        ),
    ],
    ids=[
        "system column",
        "messages in a cell",
        "prompt beside messages in RL",
        "and in KTO",
        "transcripts",
    ],
)
def test_the_model_sees_what_a_row_of_a_table_says(tmp_path, capsys, row, flags, shown):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    main(["inspect", "--model", str(tiny.folder()), "--data", f"{tmp_path}/rows.csv", *flags])
    assert f"──\n{shown}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("sft", "sft/dolly.json"),
        ("sft", "sft/oasst_messages.jsonl"),
        ("sft", "sft/gsm8k_messages.jsonl"),
        ("sft", "tools/glaive_sharegpt.json"),
        ("sft", "tools/retail_messages.jsonl"),
        ("sft", "gsm8k/train.jsonl"),
        ("sft", "translation/newstest2019-src.eng.txt"),
        ("sft", "translation/newstest2019-ref.deu.txt"),
        ("sft", "translation/newstest2019-ref.zho-CN.txt"),
        ("dpo", "preference/oasst_pairs.jsonl"),
        ("dpo", "preference/pandalm_pairs.jsonl"),
        ("dpo", "preference/orca_openai_format.jsonl"),
        ("grpo", "gsm8k/test.jsonl"),
        ("grpo", "gsm8k/verl_test.parquet"),
    ],
)
def test_real_files_train_as_they_are(shared, real_tokenizer, tmp_path, command, name):
    flags = ["--reward", "gsm8k", *SHORT_RL] if command == "grpo" else []
    assert train(command, shared / "data" / name, tmp_path, *real_tokenizer, *flags)["tokens"] > 0


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("oasst_zh_ranked.json", {"chosen": "output.0", "rejected": "output.-1"}),
        (
            "pandalm_votes.json",
            {
                "answer_a": "response1",
                "answer_b": "response2",
                "winner": [f"annotator{i}" for i in (1, 2, 3)],
            },
        ),
    ],
)
def test_other_real_files_train_with_the_columns_that_the_error_gives(
    shared, tmp_path, capsys, name, columns
):
    path = shared / "data/preference" / name
    with pytest.raises(SystemExit):
        train("dpo", path, tmp_path)
    flags = shlex.split(capsys.readouterr().err.partition(" give ")[2].strip().removesuffix("."))
    assert flags == ["--columns", json.dumps(columns)]
    assert train("dpo", path, tmp_path, *flags)["grad_norm"] > 0
