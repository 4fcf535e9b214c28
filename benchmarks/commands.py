"""Times whole processes: imports, --help, and short jobs with a cold and a warm cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import random_model, workloads

CLI = [sys.executable, "-m", "tunix_like"]


def show(title, command, scratch):
    """Twice, with one compilation cache. `{}` in the command stands for a new folder."""
    environment, seconds = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=scratch)}, []
    for _ in range(2):
        arguments, began = (
            [part.format(tempfile.mkdtemp(dir=scratch)) for part in command],
            time.perf_counter(),
        )
        subprocess.run(arguments, env=environment, check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    print(f"{title:28} {seconds[0]:6.2f} s, and again {seconds[1]:6.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--tunix", metavar="PYTHON", help="an interpreter that has Tunix")
    parser.add_argument("--trl", metavar="PYTHON", help="an interpreter that has TRL")
    args, suite = parser.parse_args(), workloads.WORKLOADS["cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("small", "qwen3-0.6b"):
            random_model.write(Path(scratch, name), workloads.CONFIGS[name])
        small, large = (["--model", f"{scratch}/{name}"] for name in ("small", "qwen3-0.6b"))
        texts = ["--data", workloads.write_rows(suite["read"], tempfile.mkdtemp(dir=scratch))]
        prompts = ["--data", workloads.write_rows(replace(suite["grpo"], steps=2), scratch)]
        sampling = ["--max_tokens_to_generate", "64"]
        run = ["--output_dir", "{}", "--max_steps", "2", "--batch_size", "4"]
        commands = {
            "import tunix_like": [sys.executable, "-c", "import tunix_like"],
            "import GRPOLearner": [sys.executable, "-c", "from tunix_like import GRPOLearner"],
            "grpo --help": [*CLI, "grpo", "--help"],
            "inspect 20,000 rows": [*CLI, "inspect", *small, *texts],
            "load and export 0.6B": [*CLI, "export", *large, "--output_dir", "{}"],
            "generate": [*CLI, "generate", *small, *prompts, *sampling],
            "two steps of sft": [*CLI, "sft", *small, *texts, *run],
            "two steps of grpo": [
                *CLI,
                "grpo",
                *small,
                *prompts,
                *run,
                *sampling,
                "--reward",
                "benchmarks/workloads.py:reward",
            ],
        }
        if args.tunix:
            commands["Tunix: import GRPOLearner"] = [
                args.tunix,
                "-c",
                "from tunix import GRPOLearner",
            ]
        if args.trl:
            commands["TRL: import GRPOTrainer"] = [args.trl, "-c", "from trl import GRPOTrainer"]
            commands["TRL: grpo --help"] = [str(Path(args.trl).with_name("trl")), "grpo", "--help"]
        for title, command in commands.items():
            show(title, command, scratch)


if __name__ == "__main__":
    main()
