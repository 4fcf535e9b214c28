"""A short run of SFT and then of GRPO, through the command line, that must learn.

It starts from random weights, and the task is to repeat the first word of a prompt. SFT stops
early, so that GRPO has something left to teach.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import random_model, workloads
from tunix_like.cli.main import main as tunix_like

WORDS = 18
HELD_OUT = 256
LEAST_GAIN = 0.1
CONFIG = workloads.CONFIGS["small"] | {"num_hidden_layers": 2, "vocab_size": 128}


def write_rows(path, prompts):
    rows = [
        {"prompt": f"w{a} w{b} w{c}", "completion": f" w{a}", "answer": f"w{a}"}
        for a, b, c in prompts
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(command, output, **flags):
    """Returns the first and the last evaluation."""
    flags |= {"output_dir": output, "progress": False}
    tunix_like(
        [command, *(f"--{name}={value}" for name, value in flags.items() if value is not None)]
    )
    evaluations = [json.loads(line) for line in (output / "eval.jsonl").read_text().splitlines()]
    return evaluations[0], evaluations[-1]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--compute_dtype")
    common = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        random_model.write(scratch / "random", CONFIG)
        prompts = list(itertools.product(range(workloads.FIRST_WORD, WORDS), repeat=3))
        prompts = np.random.default_rng(0).permutation(prompts)
        common["data"] = write_rows(scratch / "train.jsonl", prompts[HELD_OUT:])
        common["eval_data"] = write_rows(scratch / "test.jsonl", prompts[:HELD_OUT])
        before, after = train(
            "sft",
            scratch / "sft",
            model=scratch / "random",
            max_steps=20,
            learning_rate=5e-4,
            **common,
        )
        print(f"SFT: held-out loss {before['eval/loss']:.2f} -> {after['eval/loss']:.2f}")
        settings = {
            "reward": "exact_match",
            "max_tokens_to_generate": 2,
            "max_steps": 60,
            "learning_rate": 3e-4,
        }
        before, after = train(
            "grpo", scratch / "grpo", model=scratch / "sft/model", **settings, **common
        )
        print(f"GRPO: held-out accuracy {before['eval/reward']:.0%} -> {after['eval/reward']:.0%}")
    sys.exit(
        0 if after["eval/reward"] > before["eval/reward"] + LEAST_GAIN else "It did not learn."
    )


if __name__ == "__main__":
    main()
