"""What a learner needs of a rollout engine: weights and token ids in; ids, log-probs and a finish reason out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.errors import require
from tunix_like.models.snapshot import Snapshot

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """A prompt, and a 64-bit seed for each sample wanted of it. A sample depends on nothing but its own seed."""

    prompt: Sequence[int]
    seeds: Sequence[int]


@dataclass(frozen=True)
class Sample:
    """`tokens` includes the stop token. `log_probs` are at the temperature, before top-k and top-p."""

    tokens: list[int]
    log_probs: list[float]
    finish_reason: FinishReason


class RolloutEngine(Protocol):
    def update_weights(self, weights: Snapshot) -> None:
        """Sample from these weights from now on."""

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        """For each request, a sample for each seed. `config.stop_token_ids` includes the model's own."""


def derive_seed(*path: int) -> int:
    """A seed for one place in a run, such as (seed, step, row, sample)."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1, np.uint64)[0])


def check_samples(
    requests: Sequence[Request], samples: Sequence[Sequence[Sample]]
) -> Sequence[Sequence[Sample]]:
    require(
        [len(drawn) for drawn in samples] == [len(request.seeds) for request in requests]
        and all(
            len(sample.tokens) == len(sample.log_probs) for drawn in samples for sample in drawn
        ),
        "The rollout engine must return a sample for each seed of each request, with a finite log-prob for each token.",
    )
    require(
        all(math.isfinite(sum(sample.log_probs)) for drawn in samples for sample in drawn),
        "The rollout engine must return a finite log-prob for each token, and did not. If the model computes in "
        'float16, it may overflow that: use compute_dtype="float32" (--compute_dtype float32).',
    )
    return samples
