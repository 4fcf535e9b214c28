import json
import shutil
import subprocess
import sys

import pytest

from tests import tiny
from tunix_like.cli.commands import COMMANDS
from tunix_like.cli.main import main
from tunix_like.config import inputs

ONE_DEVICE = ["--mesh", '{"fsdp": 1}']
RL_COMMANDS = [
    name for name, command in COMMANDS.items() if inputs.ClusterArguments in command.settings
]


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").open()]


@pytest.mark.smoke
def test_grpo_trains_and_its_config_reruns_the_job(folder, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("q\n1+1\n2+2\n")
    (tmp_path / "mine.py").write_text(
        "def size(completions):\n    return [len(c) for c in completions]\n"
    )
    flags = ["--model", str(folder), *ONE_DEVICE]
    flags += ["--data", f"{tmp_path}/rows.csv", "--columns", '{"prompt": "q"}']
    flags += ["--reward", f"{tmp_path}/mine.py:size", "--max_tokens_to_generate", "8"]
    flags += ["--max_steps", "2", "--batch_size", "2", "--learning_rate", "1e-2"]
    main(["grpo", *flags, "--output_dir", f"{tmp_path}/a"])
    assert "step 2/2" in capsys.readouterr().err
    main(["grpo", "--config", f"{tmp_path}/a/config.yaml", "--output_dir", f"{tmp_path}/b"])
    assert len(losses(tmp_path / "a")) == 2 and losses(tmp_path / "a") == losses(tmp_path / "b")

    generate = ["generate", "--model", f"{tmp_path}/a/model", *ONE_DEVICE]
    generate += ["--max_tokens_to_generate", "4"]
    main([*generate, "--data", "sums:test", "--output", f"{tmp_path}/new/out.jsonl"])
    assert len((tmp_path / "new/out.jsonl").read_bytes().splitlines()) == 64
    main([*generate, "--prompt", "007: yes"])
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_step", "2"], "Unknown flag --max_step. Did you mean --max_steps?"),
        (["--batch_size", "many"], "batch_size"),
        (["--batch_size", "0"], "batch_size must be at least 1"),
        (["--data", "absent.jsonl"], "no file absent.jsonl"),
        (["--model", "./absent"], "no model folder"),
        (["--reward", "exact"], "Unknown reward 'exact'"),
        (["--max_prompt_length", "5"], "max_prompt_length is 5"),
        (["--config", "typo.yaml"], "betta"),
        (["--output_dir", "null"], "Give --output_dir"),
        (["--mesh", '{"fsdp": 64}'], "needs 64 devices, and there are 8"),
        (["--data", "rows.jsonl"], """give --columns '{"prompt": "query"}'"""),
        (
            ["--data", "rows.jsonl", "--columns", '{"prompt": "qeury"}'],
            "no column 'qeury'. There are: query, answer",
        ),
        (["--chat_template", "untemplated"], "untemplated has no chat template"),
        (["--keep_best"], "--eval_data"),
    ],
)
def test_a_mistake_is_one_line(folder, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"query": "1 + 1", "answer": 2}')
    tiny.write_tokenizer(shutil.copytree(folder, tmp_path / "untemplated"), eos_token="<|im_end|>")
    (tmp_path / "typo.yaml").write_text("betta: 0\n")
    valid = ["--model", str(folder), "--reward", "last_number", "--output_dir", "out", *ONE_DEVICE]
    if "--data" not in flags:
        valid += ["--data", "sums"]
    with pytest.raises(SystemExit) as stopped:
        main(["grpo", *valid, *flags])
    lines = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and len(lines) == 1 and message in lines[0]
    assert not (tmp_path / "out").exists()


def test_help_does_not_import_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tunix_like", "grpo", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--num_generations" in done.stdout
    assert " jax\n" not in done.stderr


@pytest.mark.parametrize("command", RL_COMMANDS)
def test_each_rl_command_trains(folder, tmp_path, command):
    flags = ["--data", "sums", "--reward", "[last_number, length]"]
    flags += ["--reward_options", '{"length": {"target": 2}}']
    flags += ["--max_steps", "1", "--batch_size", "2"]
    flags += ["--num_generations", "2", "--max_tokens_to_generate", "4"]
    main([command, "--model", str(folder), "--output_dir", str(tmp_path), *flags, *ONE_DEVICE])
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["rewards/length"] == -2


@pytest.mark.parametrize("with_reference", [True, False])
def test_the_reinforce_recipe_runs_on_aligned_files_with_a_plugin(folder, tmp_path, with_reference):
    (tmp_path / "en.txt").write_text("A {cat}.\nA dog.\n")
    (tmp_path / "de.txt").write_text("Eine Katze.\nEin Hund.\n")
    (tmp_path / "plugin.py").write_text(
        "from tunix_like.registry import register_scorer\n\n"
        "@register_scorer('size')\n"
        "def size(completions, source):\n"
        "    return [len(text) for text in source]\n"
    )
    data = {"source": f"{tmp_path}/en.txt"}
    flags = ["--config", "examples/recipes/reinforce.yaml", "--model", str(folder), *ONE_DEVICE]
    if with_reference:
        data["reference"] = f"{tmp_path}/de.txt"
    else:
        flags += ["--plugins", f"{tmp_path}/plugin.py", "--reward", "size", "--beta", "0"]
    flags += ["--data", json.dumps(data), "--output_dir", f"{tmp_path}/out"]
    flags += ["--max_steps", "1", "--batch_size", "2", "--max_tokens_to_generate", "4"]
    main(["reinforce", *flags])
    assert ("kl" in json.loads((tmp_path / "out/metrics.jsonl").read_text())) == with_reference
    assert "alone.\\n\\nA {cat}." in (tmp_path / "out/samples.jsonl").read_text()
