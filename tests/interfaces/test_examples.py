import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs
from tunix_like.cli.main import main

pytestmark = pytest.mark.interfaces
ROOT = Path(__file__).parents[2]
TINY = "--steps 2 --batch_size 2"
# Each example's flags, and something that it must print.
EXAMPLES = {
    "custom_algorithm": (TINY, "evaluation at step 2"),
    "demo": ("--steps 1", "After 1 steps"),
    "dpo": (TINY, "evaluation at step 0  loss 0.6931"),
    "grpo_gsm8k": (
        f"{TINY} --max_tokens 4 --train_data gsm8k.jsonl --test_data gsm8k.jsonl",
        "Step 2, 4 problems: ",
    ),
    "learning_rate_sweep": (f"{TINY} --rates [0.001,0.01]", "Rate 0.01: held-out loss"),
    "ppo": (TINY, "The trained model is in"),
    "profile_step": ("--batch_size 2", "unaccounted"),
    "reinforce_translation": (
        f"source.txt reference.txt {TINY} --max_tokens 4",
        "The trained model is in",
    ),
    "separate_rollouts": (TINY, "sampled 1 step before"),
    "sft_lora": (f"{TINY} --data pairs.jsonl", "The best evaluation was at step 2"),
    "tools": (f"{TINY} --data gsm8k.jsonl --max_tokens 4", "calls an episode"),
    "tree_search": ("--steps 1 --width 2", "After, the target says"),
}
OURS = r"step \d+/\d+ |evaluation at step |The trained model is in |The best evaluation "
OURS += r"|Training |This is how the model sees |  │|Advice: "
# These tests give SFT a file of pairs, and give one file for both training and evaluation.
OURS += r"|Columns that are not used: rejected\.$|4 of the 4 held-out rows are also training rows"


def start(name, *flags):
    command, environment = (
        [sys.executable, "-m", f"examples.{name}", *flags],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    printed, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    assert [line for line in errors.splitlines() if not re.match(OURS, line)] == []
    return printed + errors


def test_no_example_is_left_out():
    assert {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")} == {
        *EXAMPLES,
        "multi_host",
        "own_model",
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_help_and_runs_without_noise(name, folder, files):
    flags, expected = EXAMPLES[name]
    helping, running = start(name, "--help"), start(name, *flags.split(), "--model", str(folder))
    assert "--model" in finish(helping) and expected in finish(running)


def test_the_example_with_a_model_of_its_own(files, monkeypatch):
    # The example imports transformers itself, which says that PyTorch is missing.
    monkeypatch.setenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    printed = finish(start("own_model", "--steps", "1"))
    assert re.findall(r"^(\w+): \d+% right before", printed, re.M) == ["sft", "dpo", "grpo"]


def test_the_example_for_several_hosts(folder, files):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"{TINY} --coordinator 127.0.0.1:{free.getsockname()[1]} --num_processes 2".split()
    processes = [
        start("multi_host", *flags, "--model", str(folder), "--process_id", str(i))
        for i in range(2)
    ]
    assert [
        f"Host {i} held 1 of 2 shards." in finish(process) for i, process in enumerate(processes)
    ] == [True] * 2


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "examples/recipes").iterdir()), ids=lambda path: path.name
)
def test_a_recipe_runs(recipe, folder, files):
    flags = [
        "--model",
        str(folder),
        "--mesh",
        '{"fsdp": 1}',
        "--max_steps",
        "1",
        "--batch_size",
        "2",
    ]
    flags += ["--max_tokens_to_generate", "4"] if "max_tokens" in recipe.read_text() else []
    flags += (
        ["--data", "gsm8k.jsonl", "--eval_data", "gsm8k.jsonl"] if recipe.stem == "grpo" else []
    )
    main([recipe.stem, "--config", str(recipe), *flags, "--output_dir", "run"])
    assert len(jobs.logged(files / "run")) == 1
