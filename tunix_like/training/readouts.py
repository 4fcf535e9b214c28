"""Readouts, which turn the head's result for each target into the numbers that a loss needs.

A readout is a pytree. Its type is compiled in, and its fields are not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.batching.packing import MicroBatch
from tunix_like.devices import sharding
from tunix_like.kernels.head import token_log_probs
from tunix_like.models.language_model import Head
from tunix_like.models.modules import Hidden

# Float32 arrays by name, such as "log_probs", with one value for each target.
Outputs = dict[str, Float[Array, "..."]]
Targets = Int[Array, " tokens"]


class Readout(Protocol):
    @property
    def names(self) -> tuple[str, ...]:
        """The keys of its outputs."""

    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        """Takes the residual stream at the position before each target."""


class LogProbs(NamedTuple):
    temperature: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        return ("log_probs",)

    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        log_probs, _ = token_log_probs(head(x), targets, self.temperature, False)
        return {"log_probs": log_probs}


class LogProbsAndEntropy(NamedTuple):
    temperature: float = 1.0

    @property
    def names(self) -> tuple[str, ...]:
        return ("log_probs", "entropy")

    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        log_probs, entropy = token_log_probs(head(x), targets, self.temperature, True)
        return {"log_probs": log_probs, "entropy": entropy}


class WithAccuracy(NamedTuple):
    """Adds "is_likeliest" to a readout of log-probs: 1 where greedy decoding gives the target."""

    readout: Readout

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.readout.names, "is_likeliest")

    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        logits = head(x)
        outputs = self.readout(lambda _: logits, x, targets)
        # The softmax has found the largest logit already, while an argmax would take another pass.
        target_logits = jnp.take_along_axis(logits, targets[:, None], 1, mode="promise_in_bounds")
        is_largest = target_logits[:, 0] >= logits.max(-1)
        # Under a head that starts at zero, all tokens tie.
        beats_chance = outputs["log_probs"] > math.log(1.001 / logits.shape[1])
        return outputs | {"is_likeliest": (is_largest & beats_chance).astype(jnp.float32)}


class Scores(NamedTuple):
    """Reads a scalar head: a reward model's score, or a critic's value."""

    @property
    def names(self) -> tuple[str, ...]:
        return ("scores",)

    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        return {"scores": sharding.constrain(head(x)[:, 0], "batch")}


@dataclass(frozen=True)
class PerChunk:
    """Stands for readouts that hold something of the micro-batch, such as a teacher's states."""

    names: tuple[str, ...]
    readouts_for: Callable[[MicroBatch], list[Readout]]
