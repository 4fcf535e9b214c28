"""What is timed. Every contender imports this file, so it needs nothing but NumPy."""

import json
import re
import sys
import time
from dataclasses import dataclass, replace

import numpy as np

PAD, EOS, FIRST_WORD = 0, 1, 2
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _qwen3(layers, vocab, dim, ffn, heads, kv_heads, head_dim):
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "hidden_size": dim,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
    }


CONFIGS = {"small": _qwen3(4, 16384, 256, 768, 4, 2, 64), "qwen3-0.6b": _qwen3(28, 151936, 1024, 3072, 16, 8, 128)}


@dataclass(frozen=True, kw_only=True)
class Workload:
    task: str
    model: str  # one of CONFIGS, with random weights, or a hub id
    rows: int  # in one optimizer step
    prompt: int
    completion: int
    micro: dict  # rows in a micro-batch: each peer's best setting
    group: int = 8
    beta: float = 0.04
    learning_rate: float = 1e-6
    steps: int = 6
    warmup: int = 2  # steps that are not timed; with 0, the total is reported in place of the median
    accelerated: bool = False  # bfloat16 compute, and each peer's fused or compiled path

    def ids(self, length, stream):
        """A row of random ids for each row of each step."""
        shape = (self.steps * self.rows, length)
        return np.random.default_rng(stream).integers(FIRST_WORD, CONFIGS[self.model]["vocab_size"], shape, np.int32)

    def texts(self, length, stream):
        return [" ".join(f"w{i}" for i in row) for row in self.ids(length, stream)]

    def data(self):
        """Rows as a user's file would hold them. The end token that is added to an answer counts in its length."""
        if self.task == "sft":
            return [{"text": text} for text in self.texts(self.prompt + self.completion - 1, 0)]
        if self.task == "dpo":
            sides = zip(self.texts(self.prompt, 0), *(self.texts(self.completion - 1, i) for i in (1, 2)), strict=True)
            return [{"prompt": prompt, "chosen": f" {a}", "rejected": f" {b}"} for prompt, a, b in sides]
        if self.model in CONFIGS:
            return [{"prompt": text} for text in self.texts(self.prompt, 0)]
        pairs = np.random.default_rng(0).integers(1, 21, (self.steps * self.rows, 2)).tolist()
        return [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b} for a, b in pairs]


def reward(prompts, completions, answer=None, **_):
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    if answer is None:
        return [text.count("7") / 100 for text in texts]
    return [float(re.findall(r"\d+", text)[-1:] == [str(gold)]) for text, gold in zip(texts, answer, strict=True)]


_CPU = Workload(task="grpo", model="small", rows=4, prompt=128, completion=64, micro={"tunix": 1, "trl": 1})
_GPU = replace(
    _CPU, model="qwen3-0.6b", rows=32, prompt=256, completion=256, micro={"tunix": 2, "trl": 2}, accelerated=True
)
_SUMS = replace(_CPU, model=SMOLLM2, completion=16, beta=0.0, learning_rate=1e-5, steps=20, warmup=0, micro={"trl": 4})

WORKLOADS = {
    "cpu": {
        "grpo": _CPU,
        "sft": replace(_CPU, task="sft", rows=8, completion=128, micro={"tunix": 4, "trl": 4}, steps=10),
        "dpo": replace(_CPU, task="dpo", rows=8, micro={"tunix": 4, "trl": 4}, steps=10),
        "sums": _SUMS,
    },
    "gpu": {
        "grpo": _GPU,
        "sft": replace(_GPU, task="sft", prompt=512, completion=512, micro={"tunix": 8, "trl": 16}, steps=10),
        "dpo": replace(_GPU, task="dpo", prompt=512, micro={"tunix": 4, "trl": 8}, steps=10),
    },
}


class Clock:
    """Marks the end of each step, and prints the seconds between marks for the parent process."""

    def __init__(self):
        self.marks = [time.perf_counter()]

    def start(self):
        self.marks = [time.perf_counter()]

    def mark(self):
        self.marks.append(time.perf_counter())

    def report(self, version):
        print(json.dumps({"version": version, "seconds": np.diff(self.marks).tolist()}))


def from_command_line():
    """A contender's workload and model folder."""
    return Workload(**json.loads(sys.argv[1])), sys.argv[2]
