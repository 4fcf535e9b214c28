"""The forward pass over one micro-batch: the model's body, and then its head in chunks.

Given a `Tape` as the runner, the same code is also the record for the backward pass.
"""

import functools
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tunix_like.batching.packing import MicroBatch
from tunix_like.devices import sharding
from tunix_like.models import lora
from tunix_like.models._stages import call_compiled
from tunix_like.models.decoder import Decoder
from tunix_like.models.dropout import Dropout, token_seeds
from tunix_like.models.language_model import Head, LanguageModel, Residual, Runner
from tunix_like.models.modules import Linear
from tunix_like.training.readouts import Outputs, PerChunk, Readout, Targets

Tree = TypeVar("Tree")

BY_SHARD = ("batch",)


def forward(
    model: LanguageModel,
    micro_batch: MicroBatch,
    readout: Readout | PerChunk,
    run: Runner = call_compiled,
    expert_costs: Float[Array, " experts"] | None = None,
    dropout_seed: np.uint32 | None = None,
) -> list[Outputs]:
    """Returns the readout of each chunk, without waiting for the devices.

    With a `dropout_seed`, the model's adapters get the dropout of its `LoRAConfig`.
    """
    chunks = micro_batch.chunks
    if isinstance(readout, PerChunk):
        readouts = readout.readouts_for(micro_batch)
    else:
        readouts = [readout] * len(chunks)
    heads = [model.head] * len(chunks)
    if dropout_seed is not None:
        model, heads = _with_dropout(model, micro_batch, dropout_seed)
    states = source_states(model, micro_batch, run)
    return [
        run(_HeadStage(head, chunk_readout, expert_costs), residual, chunk.targets)
        for chunk, head, residual, chunk_readout in zip(
            chunks, heads, states, readouts, strict=True
        )
    ]


def source_states(
    model: LanguageModel, micro_batch: MicroBatch, run: Runner = call_compiled
) -> list[Residual]:
    """Returns, for each chunk, the last layer's output at the position before each target."""
    residual = model.forward(micro_batch.tokens, micro_batch.layout, run=run).residual
    return [run(_GatherStage(chunk.sources), residual) for chunk in micro_batch.chunks]


def _with_dropout(
    model: LanguageModel, micro_batch: MicroBatch, seed: np.uint32
) -> tuple[LanguageModel, list[Head]]:
    """Returns a copy of the model, and a head for each chunk, with masks for this micro-batch."""
    assert isinstance(model, Decoder) and model.source.lora
    rate = model.source.lora.dropout
    seeds = token_seeds(seed, micro_batch.tokens, micro_batch.layout.positions)
    model = model.shallow_copy()
    for salt, (path, adapter) in enumerate(lora.adapters(model).items(), start=1):
        if path not in lora.TABLES:  # An embedding's input is a token, which is never dropped.
            assert isinstance(adapter, Linear)
            adapter.dropout = Dropout(seeds, np.uint32(salt), rate)

    heads: list[Head] = []
    for chunk in micro_batch.chunks:
        head = model.head
        if head.adapter.is_adapted:
            source_seeds = call_compiled(_GatherStage(chunk.sources), seeds)
            head = replace(head, dropout=Dropout(source_seeds, np.uint32(0), rate))
        heads.append(head)
    return model, heads


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GatherStage:
    """It is a stage of its own, so that the head's program depends only on the chunk's size."""

    sources: Int[Array, " targets"]

    def __call__(self, by_token: Tree) -> Tree:
        return jax.tree.map(lambda x: _gather(x, self.sources, len(x)), by_token)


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
