"""What the head computes for each scored position. A readout's type is compiled in, and its fields are not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float

from tunix_like import sharding
from tunix_like.kernels.head import token_log_probs
from tunix_like.models.decoder import Ends
from tunix_like.training.packing import Chunk, MicroBatch

Outputs = dict[str, Array]


class Readout(Protocol):
    def __call__(self, ends: Ends, x: Float[Array, "t d"], chunk: Chunk) -> Outputs:
        """Float32 arrays with one value for each pair in the chunk."""


def at_sources(x: Float[Array, "t d"], chunk: Chunk) -> Float[Array, "pairs d"]:
    def local(x: Array, sources: Array) -> Array:
        return x.at[sources].get(mode="promise_in_bounds")

    return sharding.per_shard(local, [("batch",), ("batch",)], ("batch",))(x, chunk.sources)


class LogProbs(NamedTuple):
    temperature: float = 1.0

    def __call__(self, ends: Ends, x: Array, chunk: Chunk) -> Outputs:
        logits = ends.logits(at_sources(x, chunk))
        return {"log_probs": token_log_probs(logits, chunk.targets, self.temperature, False)[0]}


class LogProbsAndEntropy(NamedTuple):
    temperature: float = 1.0

    def __call__(self, ends: Ends, x: Array, chunk: Chunk) -> Outputs:
        logits = ends.logits(at_sources(x, chunk))
        return dict(
            zip(("log_probs", "entropy"), token_log_probs(logits, chunk.targets, self.temperature, True), strict=True)
        )


class Scores(NamedTuple):
    """What a scalar head gives: a reward, or a value."""

    def __call__(self, ends: Ends, x: Array, chunk: Chunk) -> Outputs:
        return {"scores": sharding.constrain(ends.scores(at_sources(x, chunk)), "batch")}


@dataclass(frozen=True)
class PerMicroBatch:
    """Stands for a readout that needs something computed from each micro-batch, such as a teacher's states."""

    bind: Callable[[MicroBatch], Readout]
