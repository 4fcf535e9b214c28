"""Sizes the KV cache for a set of requests, from the memory that is free."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import memory, sharding
from tunix_like.generate import kv_cache
from tunix_like.kernels.cached_attention import KEY_BLOCK
from tunix_like.models.decoder import Decoder
from tunix_like.models.footprint import FLOAT32_BYTES, DecoderFootprint
from tunix_like.models.spec import AttentionSpec, MixerSpec
from tunix_like.shapes import bucket, floor_power_of_two, round_up

# These are for each data shard. Past them, a larger batch is no faster.
MOST_SLOTS = {"cpu": 128, "gpu": 1024, "tpu": 512}
PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 8192}
# Sampling with top-k or top-p holds the float32 logits this many times over.
LOGIT_COPIES = 4
TPU_LANES = 128
# Dequantised weights are one large allocation, which needs room beyond its own size.
DEQUANTIZED_SHARE = 0.8

# For each request, the length of its prompt and the number of its samples.
Demand = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Capacity:
    """The sizes that sampling is compiled for. Slots and entries count all data shards together."""

    slots: int  # The completions that are decoded at once.
    slot_width: int
    entries: int  # The prompts that are held at once.
    entry_width: int
    group_size: int  # The most completions that share one entry.
    prefill_tokens: int  # The tokens that each data shard prefills at once.
    dequantized_layers: int = 0  # These hold their weights in the compute type while decoding.


def choose(
    model: Decoder,
    demand: Demand,
    config: RolloutConfig,
    spare_bytes: int,
    has_run_out: bool = False,
) -> Capacity:
    """Fits the cache into `spare_bytes`.

    Once memory `has_run_out`, the user's `decode_batch_size` is only an upper bound.
    """
    shards = sharding.shard_count(model.mesh)
    platform = sharding.platform(model.mesh)
    footprint = SamplingFootprint(model)
    counts = [samples for _, samples in demand]
    longest = max(prompt_length for prompt_length, _ in demand)
    entry_width = bucket(longest, least=KEY_BLOCK)
    is_short = config.max_tokens_to_generate < KEY_BLOCK and platform != "tpu"
    slot_width = round_up(config.max_tokens_to_generate, 16 if is_short else KEY_BLOCK)
    # With fewer prompts than shards, a prompt's samples are split, and each piece has an entry.
    samples_per_shard = math.ceil(sum(counts) / shards)
    usual_count = min(statistics.median_high(counts), samples_per_shard)

    def with_slots(slots: int) -> Capacity:
        """Sizes everything by the slots on one shard."""
        group_size = min(usual_count, slots)
        groups = math.ceil(sum(math.ceil(count / group_size) for count in counts) / shards)
        # A straggler keeps its prompt's entry, so there are twice as many as full groups need.
        entries = min(bucket(groups, 2), 2 * math.ceil(slots / group_size), slots)
        prefill_tokens = min(PREFILL_TOKENS[platform], bucket(entries) * entry_width)
        return Capacity(
            slots * shards, slot_width, entries * shards, entry_width, group_size, prefill_tokens
        )

    most_slots = MOST_SLOTS[platform]
    if config.decode_batch_size:
        most_slots = math.ceil(config.decode_batch_size / shards)
    slots = min(bucket(round_up(samples_per_shard, usual_count), 2), most_slots)
    if has_run_out or not config.decode_batch_size:
        while slots > 1 and footprint.peak_bytes(with_slots(slots)) > spare_bytes:
            slots = _next_size_down(slots)
        needed = footprint.peak_bytes(with_slots(slots))
        memory.require_fit(
            needed <= spare_bytes,
            f"One completion of {config.max_tokens_to_generate} tokens after a prompt of {longest} "
            f"needs {needed / 2**30:.2f} GiB, and a device has {max(spare_bytes, 0) / 2**30:.2f} "
            "GiB free. Lower max_tokens_to_generate, or use more devices.",
        )
    return _with_dequantized_layers(footprint, with_slots(slots), spare_bytes)


def _next_size_down(slots: int) -> int:
    """Goes down the series 1024, 768, 512, 384 and so on."""
    power = floor_power_of_two(slots - 1)
    halfway = power * 3 // 2
    return halfway if halfway < slots else power


def _with_dequantized_layers(
    footprint: "SamplingFootprint", capacity: Capacity, spare_bytes: int
) -> Capacity:
    """XLA writes a quantised weight out in full for each product. Spare memory saves it that."""
    for count in range(footprint.quantized_layers, 0, -1):
        candidate = replace(capacity, dequantized_layers=count)
        if footprint.peak_bytes(candidate) <= DEQUANTIZED_SHARE * spare_bytes:
            return candidate
    return capacity


class SamplingFootprint:
    """Estimates the bytes that sampling takes on one device, apart from the weights."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._passes = DecoderFootprint(model)
        self._shards = sharding.shard_count(model.mesh)
        self._tp = sharding.shard_count(model.mesh, "heads")
        kinds = self._passes.kinds.values()
        self.quantized_layers = sum(kind.layer_count for kind in kinds if kind.is_quantised)

    def peak_bytes(self, capacity: Capacity) -> int:
        """Returns the cache, and the most that decoding, prefill or resizing adds to it."""
        passes = self._passes
        layers = self._model.spec.layers
        cache = self.cache_bytes(capacity)

        # The first tokens of a prefill are drawn together, for a power of two of prompts.
        first_tokens = bucket(capacity.entries // self._shards) * capacity.group_size
        samples = max(capacity.slots // self._shards, first_tokens)
        logits = LOGIT_COPIES * FLOAT32_BYTES * self._model.vocab_size * samples
        if samples % self._tp == 0:  # The samples are then dealt out along "tp" too.
            logits //= self._tp
        dequantized = layers[: capacity.dequantized_layers]
        decoding = (
            logits
            + sum(passes.kinds[layer].matrix_bytes for layer in dequantized)
            + passes.gathered_head
            + passes.layer_scratch(samples, cells=0, width=0, backward=False)
        )
        tokens = max(capacity.prefill_tokens, capacity.entry_width)
        prefill = passes.layer_scratch(tokens, tokens, capacity.entry_width, backward=False)
        resizing = cache / len(layers)  # The batch changes size one layer at a time.
        return int(cache + max(decoding, prefill, resizing))

    def cache_bytes(self, capacity: Capacity) -> int:
        """Returns the bytes that one device holds of all layers' caches."""
        dtype = self._model.compute_dtype
        platform = sharding.platform(self._model.mesh)
        total = 0
        for kind in self._passes.kinds.values():
            mixer = kind.spec.mixer
            prompts = capacity.entries * _entry_bytes(mixer, capacity.entry_width, dtype, platform)
            slots = capacity.slots * _entry_bytes(mixer, capacity.slot_width, dtype, platform)
            is_sharded = isinstance(mixer, AttentionSpec) and mixer.kv_heads % self._tp == 0
            total += kind.layer_count * (prompts + slots) // (self._tp if is_sharded else 1)
        return total // self._shards


@functools.cache
def _entry_bytes(mixer: MixerSpec, width: int, dtype: np.dtype, platform: str) -> int:
    """A TPU pads an array's last axis to its lanes, so a head of 64 takes the room of 128."""
    lanes = TPU_LANES if platform == "tpu" else 1
    entry = jax.eval_shape(lambda: kv_cache.empty(mixer, 1, width, dtype))
    return sum(
        math.prod(x.shape[:-1]) * round_up(x.shape[-1], lanes) * x.dtype.itemsize
        for x in jax.tree.leaves(entry)
    )
