"""What a learner needs of a rollout engine.

A model and token ids go in. Token ids, log-probs and a finish reason come out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.errors import require
from tunix_like.models.language_model import LanguageModel

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """A prompt, and a 64-bit seed for each sample wanted of it. No other seed affects a sample."""

    prompt: Sequence[int]
    seeds: Sequence[int]


@dataclass(frozen=True)
class Sample:
    """A completion, with its stop token.

    Its log-probs are at the temperature, before top-k and top-p.
    """

    tokens: list[int]
    log_probs: list[float]
    finish_reason: FinishReason


class RolloutEngine(Protocol):
    def update_weights(self, model: LanguageModel, /) -> None:
        """Takes the actor, as an NNX module in the compute type, to sample from from now on."""

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        """Returns a sample for each seed of each request. The stop ids include the model's own."""


def derive_seed(*path: int) -> int:
    """Returns a seed for one place in a run, such as (seed, step, row, sample)."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1, np.uint64)[0])


def check_samples(
    requests: Sequence[Request], groups: Sequence[Sequence[Sample]]
) -> Sequence[Sequence[Sample]]:
    """Returns what an engine gave for these requests, if it is complete and finite."""
    samples = [sample for group in groups for sample in group]
    has_all_samples = list(map(len, groups)) == [len(request.seeds) for request in requests]
    require(
        has_all_samples and all(len(sample.tokens) == len(sample.log_probs) for sample in samples),
        "The rollout engine must return a sample for each seed of each request, "
        "with a finite log-prob for each token.",
    )
    require(
        all(math.isfinite(sum(sample.log_probs)) for sample in samples),
        "The rollout engine must return a finite log-prob for each token, and did not. "
        "If the model computes in float16, it may overflow that: "
        'use compute_dtype="float32" (--compute_dtype float32).',
    )
    return groups
