"""Takes a few steps of SFT and of GRPO on a random model, to test accuracy and speed.

Each trial runs with the default settings and again in float32 with plain attention, and compares
the two runs.
"""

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
from tunix_like.models.language_model import LanguageModel
from tunix_like.rl.cluster import RLCluster
from tunix_like.runs.loading import load

STEPS = 3
NUM_GENERATIONS = 8
TRAINING = TrainingConfig(learning_rate=1e-5, progress=False)
PLAIN_FLOAT32: dict[str, Any] = {"compute_dtype": "float32", "attention": "plain"}
# The largest error that passes, by the compute type. It is relative for a loss or a gradient's
# norm, and absolute for the log-prob of a sampled token.
TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}

# What a rollout engine returns from one call: a group of samples for each request.
Rollouts = list[list[Sample]]


@dataclass(frozen=True)
class Size:
    """The size of the model, which has Qwen3's architecture, and of a step's batch.

    Attributes:
        sequences: The number of sequences for each device.
        length: The number of tokens in a sequence. In GRPO, half of them are the prompt.
    """

    layers: int
    dim: int
    vocab: int
    sequences: int
    length: int

    @property
    def config(self) -> dict[str, Any]:
        """The contents of the model's config.json."""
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
    def weight_count(self) -> int:
        """The number of weights that each token is multiplied with."""
        per_layer = 12 * self.dim**2  # Attention has 3 dim^2 weights, and the MLP has 9 dim^2.
        return self.layers * per_layer + self.vocab * self.dim

    def texts(self, count: int, length: int) -> list[str]:
        """Returns random texts of `length` tokens each."""
        rng = np.random.default_rng(0)
        token_ids = rng.integers(random_model.FIRST_WORD, self.vocab, (count, length))
        return [" ".join(f"w{i}" for i in ids) for ids in token_ids]


def size_for_this_machine() -> Size:
    if jax.default_backend() == "cpu":
        return Size(layers=2, dim=256, vocab=4096, sequences=16, length=128)
    return Size(layers=4, dim=2048, vocab=32768, sequences=32, length=256)


@dataclass(frozen=True)
class Outcome:
    """What a trial found.

    Attributes:
        errors: The worst error over the steps, by the name of the quantity that was compared.
        speed: A phrase for the report, on the last step with the default settings.
    """

    errors: dict[str, float]
    speed: str


def sft(folder: Path, size: Size, limits: Limits) -> Outcome:
    """Compares SFT's loss and gradient norm with those in float32, and times the update."""
    # The learner adds an end token to each text.
    texts = size.texts(size.sequences * jax.device_count(), size.length - 1)
    rows = [{"text": text} for text in texts]

    def train(**load_options: Any) -> list[Metrics]:
        gc.collect()  # An earlier learner's memory is needed now.
        model, tokenizer = load(folder, **load_options)
        learner = SFTLearner(model, tokenizer, training_config=TRAINING)
        return [learner.step(rows) for _ in range(STEPS)]

    found = train()
    expected = train(**PLAIN_FLOAT32)
    errors = {name: _relative_error(found, expected, name) for name in ("loss", "grad_norm")}

    tokens_per_second = found[-1]["tokens"] / found[-1]["seconds/update"]
    # A weight takes two operations a token in the forward pass, and four in the backward pass.
    flops = 6 * size.weight_count * tokens_per_second
    share = flops / (limits.flops * jax.device_count())
    return Outcome(errors, f"trains {tokens_per_second:,.0f} tokens/s, {share:.0%} of the limit")


def grpo(folder: Path, size: Size, limits: Limits) -> Outcome:
    """Compares GRPO's gradient norm and sampled log-probs with float32's, and times decoding."""
    length = size.length // 2  # This is the length of both the prompt and the completion.
    prompt_count = size.sequences // NUM_GENERATIONS * jax.device_count()
    rows = [{"prompt": text} for text in size.texts(prompt_count, length)]
    recorded: list[Rollouts] = []

    def train(replays: bool, **load_options: Any) -> list[Metrics]:
        gc.collect()  # An earlier learner's memory is needed now.
        model, tokenizer = load(folder, **load_options)
        codec = ChatCodec(tokenizer)
        engine = _ReplayingEngine(recorded) if replays else _RecordingEngine(codec, recorded)
        cluster = RLCluster(model, tokenizer, rollout_engine=engine)
        config = GRPOConfig(num_generations=NUM_GENERATIONS)
        rollout_config = RolloutConfig(max_tokens_to_generate=length)
        learner = GRPOLearner(cluster, config, _count_sevens, TRAINING, rollout_config)
        return [learner.step(rows) for _ in range(STEPS)]

    found = train(replays=False)
    expected = train(replays=True, **PLAIN_FLOAT32)
    # The float32 run scores the first run's samples, so its gap is the first sampler's error.
    sampler_gaps = [metrics["sampler_gap"] for metrics in expected]
    errors = {
        "grad_norm": _relative_error(found, expected, "grad_norm"),
        "sampled log-probs": float(np.max(sampler_gaps)),  # Unlike `max`, this keeps a NaN.
    }

    seconds = found[-1]["seconds/rollout"] / length
    share = _least_seconds_per_token(size, limits) / seconds
    return Outcome(errors, f"samples a token in {1e3 * seconds:.2f} ms, {share:.0%} of the limit")


class _RecordingEngine(Engine):
    """Samples as usual, and appends each call's result to a list."""

    def __init__(self, codec: ChatCodec, recorded: list[Rollouts]) -> None:
        super().__init__(codec)
        self._recorded = recorded

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> Rollouts:
        rollouts = super().generate(requests, config)
        self._recorded.append(rollouts)
        return rollouts


@dataclass
class _ReplayingEngine:
    """Returns another run's samples, so that the two runs can be compared step by step."""

    recorded: list[Rollouts]

    def update_weights(self, model: LanguageModel) -> None:
        pass

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> Rollouts:
        return self.recorded.pop(0)


def _count_sevens(completions: list[str]) -> list[float]:
    """This reward differs between random completions, so the gradient is not zero."""
    return [text.count("7") for text in completions]


def _least_seconds_per_token(size: Size, limits: Limits) -> float:
    """A decode step must read each weight once, and multiply it with each sequence's token."""
    bytes_per_weight = 4 if jax.default_backend() == "cpu" else 2
    reading = size.weight_count * bytes_per_weight / limits.bandwidth
    multiplying = 2 * size.weight_count * size.sequences / limits.flops
    return max(reading, multiplying)


def _relative_error(found: list[Metrics], expected: list[Metrics], name: str) -> float:
    """Returns a metric's worst relative error over the steps, or infinity if one is not finite."""
    errors = [
        abs(found_step[name] / expected_step[name] - 1)
        for found_step, expected_step in zip(found, expected, strict=True)
    ]
    if not all(math.isfinite(error) for error in errors):
        return math.inf
    return max(errors)
