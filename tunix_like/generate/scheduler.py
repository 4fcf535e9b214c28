"""Continuous batching: decides, in plain Python, which completion runs in which slot."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import arrays, sharding
from tunix_like.generate import kv_cache, programs, stopping
from tunix_like.generate.capacity import Capacity
from tunix_like.generate.draw import SamplingParams, key_data
from tunix_like.generate.prefix_index import Prefix
from tunix_like.generate.protocol import Request
from tunix_like.generate.slots import PendingSample, SampleGroup, Shard
from tunix_like.models import dora
from tunix_like.models.decoder import Decoder
from tunix_like.shapes import WIDTH_MULTIPLE, bucket, floor_power_of_two, pad

# Each batch size is another compilation. So the batch shrinks in large strides, and only while
# this many tokens may still come.
SHRINK_FACTOR = 4
FEWEST_SLOTS = 8
SHRINK_HORIZON = 32
# The host looks for stop strings, and for new requests, after this many tokens.
STEPS_BETWEEN_CHECKS = 16


class _PrefillTask(NamedTuple):
    """A group whose prompt, apart from a cached prefix, is still to be prefilled."""

    entry: int
    group: SampleGroup
    prefix: Prefix

    @property
    def length(self) -> int:
        return len(self.group.prompt) - self.prefix.length


class Scheduler:
    """Gives free slots to waiting requests and, once none waits, shrinks the batch as samples end.

    Args:
        continuing: If true, requests arrive over time and extend earlier ones. A prompt then stays
            in the cache after its request has ended.
    """

    def __init__(
        self,
        model: Decoder,
        codec: ChatCodec,
        config: RolloutConfig,
        capacity: Capacity,
        continuing: bool,
    ) -> None:
        self.model = model.without_source()
        if model.source.lora and model.source.lora.use_dora:
            dora.fix_gains(self.model)
        self.config = config
        self.shards: list[Shard] = []
        self._codec = codec
        self._continuing = continuing
        self._waiting: collections.deque[SampleGroup] = collections.deque()
        self._params = arrays.put(SamplingParams.of(config, codec.token_count), model.mesh)
        self._prompt_cache: list[kv_cache.Cache] = []
        self._completion_cache: list[kv_cache.Cache] = []
        self.restart(capacity)

    def submit(self, request: Request) -> list[PendingSample]:
        """Queues a request. Calls of `advance` then fill the samples that this returns."""
        samples = [PendingSample(seed) for seed in request.seeds]
        self._enqueue(request.prompt, samples, has_siblings=len(samples) > 1)
        return samples

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting) or any(self.slots)

    @property
    def slots(self) -> list[PendingSample | None]:
        """The slots of all shards, in the order of the cache."""
        return [sample for shard in self.shards for sample in shard.slots]

    def advance(self) -> None:
        """Admits and prefills what there is room for, and makes one call to the decode loop."""
        capacity = self.capacity
        with sharding.using(self.model.mesh):
            if not self._completion_cache:
                model = self.model
                self._prompt_cache = kv_cache.allocate(
                    model, capacity.entries, capacity.entry_width
                )
                self._completion_cache = kv_cache.allocate(
                    model, capacity.slots, capacity.slot_width
                )
            if self._waiting and len(self.slots) < capacity.slots:
                arriving = sum(len(group.samples) for group in self._waiting)
                self._resize(self._most_live_on_a_shard() + arriving)
            self._prefill_all(self._admit())
            if any(self.slots):
                if self._may_shrink() and not self._waiting:
                    self._resize(self._most_live_on_a_shard())
                self._decode(self._min_live())

    def restart(self, capacity: Capacity) -> None:
        """Drops the cache, and queues each unfinished sample afresh. It draws the same tokens."""
        running = [group for shard in self.shards for group in shard.entries if group]
        groups = [*running, *self._waiting]
        count = sharding.shard_count(self.model.mesh)
        self.capacity = capacity
        self.shards = [
            Shard(capacity.entries // count, capacity.slots // count, self._continuing)
            for _ in range(count)
        ]
        self._prompt_cache = []
        self._completion_cache = []
        self._waiting.clear()
        for group in groups:
            unfinished = [sample for sample in group.samples if not sample.finish_reason]
            for sample in unfinished:
                sample.tokens = []
                sample.log_probs = []
            self._enqueue(group.prompt, unfinished, group.has_siblings)

    def _enqueue(
        self, prompt: Sequence[int], samples: list[PendingSample], has_siblings: bool
    ) -> None:
        size = self.capacity.group_size
        for start in range(0, len(samples), size):
            self._waiting.append(SampleGroup(prompt, samples[start : start + size], has_siblings))

    def _admit(self) -> list[dict[int, SampleGroup]]:
        """Moves waiting groups onto shards. Returns each shard's new groups, by their entries."""
        admitted: dict[Shard, dict[int, SampleGroup]] = {shard: {} for shard in self.shards}
        while self._waiting:
            group = self._waiting[0]
            roomy = [shard for shard in self.shards if shard.has_room_for(group)]
            if not roomy:
                break
            # The shard that holds the most of the prompt already is best, and then the emptiest.
            shard = max(roomy, key=lambda s: (s.longest_prefix(group.prompt).length, s.free_slots))
            entry = shard.admit(group, self.capacity.group_size)
            admitted[shard][entry] = self._waiting.popleft()
        return list(admitted.values())

    def _prefill_all(self, admitted: list[dict[int, SampleGroup]]) -> None:
        """Prefills the admitted groups in batches of like length, longest first."""
        while any(admitted):
            # Prefixes are looked up afresh, since the last batch may have written over one.
            tasks_by_shard = []
            for shard, groups in zip(self.shards, admitted, strict=True):
                tasks = [
                    _PrefillTask(entry, group, shard.longest_prefix(group.prompt))
                    for entry, group in groups.items()
                ]
                tasks_by_shard.append(sorted(tasks, key=lambda task: -task.length))
            longest = max(tasks[0].length for tasks in tasks_by_shard if tasks)
            width = bucket(longest, 2, least=WIDTH_MULTIPLE)
            affordable = floor_power_of_two(self.capacity.prefill_tokens / width)
            count = min(affordable, bucket(max(map(len, tasks_by_shard))))

            batch = [tasks[:count] for tasks in tasks_by_shard]
            self._prefill(batch, count, width)
            for groups, tasks in zip(admitted, batch, strict=True):
                for task in tasks:
                    del groups[task.entry]
        self._release_finished()

    def _prefill(self, tasks_by_shard: list[list[_PrefillTask]], count: int, width: int) -> None:
        """Prefills up to `count` prompts on each shard, and draws their samples' first tokens."""
        size = len(self.shards) * count
        tokens = np.zeros((size, width), np.int32)
        seeds = np.zeros((size, self.capacity.group_size, 2), np.uint32)
        no_entry = len(self.shards[0].entries)
        entries = np.full(size, no_entry, np.int32)
        lengths = np.ones(size, np.int32)
        prefix_entries = np.zeros(size, np.int32)
        starts = np.zeros(size, np.int32)

        tasks: dict[int, _PrefillTask] = {}
        for shard_index, shard_tasks in enumerate(tasks_by_shard):
            tasks |= dict(enumerate(shard_tasks, shard_index * count))
        for i, task in tasks.items():
            group = task.group
            entries[i] = task.entry
            lengths[i] = task.length
            prefix_entries[i], starts[i] = task.prefix
            tokens[i, : task.length] = group.prompt[task.prefix.length :]
            seeds[i, : len(group.samples)] = [key_data(sample.seed) for sample in group.samples]
            if prefixes := self.shards[i // count].prefixes:
                prefixes.record(task.entry, group.prompt, group.has_siblings)

        positions = (starts[:, None] + np.arange(width, dtype=np.int32)).ravel()
        layout = kv_cache.Prefill(
            positions, entries, lengths, prefix_entries if starts.any() else None
        )
        inputs = arrays.put((tokens.ravel(), layout, seeds), self.model.mesh, "batch")
        device_tokens, layout, device_seeds = inputs
        x, self._prompt_cache = programs.prefill(
            self.model, device_tokens, layout, self._prompt_cache
        )
        drawn = programs.first_tokens(self.model.head, x, device_seeds, self._params)
        first_tokens, log_probs = arrays.fetch(drawn)
        for i, task in tasks.items():
            for j, sample in enumerate(task.group.samples):
                self._extend(sample, [int(first_tokens[i, j])], [float(log_probs[i, j])])

    def _may_shrink(self) -> bool:
        """Returns whether enough tokens may still come for a smaller batch to pay."""
        shortest = min(len(sample.tokens) for sample in self.slots if sample)
        return self.config.max_tokens_to_generate - shortest >= SHRINK_HORIZON

    def _min_live(self) -> int:
        """Returns the number of live slots at which the decode loop is to return to the host."""
        live = [sample for sample in self.slots if sample]
        if self._waiting or self._continuing:  # Something can use a slot or a result at once.
            an_eighth = max(len(self.slots) // 8, 1)
            return max(len(live) - an_eighth, 0)
        if not self._may_shrink():
            return 0
        next_size = len(self.shards) * _next_size_down(len(self.shards[0].slots))
        # With no more left than that, the batch has not shrunk only because one shard has too many.
        return next_size if next_size < len(live) else len(live) // 2

    def _most_live_on_a_shard(self) -> int:
        return max(len(shard.slots) - shard.free_slots for shard in self.shards)

    def _resize(self, wanted: int) -> None:
        """Gives each shard the smallest batch size that has `wanted` slots, or else the largest."""
        size = self.capacity.slots // len(self.shards)
        while wanted <= _next_size_down(size):
            size = _next_size_down(size)
        if size == len(self.shards[0].slots):
            return
        kept_by_shard = []
        for shard in self.shards:
            kept = [i for i, sample in enumerate(shard.slots) if sample]
            shard.slots = [shard.slots[i] for i in kept] + [None] * (size - len(kept))
            kept_by_shard.append(kept)
        index = arrays.put(pad(kept_by_shard, np.int32, size).ravel(), self.model.mesh, "batch")
        for layer, cache in enumerate(self._completion_cache):
            if cache is not None:
                self._completion_cache[layer] = kv_cache.take(cache, index)

    def _decode(self, min_live: int) -> None:
        slots, sharing = self._decode_inputs()
        needs_checks = self.config.stop_strings or self._continuing
        self._completion_cache, decoded = programs.decode(
            self.model,
            self._prompt_cache,
            self._completion_cache,
            *arrays.put((slots, sharing), self.model.mesh, "batch"),
            self._params,
            np.int32(STEPS_BETWEEN_CHECKS if needs_checks else programs.MAX_STEPS),
            np.int32(min_live),
            self.capacity.dequantized_layers,
        )
        decoded = arrays.fetch(decoded)
        counts = (decoded.length - slots.length).tolist()
        tokens = decoded.tokens[: max(counts)].T.tolist()
        log_probs = decoded.log_probs[: max(counts)].T.tolist()
        for i, sample in enumerate(self.slots):
            if sample:
                self._extend(sample, tokens[i][: counts[i]], log_probs[i][: counts[i]])
        self._release_finished()

    def _decode_inputs(self) -> tuple[programs.Slots, kv_cache.PromptSharing]:
        """Returns what the decode loop must know of each slot and entry, shard after shard."""
        idle = PendingSample(seed=0)
        samples = [sample or idle for sample in self.slots]
        latest = np.array([s.tokens[-1] if s.tokens else 0 for s in samples], np.int32)
        lengths = np.array([len(sample.tokens) for sample in samples], np.int32)
        cells = np.array([sample.cell for sample in samples], np.int32)
        seeds = np.array([key_data(sample.seed) for sample in samples], np.uint32)
        is_live = lengths > 0

        group_size = self.capacity.group_size
        groups = [group for shard in self.shards for group in shard.entries]
        prompt_lengths = np.array([len(group.prompt) if group else 0 for group in groups], np.int32)
        entries_per_shard = len(self.shards[0].entries)
        shard, local_slot = np.divmod(np.arange(len(samples)), len(self.shards[0].slots))
        slot_of_cell = np.zeros((len(self.shards), entries_per_shard * group_size), np.int32)
        slot_of_cell[shard[is_live], cells[is_live]] = local_slot[is_live]
        own_prompt_lengths = prompt_lengths[shard * entries_per_shard + cells // group_size]
        return (
            programs.Slots(latest, lengths, own_prompt_lengths, is_live, seeds),
            kv_cache.PromptSharing(prompt_lengths, slot_of_cell.reshape(-1, group_size), cells),
        )

    def _extend(self, sample: PendingSample, tokens: list[int], log_probs: list[float]) -> None:
        stopping.extend(sample, tokens, log_probs, self.config, self._codec)

    def _release_finished(self) -> None:
        for shard in self.shards:
            shard.release_finished()


def _next_size_down(size: int) -> int:
    """Returns the next smaller batch size for a shard, or 0 if there is none."""
    smaller = max(size // SHRINK_FACTOR, FEWEST_SLOTS)
    return smaller if 2 * smaller <= size else 0
