"""The fewest floating-point operations that a step needs: each unique token once, no padding."""

import numpy as np

from benchmarks.workloads import CONFIGS

# Forward passes' worth, through the layers and through the head. A backward pass counts two, and
# one with LoRA.
PASSES = {"sample": (1, 1), "sft": (3, 3), "dpo": (4, 4), "grpo": (5, 5), "ppo": (8, 5)}


def per_step(work):
    """Returns the median over the timed steps, or None for a task that runs no model.

    The lengths of sampled completions are drawn at random.
    """
    if work.task not in PASSES or work.model not in CONFIGS:
        return None
    config, rng = CONFIGS[work.model], np.random.default_rng(0)
    dim, depth = config["hidden_size"], config["num_hidden_layers"]
    queries, keys = (
        config["head_dim"] * config[name] for name in ("num_attention_heads", "num_key_value_heads")
    )
    weights = depth * dim * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    layers, head = (count - bool(work.lora_rank) for count in PASSES[work.task])

    def row(prompt, *answers):
        lengths = np.array([len(answer) for answer in answers[: 1 + (work.task == "dpo")]])
        lengths = lengths.repeat(work.group if work.task == "grpo" else 1)
        if work.stop_rate:
            lengths = np.minimum(rng.geometric(work.stop_rate, len(lengths)), work.completion)
        pairs = len(prompt) ** 2 / 2 + (lengths * (len(prompt) + lengths / 2)).sum()
        scored = lengths.sum() + len(prompt) * work.trains_on_prompts
        through_layers = (len(prompt) + lengths.sum()) * weights + pairs * depth * 2 * queries
        return 2 * (layers * through_layers + head * scored * dim * config["vocab_size"])

    return float(
        np.median(
            np.reshape([row(*ids) for ids in work.ids()], (work.steps, -1)).sum(1)[work.warmup :]
        )
    )
