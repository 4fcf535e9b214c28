"""Runs training commands as real processes.

`python -m tests.jobs 20` kills each job at that many random moments.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.numpy

from tests import tiny

STEPS = 12


def flags(command, root, *more):
    rows = [
        row | {"completion": "yes" * (1 + i % 7)}
        for i, row in enumerate(tiny.prompts(30, longest=60))
    ]
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "reward.py").write_text(
        "def size(completions):\n    return [len(text.encode()) for text in completions]\n"
    )
    own = (
        [
            "--reward",
            f"{root}/reward.py:size",
            "--max_tokens_to_generate",
            "8",
            "--num_generations",
            "4",
        ]
        if command == "grpo"
        else []
    )
    common = [
        "--model",
        str(tiny.folder()),
        "--data",
        f"{root}/rows.jsonl",
        "--batch_size",
        "4",
        "--learning_rate",
        "1e-3",
    ]
    return [command, *common, *own, "--max_steps", str(STEPS), "--checkpoint_every", "2", *more]


def start(arguments, output, **options):
    command = [sys.executable, "-m", "tunix_like", *arguments, "--output_dir", str(output)]
    return subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        **options,
    )


def finish(process):
    errors = process.communicate(timeout=600)[1]
    assert process.returncode == 0, errors
    return errors


def logged(output):
    path = output / "metrics.jsonl"
    return (
        [
            json.loads(line)
            for line in path.read_text().splitlines(keepends=True)
            if line.endswith("\n")
        ]
        if path.exists()
        else []
    )


def wait_for(condition, process):
    while not condition() and process.poll() is None:
        time.sleep(0.001)


def outcome(output):
    weights = safetensors.numpy.load_file(output / "model/model.safetensors")
    steps = [(line["step"], line["loss"]) for line in logged(output)]
    samples = (output / "samples.jsonl").read_text() if (output / "samples.jsonl").exists() else ""
    return {name: value.tobytes() for name, value in weights.items()}, steps, samples


def kill_and_resume(command, root, kills, seed=0):
    """Returns how many kills tore a checkpoint. Each finished run must equal an unbroken one."""
    arguments, rng, torn = flags(command, root), random.Random(seed), 0
    finish(start(arguments, root / "unbroken"))
    for first in range(0, kills, 4):
        output, count = root / f"killed{first}", min(kills - first, 4)
        for i, step in enumerate(sorted(rng.sample(range(1, STEPS), count))):
            with start(arguments, output) as process:
                next(line for line in process.stderr if line.startswith("step "))
                wait_for(lambda: len(logged(output)) >= step, process)  # noqa: B023  (called at once)
                if i % 2:
                    wait_for(lambda: any(output.glob("checkpoints/*tmp*")), process)  # noqa: B023
                time.sleep(rng.uniform(0, 0.02))
                process.kill()
            torn += any(output.glob("checkpoints/*tmp*"))
        finish(start(arguments, output))
        assert outcome(output) == outcome(root / "unbroken")
    return torn


if __name__ == "__main__":
    for name in ("sft", "grpo"):
        with tempfile.TemporaryDirectory() as scratch:
            torn = kill_and_resume(name, Path(scratch), int(sys.argv[1]))
            print(f"{name}: identical; {torn} kills fell inside a save", flush=True)
