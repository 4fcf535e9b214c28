"""A few steps of SFT and of GRPO on a random model, with the default settings and again in plain float32."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tunix_like.config.rl import GRPOConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.diagnostics import random_model
from tunix_like.diagnostics.machine import Limits
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, Sample
from tunix_like.learners.by_config import GRPOLearner
from tunix_like.learners.sft import SFTLearner
from tunix_like.metrics import Metrics
from tunix_like.models.hf.load import load
from tunix_like.models.language_model import LanguageModel
from tunix_like.rl.cluster import RLCluster

STEPS = 3
GROUP = 8
TRAINING = TrainingConfig(learning_rate=1e-5, progress=False)
IN_FLOAT32: dict[str, Any] = {"compute_dtype": "float32", "attention": "plain"}
# The relative error allowed in a loss or a gradient's norm, and the absolute one in a sampled token's log-prob.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Size:
    """Of the model, which has Qwen3's architecture, and of the work for each device."""

    layers: int
    dim: int
    vocab: int
    sequences: int
    length: int  # half of it is the prompt in GRPO

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "qwen3",
            "num_hidden_layers": self.layers,
            "hidden_size": self.dim,
            "intermediate_size": 3 * self.dim,
            "num_attention_heads": self.dim // 128,
            "num_key_value_heads": self.dim // 256,
            "head_dim": 128,
            "vocab_size": self.vocab,
            "tie_word_embeddings": True,
            "eos_token_id": random_model.EOS,
        }

    @property
    def weights(self) -> int:
        """The number of weights that each token is multiplied with."""
        return self.layers * 12 * self.dim**2 + self.vocab * self.dim

    def texts(self, count: int, length: int) -> list[str]:
        ids = np.random.default_rng(0).integers(
            random_model.FIRST_WORD, self.vocab, (count, length)
        )
        return [" ".join(f"w{i}" for i in row) for row in ids]


def size_for_this_machine() -> Size:
    return (
        Size(2, 256, 4096, 16, 128)
        if jax.default_backend() == "cpu"
        else Size(4, 2048, 32768, 32, 256)
    )


@dataclass(frozen=True)
class Outcome:
    errors: dict[str, float]  # each is the worst over the steps
    speed: str


def sft(folder: Path, size: Size, limits: Limits) -> Outcome:
    rows = [
        {"text": text} for text in size.texts(size.sequences * jax.device_count(), size.length - 1)
    ]

    def run(**options: Any) -> list[Metrics]:
        gc.collect()  # an earlier learner's memory is needed now
        learner = SFTLearner(*load(folder, **options), training_config=TRAINING)
        return [learner.step(rows) for _ in range(STEPS)]

    found, expected = run(), run(**IN_FLOAT32)
    rate = found[-1]["tokens"] / found[-1]["seconds/update"]
    share = 6 * size.weights * rate / (limits.flops * jax.device_count())
    errors = {name: _relative_error(found, expected, name) for name in ("loss", "grad_norm")}
    return Outcome(errors, f"trains {rate:,.0f} tokens/s, {share:.0%} of the limit")


class _Recording(Engine):
    def __init__(self, codec: ChatCodec, samples: list[list[list[Sample]]]) -> None:
        super().__init__(codec)
        self._samples = samples

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        self._samples.append(super().generate(requests, config))
        return self._samples[-1]


@dataclass
class _Replaying:
    """Gives the float32 run the other run's samples, so that the two can be compared step by step."""

    samples: list[list[list[Sample]]]

    def update_weights(self, model: LanguageModel) -> None:
        pass

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        return self.samples.pop(0)


def _sevens(completions: list[str]) -> list[float]:
    return [text.count("7") for text in completions]


def grpo(folder: Path, size: Size, limits: Limits) -> Outcome:
    length, samples = size.length // 2, list[list[list[Sample]]]()
    rows = [
        {"prompt": text}
        for text in size.texts(size.sequences // GROUP * jax.device_count(), length)
    ]

    def run(**options: Any) -> list[Metrics]:
        gc.collect()
        model, tokenizer = load(folder, **options)
        engine = _Replaying(samples) if options else _Recording(ChatCodec(tokenizer), samples)
        cluster = RLCluster(model, tokenizer, rollout_engine=engine)
        sampling = RolloutConfig(max_tokens_to_generate=length)
        learner = GRPOLearner(
            cluster, GRPOConfig(num_generations=GROUP), _sevens, TRAINING, sampling
        )
        return [learner.step(rows) for _ in range(STEPS)]

    found, expected = run(), run(**IN_FLOAT32)
    errors = {
        "grad_norm": _relative_error(found, expected, "grad_norm"),
        "sampled log-probs": float(np.max([step["sampler_gap"] for step in expected])),
    }
    seconds = found[-1]["seconds/rollout"] / length
    itemsize = 4 if jax.default_backend() == "cpu" else 2
    least = max(
        size.weights * itemsize / limits.bandwidth, 2 * size.weights * size.sequences / limits.flops
    )
    return Outcome(
        errors, f"samples a token in {1e3 * seconds:.2f} ms, {least / seconds:.0%} of the limit"
    )


def _relative_error(found: list[Metrics], expected: list[Metrics], name: str) -> float:
    errors = [
        abs(ours[name] / theirs[name] - 1) for ours, theirs in zip(found, expected, strict=True)
    ]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf
