"""Sizes the caches for a set of requests from the memory that is free."""

import collections
import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import memory, sharding
from tunix_like.generate import cache
from tunix_like.kernels.cached_attention import KEY_BLOCK
from tunix_like.models import footprint
from tunix_like.models.snapshot import Snapshot
from tunix_like.shapes import bucket, floor_power_of_two, round_up

# For each request, the length of its prompt and the number of its samples.
Demand = Sequence[tuple[int, int]]

# For each data shard. Past these, a larger batch is no faster.
MOST_SLOTS = {"cpu": 128, "gpu": 1024, "tpu": 512}
PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 8192}
# Sampling with top-k or top-p holds the float32 logits this many times over.
LOGIT_COPIES = 4
TPU_LANES = 128
# Expanded weights are one large allocation, which needs room beyond its own size.
EXPANDED_SHARE = 0.8


@dataclass(frozen=True)
class Capacity:
    slots: int  # completions decoded at once, on all data shards together
    slot_width: int
    rows: int  # prompts held at once, likewise
    row_width: int
    seats: int  # completions that share one row
    prefill_tokens: int  # at once, on each data shard
    expanded_layers: int = (
        0  # of a quantised model, those whose weights are held in the compute type while it decodes
    )


def choose(
    model: Snapshot,
    demand: Demand,
    config: RolloutConfig,
    spare_bytes: int,
    has_run_out: bool = False,
) -> Capacity:
    """Fits the caches into `spare_bytes`. Once memory has run out, `decode_batch_size` is only an upper bound."""
    shards, platform = sharding.shard_count(model.mesh), sharding.platform(model.mesh)
    counts = [count for _, count in demand]
    longest = max(length for length, _ in demand)
    row_width = bucket(longest, least=KEY_BLOCK)
    is_short = config.max_tokens_to_generate < KEY_BLOCK and platform != "tpu"
    slot_width = round_up(config.max_tokens_to_generate, 16 if is_short else KEY_BLOCK)
    # With fewer prompts than shards, a prompt's samples are split, and each piece has a row on its own shard.
    samples_per_shard = math.ceil(sum(counts) / shards)
    usual_count = min(statistics.median_high(counts), samples_per_shard)

    def with_slots(slots: int) -> Capacity:
        """Sizes everything by the slots on one shard."""
        seats = min(usual_count, slots)
        groups = math.ceil(sum(math.ceil(count / seats) for count in counts) / shards)
        # Stragglers keep their prompt's row, so there are twice as many rows as full ones would need.
        rows = min(bucket(groups, 2), 2 * math.ceil(slots / seats), slots)
        prefill_tokens = min(PREFILL_TOKENS[platform], bucket(rows) * row_width)
        return Capacity(slots * shards, slot_width, rows * shards, row_width, seats, prefill_tokens)

    most_slots = (
        math.ceil(config.decode_batch_size / shards)
        if config.decode_batch_size
        else MOST_SLOTS[platform]
    )
    slots = min(bucket(round_up(samples_per_shard, usual_count), 2), most_slots)
    if config.decode_batch_size and not has_run_out:
        return _with_expanded_layers(model, with_slots(slots), spare_bytes)
    while slots > 1 and device_bytes(model, with_slots(slots)) > spare_bytes:
        slots = _next_size_down(slots)
    needed = device_bytes(model, with_slots(slots))
    memory.require_fit(
        needed <= spare_bytes,
        f"One completion of {config.max_tokens_to_generate} tokens after a prompt of {longest} needs "
        f"{needed / 2**30:.2f} GiB, and a device has {max(spare_bytes, 0) / 2**30:.2f} GiB free. "
        "Lower max_tokens_to_generate, or use more devices.",
    )
    return _with_expanded_layers(model, with_slots(slots), spare_bytes)


def _with_expanded_layers(model: Snapshot, capacity: Capacity, spare_bytes: int) -> Capacity:
    """XLA writes a quantised weight out in full for each product. Memory that the caches leave spares it that."""
    quantised = sum(map(footprint.is_quantised, model.layers))
    larger = (replace(capacity, expanded_layers=count) for count in range(quantised, 0, -1))
    return next(
        (one for one in larger if device_bytes(model, one) <= EXPANDED_SHARE * spare_bytes),
        capacity,
    )


def _next_size_down(slots: int) -> int:
    """Goes down the ladder 1024, 768, 512, 384 and so on."""
    power = floor_power_of_two(slots - 1)
    return power * 3 // 2 if power * 3 // 2 < slots else power


def cache_bytes(model: Snapshot, capacity: Capacity) -> int:
    """The bytes that one device holds of all layers' caches."""
    tensor, platform = sharding.shard_count(model.mesh, "heads"), sharding.platform(model.mesh)
    total = 0
    for mixer, layers in collections.Counter(layer.mixer for layer in model.spec.layers).items():
        row, slot = (
            _row_bytes(mixer, width, model.compute_dtype, platform)
            for width in (capacity.row_width, capacity.slot_width)
        )
        pieces = tensor if getattr(mixer, "kv_heads", 1) % tensor == 0 else 1
        total += layers * (capacity.rows * row + capacity.slots * slot) // pieces
    return total // sharding.shard_count(model.mesh)


def device_bytes(model: Snapshot, capacity: Capacity) -> int:
    """What sampling takes on one device at its peak, apart from the weights."""
    shards, caches = sharding.shard_count(model.mesh), cache_bytes(model, capacity)
    # A prompt's first tokens are drawn together, and the prompts of a prefill are padded to a power of two.
    samples = max(capacity.slots // shards, bucket(capacity.rows // shards) * capacity.seats)
    tensor = sharding.shard_count(model.mesh, "vocab")
    logits = (
        LOGIT_COPIES
        * 4
        * model.spec.vocab_size
        * samples
        / (tensor if samples % tensor == 0 else 1)
    )
    tokens = max(capacity.prefill_tokens, capacity.row_width)
    prefill = footprint.layer_scratch(model, tokens, tokens, capacity.row_width, backward=False)
    resizing = caches / len(model.spec.layers)  # the batch changes size a layer at a time
    expanded = sum(
        footprint.whole_matrices(model, part) for part in model.layers[: capacity.expanded_layers]
    )
    decoding = (
        logits
        + expanded
        + footprint.gathered_head(model)
        + footprint.layer_scratch(model, samples, 0, 0, False)
    )
    return int(caches + max(decoding, prefill, resizing))


@functools.cache
def _row_bytes(mixer: Any, width: int, dtype: Any, platform: str) -> int:
    """A TPU pads an array's last axis to its lanes, so a head of 64 takes the room of 128."""
    lanes = TPU_LANES if platform == "tpu" else 1
    state = jax.tree.leaves(jax.eval_shape(lambda: cache.empty(mixer, 1, width, dtype)))
    return sum(
        math.prod(x.shape[:-1]) * round_up(x.shape[-1], lanes) * x.dtype.itemsize for x in state
    )
