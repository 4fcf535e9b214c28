"""The forward pass over one micro-batch: the model's body, and then its head in chunks.

Given a `Tape` as the runner, the same code is also the record for the backward pass.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.batching.packing import MicroBatch
from tunix_like.devices import sharding
from tunix_like.models._stages import call_compiled
from tunix_like.models.language_model import Head, LanguageModel, Residual, Runner
from tunix_like.training.readouts import Outputs, PerChunk, Readout, Targets

BY_SHARD = ("batch",)


def forward(
    model: LanguageModel,
    micro_batch: MicroBatch,
    readout: Readout | PerChunk,
    run: Runner = call_compiled,
    expert_costs: Float[Array, " experts"] | None = None,
) -> list[Outputs]:
    """Returns the readout of each chunk, without waiting for the devices."""
    chunks = micro_batch.chunks
    if isinstance(readout, PerChunk):
        readouts = readout.readouts_for(micro_batch)
    else:
        readouts = [readout] * len(chunks)
    states = source_states(model, micro_batch, run)
    return [
        run(_HeadStage(model.head, chunk_readout, expert_costs), residual, chunk.targets)
        for chunk, residual, chunk_readout in zip(chunks, states, readouts, strict=True)
    ]


def source_states(
    model: LanguageModel, micro_batch: MicroBatch, run: Runner = call_compiled
) -> list[Residual]:
    """Returns, for each chunk, the last layer's output at the position before each target."""
    residual = model.forward(micro_batch.tokens, micro_batch.layout, run=run).residual
    return [run(_GatherStage(chunk.sources), residual) for chunk in micro_batch.chunks]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GatherStage:
    """It is a stage of its own, so that the head's program depends only on the chunk's size."""

    sources: Int[Array, " targets"]

    def __call__(self, residual: Residual) -> Residual:
        return jax.tree.map(lambda x: _gather(x, self.sources, len(x)), residual)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _HeadStage:
    head: Head
    readout: Readout
    expert_costs: Float[Array, " experts"] | None

    def __call__(self, residual: Residual, targets: Targets) -> Outputs:
        outputs = self.readout(self.head, sharding.constrain(residual.x, "batch"), targets)
        if self.expert_costs is not None and residual.routing is not None:
            probabilities = residual.routing[:, 0]
            outputs["balance"] = (probabilities * self.expert_costs).sum(1)
        return outputs


# JAX's own gradient of a `shard_map` would add an all-reduce over the "tp" axis.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _gather(x: Array, indices: Int[Array, " n"], length: int) -> Array:
    """Returns `x[indices]` within each data shard. `length` is that of `x`."""

    def gather_locally(x: Array, indices: Array) -> Array:
        return x.at[indices].get(mode="promise_in_bounds")

    return sharding.per_shard(gather_locally, [BY_SHARD, BY_SHARD], BY_SHARD)(x, indices)


def _gather_forward(x: Array, indices: Array, length: int) -> tuple[Array, Array]:
    return _gather(x, indices, length), indices


def _gather_backward(length: int, indices: Array, gradient: Array) -> tuple[Array, None]:
    def scatter_locally(zeros: Array, indices: Array, gradient: Array) -> Array:
        return zeros.at[indices].add(gradient, mode="promise_in_bounds")

    zeros = jnp.zeros((length, *gradient.shape[1:]), gradient.dtype)
    scatter = sharding.per_shard(scatter_locally, [BY_SHARD] * 3, BY_SHARD)
    return scatter(zeros, indices, gradient), None


_gather.defvjp(_gather_forward, _gather_backward)
