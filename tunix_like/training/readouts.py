"""What the head computes for each scored position. A readout's type is compiled in, and its fields are not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from tunix_like.batching.packing import MicroBatch
from tunix_like.devices import sharding
from tunix_like.kernels.head import token_log_probs
from tunix_like.models.decoder import Ends

Outputs = dict[str, Array]


class Readout(Protocol):
    def __call__(
        self, ends: Ends, x: Float[Array, "pairs d"], targets: Int[Array, " pairs"]
    ) -> Outputs:
        """Float32 arrays with one value for each pair."""


class LogProbs(NamedTuple):
    temperature: float = 1.0

    def __call__(self, ends: Ends, x: Array, targets: Array) -> Outputs:
        return {"log_probs": token_log_probs(ends.logits(x), targets, self.temperature, False)[0]}


class LogProbsAndEntropy(NamedTuple):
    temperature: float = 1.0

    def __call__(self, ends: Ends, x: Array, targets: Array) -> Outputs:
        log_probs, entropy = token_log_probs(ends.logits(x), targets, self.temperature, True)
        return {"log_probs": log_probs, "entropy": entropy}


class Scores(NamedTuple):
    """What a scalar head gives: a reward, or a value."""

    def __call__(self, ends: Ends, x: Array, targets: Array) -> Outputs:
        return {"scores": sharding.constrain(ends.scores(x), "batch")}


@dataclass(frozen=True)
class PerMicroBatch:
    """Stands for a readout that needs something computed from each micro-batch, such as a teacher's states."""

    bind: Callable[[MicroBatch], list[Readout]]  # one for each chunk
