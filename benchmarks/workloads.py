"""What is timed. Every contender imports this file, so it needs nothing but NumPy."""

import json
import re
import sys
import time
from dataclasses import dataclass, replace

import numpy as np

PAD, EOS, FIRST_WORD = 0, 1, 2
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _qwen3(layers, vocab, dim, ffn, heads, kv_heads, head_dim, tied=True):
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
        "tie_word_embeddings": tied,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
    }


CONFIGS = {
    "small": _qwen3(4, 16384, 256, 768, 4, 2, 64),
    "qwen3-0.6b": _qwen3(28, 151936, 1024, 3072, 16, 8, 128),
    "qwen3-1.7b": _qwen3(28, 151936, 2048, 6144, 16, 8, 128),
    "qwen3-4b": _qwen3(36, 151936, 2560, 9728, 32, 8, 128),
    "qwen3-8b": _qwen3(36, 151936, 4096, 12288, 32, 8, 128, tied=False),
}
# Tunix makes its critic by replacing a head, so PPO runs on models that have one.
CONFIGS |= {
    f"{name}-untied": CONFIGS[name] | {"tie_word_embeddings": False}
    for name in ("small", "qwen3-0.6b")
}

# The lengths of real texts in SmolLM2's tokens, at these percentiles.
PERCENTILES = [0, 10, 25, 50, 75, 90, 97, 99.5]
GSM8K_QUESTIONS = [12, 37, 45, 56, 71, 90, 110, 141]
DOLLY_PROMPTS, DOLLY_ANSWERS = (
    [3, 7, 10, 14, 120, 319, 618, 1098],
    [2, 15, 27, 56, 107, 183, 354, 804],
)
OASST_PROMPTS, OASST_ANSWERS = (
    [2, 11, 23, 88, 244, 438, 756, 1204],
    [4, 21, 49, 122, 256, 406, 643, 884],
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    task: str
    model: str  # one of CONFIGS, with random weights, or a hub id
    rows: int  # in one step
    prompt: int | list  # tokens, or their percentiles
    completion: int | list  # for sampling, the limit
    # The peers that can do the task, each with the rows in a micro-batch that suit it best.
    micro: dict
    stop_rate: float = 0.0  # the model's chance to end at each token
    lora_rank: int = 0
    group: int = 8
    epochs: int = 1  # PPO's, over each batch of rollouts
    beta: float = 0.04
    learning_rate: float = 1e-6
    steps: int = 6
    warmup: int = 2  # steps that are not timed; with 0, the total is reported, not the median
    accelerated: bool = False  # bfloat16 compute, and each peer's fused or compiled path

    def ids(self):
        """Returns a prompt and two answers for each row.

        Each step is sorted by length, which spares the peers padding.
        """
        rng, count = np.random.default_rng(0), self.steps * self.rows
        lengths = np.stack(
            [
                np.interp(
                    rng.uniform(0, 100, count), PERCENTILES, np.broadcast_to(size, len(PERCENTILES))
                )
                for size in (self.prompt, self.completion, self.completion)
            ],
            1,
        ).astype(int)
        widths = lengths[:, 0] + lengths[:, 1 : 2 + (self.task == "dpo")].max(1)
        lengths = lengths[np.lexsort((widths, np.arange(count) // self.rows))]
        return [
            [rng.integers(FIRST_WORD, CONFIGS[self.model]["vocab_size"], n) for n in row]
            for row in lengths
        ]

    def data(self):
        """Returns rows as a user's file would hold them.

        The end token that is added to an answer counts in its length.
        """
        if self.model not in CONFIGS:
            pairs = np.random.default_rng(0).integers(1, 21, (self.steps * self.rows, 2)).tolist()
            return [
                {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
                for a, b in pairs
            ]
        names = {"sft": ["completion"], "read": ["completion"], "dpo": ["chosen", "rejected"]}.get(
            self.task, []
        )
        rows = [
            {"prompt": _text(prompt)}
            | {name: f" {_text(ids[:-1])}" for name, ids in zip(names, answers, strict=False)}
            for prompt, *answers in self.ids()
        ]
        return (
            [{"text": row["prompt"] + row["completion"]} for row in rows]
            if self.trains_on_prompts
            else rows
        )

    @property
    def trains_on_prompts(self):
        return self.task == "sft" and isinstance(self.prompt, int)

    def batches(self):
        rows = self.data()
        return [rows[start : start + self.rows] for start in range(0, len(rows), self.rows)]


def _text(ids):
    return " ".join(f"w{i}" for i in ids)


def reward(prompts, completions, answer=None, **_):
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    if answer is None:
        return [text.count("7") / 100 for text in texts]
    return [
        float(re.findall(r"\d+", text)[-1:] == [str(gold)])
        for text, gold in zip(texts, answer, strict=True)
    ]


def _both(tunix, trl):
    return {"tunix": tunix, "trl": trl}


def _suite(grpo, sft, dpo, rare_stop):
    """The workloads that every kind of device runs, from its three with fixed lengths."""
    long = replace(grpo, micro=_both(1, 1), steps=4)
    real = {"rows": 32, "steps": 12, "warmup": 4}
    files = replace(grpo, model="qwen3-0.6b", steps=4, warmup=1)
    ragged = {
        "prompt": GSM8K_QUESTIONS,
        "completion": 4 * rare_stop,
        "stop_rate": 1 / rare_stop,
        "steps": 10,
        "warmup": 4,
    }
    ppo = replace(
        grpo,
        task="ppo",
        model=f"{grpo.model}-untied",
        rows=8 * grpo.rows,
        micro={"tunix": 4},
        steps=10,
    )
    return {
        "grpo": grpo,
        "grpo-ragged": replace(grpo, **ragged),
        "grpo-long-prompts": replace(long, rows=grpo.rows // 4, prompt=2048),
        "grpo-long-completions": replace(
            long, rows=grpo.rows // 4, group=2, completion=4096, steps=3
        ),
        "grpo-lora": replace(grpo, lora_rank=16),
        "ppo": ppo,
        "ppo-ragged": replace(ppo, **ragged),
        "sft": sft,
        "sft-real": replace(sft, prompt=DOLLY_PROMPTS, completion=DOLLY_ANSWERS, **real),
        "dpo": dpo,
        "dpo-real": replace(
            dpo, prompt=OASST_PROMPTS, completion=OASST_ANSWERS, **real | {"rows": dpo.rows}
        ),
        **{
            f"sample-{rows}": replace(grpo, task="sample", rows=rows, steps=4, warmup=1)
            for rows in (1, 32, 512)
        },
        "load": replace(files, task="load"),
        "export": replace(files, task="export", micro={"trl": 1}),
        "checkpoint": replace(files, task="checkpoint", micro={"trl": 1}),
        "read": replace(
            grpo,
            task="read",
            rows=20_000,
            prompt=DOLLY_PROMPTS,
            completion=DOLLY_ANSWERS,
            micro={"trl": 1},
            steps=1,
            warmup=0,
        ),
    }


_GRPO = Workload(task="grpo", model="small", rows=4, prompt=128, completion=64, micro=_both(1, 1))
_SFT = replace(_GRPO, task="sft", rows=8, completion=128, micro=_both(4, 4), steps=10)
_CPU = _suite(_GRPO, _SFT, replace(_SFT, task="dpo", completion=64), 64)
_CPU |= {name: replace(_CPU[name], micro=_both(1, 1)) for name in ("sft-real", "dpo-real")}
_CPU["sums"] = replace(
    _GRPO,
    model=SMOLLM2,
    completion=16,
    beta=0.0,
    learning_rate=1e-5,
    steps=20,
    warmup=0,
    micro={"trl": 4},
)

_GRPO = replace(
    _GRPO,
    model="qwen3-0.6b",
    rows=32,
    prompt=256,
    completion=256,
    micro=_both(2, 2),
    accelerated=True,
)
_SFT = replace(_GRPO, task="sft", prompt=512, completion=512, micro=_both(8, 16), steps=10)
_GPU = _suite(_GRPO, _SFT, replace(_SFT, task="dpo", completion=256, micro=_both(4, 8)), 256)
_GPU["grpo-1.7b"] = replace(_GRPO, model="qwen3-1.7b", micro=_both(1, 1))
_GPU["sft-lora-8b"] = replace(_SFT, model="qwen3-8b", lora_rank=16, micro=_both(1, 2))

WORKLOADS = {"cpu": _CPU, "gpu": _GPU}


class Clock:
    """Marks the end of each step, and prints the seconds between marks for the parent process."""

    def __init__(self):
        self.start()

    def start(self):
        self.marks = [time.perf_counter()]

    def mark(self):
        self.marks.append(time.perf_counter())

    def time(self, step, inputs):
        self.start()
        for one in inputs:
            step(one)
            self.mark()

    def report(self, version, **more):
        print(json.dumps({"version": version, "seconds": np.diff(self.marks).tolist(), **more}))


def from_command_line():
    """A contender's workload, its model's folder, and an empty folder to write in."""
    return Workload(**json.loads(sys.argv[1])), sys.argv[2], sys.argv[3]


def write_rows(work, folder):
    with open(path := f"{folder}/rows.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(json.dumps(row) + "\n" for row in work.data())
    return path
