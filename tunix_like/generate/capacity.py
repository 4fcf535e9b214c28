"""Sizes the caches for a set of requests from the memory that is free."""

import collections
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import sharding
from tunix_like.errors import require
from tunix_like.generate import cache
from tunix_like.kernels.cached_attention import KEY_BLOCK
from tunix_like.models.snapshot import Snapshot
from tunix_like.shapes import bucket, round_up

# For each request, the length of its prompt and the number of its samples.
Demand = Sequence[tuple[int, int]]

# For each data shard. Past these, a larger batch is no faster.
MOST_SLOTS = {"cpu": 128, "gpu": 1024, "tpu": 512}
PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 8192}
# The rest is for activations, and for the copy that is made when the batch shrinks.
CACHE_SHARE = 0.7


@dataclass(frozen=True)
class Capacity:
    slots: int  # completions decoded at once
    slot_width: int
    rows: int  # prompts held at once
    row_width: int
    seats: int  # completions that share one row
    prefill_tokens: int


def choose(model: Snapshot, demand: Demand, config: RolloutConfig, spare_bytes: int) -> Capacity:
    shards, platform = sharding.shard_count(model.mesh), sharding.platform(model.mesh)
    counts = [count for _, count in demand]
    longest = max(length for length, _ in demand)
    row_width = bucket(longest, least=KEY_BLOCK)
    slot_width = round_up(
        config.max_tokens_to_generate,
        16 if config.max_tokens_to_generate < KEY_BLOCK and platform != "tpu" else KEY_BLOCK,
    )

    def with_slots(slots: int) -> Capacity:
        seats = min(statistics.median_high(counts), slots)
        needed = sum(-(-count // seats) for count in counts)
        # Stragglers keep their prompt's row, so there are twice as many rows as full ones would need.
        rows = min(bucket(needed, 2), 2 * -(-slots // seats), slots)
        return Capacity(slots, slot_width, round_up(rows, shards), row_width, seats, PREFILL_TOKENS[platform] * shards)

    slots = round_up(min(bucket(sum(counts), 2), config.decode_batch_size or MOST_SLOTS[platform] * shards), shards)
    while (
        needed := _device_bytes(model, with_slots(slots))
    ) > CACHE_SHARE * spare_bytes and not config.decode_batch_size:
        require(
            slots > shards,
            f"One completion of {config.max_tokens_to_generate} tokens after a prompt of {longest} needs "
            f"{needed / CACHE_SHARE / 2**30:.2f} GiB of cache, and a device has {spare_bytes / 2**30:.2f} GiB free. "
            "Lower max_tokens_to_generate, or use more devices.",
        )
        slots = round_up(slots // 2, shards)
    return with_slots(slots)


def _device_bytes(model: Snapshot, capacity: Capacity) -> int:
    spec, dtype = model.spec, model.compute_dtype
    tensor = sharding.shard_count(model.mesh, "heads")
    caches = 0
    for mixer, count in collections.Counter(layer.mixer for layer in spec.layers).items():
        state = capacity.rows * _row_bytes(mixer, capacity.row_width, dtype) + capacity.slots * _row_bytes(
            mixer, capacity.slot_width, dtype
        )
        caches += count * state // (tensor if getattr(mixer, "kv_heads", 1) % tensor == 0 else 1)
    logits = 3 * 4 * capacity.slots * spec.vocab_size // tensor
    return (caches + logits) // sharding.shard_count(model.mesh)


@functools.cache
def _row_bytes(mixer: Any, width: int, dtype: Any) -> int:
    return sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda: cache.empty(mixer, 1, width, dtype)))
    )
