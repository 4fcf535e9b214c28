"""Writes one of the workloads' models with random weights.

Usage: python -m benchmarks.random_model NAME FOLDER [STOP_RATE]
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.workloads import CONFIGS, EOS
from tunix_like.diagnostics import random_model

CONSTANT = 1024


def write(folder, config, stop_rate=0.0):
    """With a `stop_rate`, the end token has that probability after any text.

    All other tokens share the rest. The first hidden unit is then a constant that dwarfs the
    others. No layer writes to it, and the head reads it.
    """

    def adjust(name, weight):
        if "embed_tokens" in name:
            weight[:, 0], weight[EOS, 0] = CONSTANT, 2 * CONSTANT
        elif "lm_head" in name:
            weight[:, 0], weight[EOS, 0] = 0, CONSTANT
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
        elif name == "model.norm.weight":
            odds = (config["vocab_size"] - 1) * stop_rate / (1 - stop_rate)
            weight[0] = np.log(odds) / (CONSTANT * np.sqrt(config["hidden_size"]))

    random_model.write(folder, config, adjust if stop_rate else None)


if __name__ == "__main__":
    write(Path(sys.argv[2]), CONFIGS[sys.argv[1]], *map(float, sys.argv[3:]))
