"""Decides, in plain Python, which completion runs in which slot."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from tunix_like import sharding
from tunix_like.config.rollout import RolloutConfig
from tunix_like.generate import cache, programs
from tunix_like.generate.capacity import Capacity
from tunix_like.generate.protocol import FinishReason, Request
from tunix_like.kernels.sampling import Sampling
from tunix_like.models.snapshot import Snapshot
from tunix_like.shapes import bucket, floor_power_of_two, round_up

# Each batch size is another compilation, so the batch shrinks in large strides, and only with time left to gain.
SHRINK_FACTOR = 4
FEWEST_SLOTS = 8
SHRINK_HORIZON = 32
STEPS_BETWEEN_TEXT_CHECKS = 16


@dataclass(eq=False)
class Stream:
    """One completion in the making."""

    seed: int
    seat: int = 0
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(eq=False)
class Group:
    """Streams that share one row of the prompt cache."""

    prompt: Sequence[int]
    streams: list[Stream]


class Scheduler:
    """Gives free slots to waiting requests and, once none waits, shrinks the batch as completions end.

    Args:
        find_stop: Given tokens and how many of them were checked before, how many to keep if a stop string ends them.
    """

    def __init__(
        self,
        model: Snapshot,
        config: RolloutConfig,
        capacity: Capacity,
        token_count: int,
        find_stop: Callable[[list[int], int], int | None],
    ) -> None:
        self.model, self.config, self.capacity, self.find_stop = model, config, capacity, find_stop
        self.shards = sharding.shard_count(model.mesh)
        self.waiting: collections.deque[Group] = collections.deque()
        self.rows: list[Group | None] = [None] * capacity.rows
        self.slots: list[Stream | None] = [None] * capacity.slots
        stop_ids = np.full(bucket(len(config.stop_token_ids), least=8), -1, np.int32)
        stop_ids[: len(config.stop_token_ids)] = config.stop_token_ids
        how = Sampling(
            np.float32(config.temperature), np.int32(config.top_k), np.float32(config.top_p), np.int32(token_count)
        )
        self.rules = sharding.put(programs.Rules(how, stop_ids, np.int32(config.max_tokens_to_generate)), model.mesh)
        mixers = [layer.mixer for layer in model.spec.layers]
        with sharding.using(model.mesh):
            self.prompts = [cache.allocate(m, capacity.rows, capacity.row_width, model.compute_dtype) for m in mixers]
            self.own = [cache.allocate(m, capacity.slots, capacity.slot_width, model.compute_dtype) for m in mixers]

    def submit(self, request: Request) -> list[Stream]:
        streams, seats = [Stream(seed) for seed in request.seeds], self.capacity.seats
        self.waiting.extend(Group(request.prompt, streams[i : i + seats]) for i in range(0, len(streams), seats))
        return streams

    def run(self) -> None:
        """Finishes everything that was submitted."""
        while self.waiting or any(self.slots):
            with sharding.using(self.model.mesh):
                self._admit()
                if any(self.slots):
                    self._decode(self._shrink())

    def _admit(self) -> None:
        admitted = {}
        free = [i for i, stream in enumerate(self.slots) if stream is None][::-1]
        for row in [i for i, group in enumerate(self.rows) if group is None]:
            if not self.waiting or len(self.waiting[0].streams) > len(free):
                break
            self.rows[row] = admitted[row] = self.waiting.popleft()
            for column, stream in enumerate(admitted[row].streams):
                stream.seat = row * self.capacity.seats + column
                self.slots[free.pop()] = stream
        rows = sorted(admitted, key=lambda row: -len(admitted[row].prompt))
        while rows:
            width = bucket(len(admitted[rows[0]].prompt), 2, least=32)
            count = min(floor_power_of_two(self.capacity.prefill_tokens / width), bucket(len(rows)))
            count = round_up(count, self.shards)
            self._prefill({row: admitted[row] for row in rows[:count]}, count, width)
            rows = rows[count:]
        self._release()

    def _prefill(self, groups: dict[int, Group], count: int, width: int) -> None:
        tokens, lengths = np.zeros((count, width), np.int32), np.ones(count, np.int32)
        rows, seeds = np.full(count, len(self.rows), np.int32), np.zeros((count, self.capacity.seats, 2), np.uint32)
        for i, (row, group) in enumerate(groups.items()):
            rows[i], lengths[i] = row, len(group.prompt)
            tokens[i, : lengths[i]] = group.prompt
            seeds[i, : len(group.streams)] = [divmod(stream.seed, 2**32) for stream in group.streams]
        layout = cache.Prefill(np.tile(np.arange(width, dtype=np.int32), count), rows)
        tokens, lengths, seeds, layout = sharding.put(
            (tokens.ravel(), lengths, seeds, layout), self.model.mesh, "batch"
        )
        x = programs.embed(self.model.ends, tokens)
        for i, layer in enumerate(self.model.layers):
            x, self.prompts[i] = programs.prefill_layer(layer, x, layout, self.prompts[i])
        hidden = programs.last_hidden(x, lengths)
        first, log_probs = jax.device_get(programs.first_tokens(self.model.ends, hidden, seeds, self.rules.sampling))
        for i, group in enumerate(groups.values()):
            for j, stream in enumerate(group.streams):
                self._extend(stream, first[i, j : j + 1], log_probs[i, j : j + 1])

    def _shrink(self) -> int:
        """Drops idle slots if that pays. Returns the number of live ones at which to look again."""
        live = [i for i, stream in enumerate(self.slots) if stream]
        if self.waiting:
            return max(len(live) - max(len(self.slots) // 8, 1), 0)
        left = self.config.max_tokens_to_generate - min(len(stream.tokens) for stream in self.slots if stream)
        size = len(self.slots)
        while left >= SHRINK_HORIZON and len(live) <= self._smaller(size):
            size = self._smaller(size)
        if size < len(self.slots):
            kept = np.zeros(size, np.int32)
            kept[: len(live)] = live
            self.slots = [*(self.slots[i] for i in live), *[None] * (size - len(live))]
            for i in range(len(self.own)):
                self.own[i] = cache.keep_rows(self.own[i], kept)
        return self._smaller(size) if left >= SHRINK_HORIZON else 0

    def _smaller(self, size: int) -> int:
        """The next batch size down, or 0 if there is none."""
        smaller = round_up(max(size // SHRINK_FACTOR, FEWEST_SLOTS), self.shards)
        return smaller if 2 * smaller <= size else 0

    def _decode(self, until_live: int) -> None:
        size, seats = len(self.slots), self.capacity.seats
        token, count, seat = np.zeros((3, size), np.int32)
        seed, slot = np.zeros((size, 2), np.uint32), np.zeros(len(self.rows) * seats, np.int32)
        for i, stream in enumerate(self.slots):
            if stream:
                token[i], count[i], seat[i] = stream.tokens[-1], len(stream.tokens), stream.seat
                seed[i], slot[stream.seat] = divmod(stream.seed, 2**32), i
        lengths = np.array([len(group.prompt) if group else 0 for group in self.rows], np.int32)
        state = programs.Slots(token, count, count > 0, seed), cache.Seating(lengths, slot.reshape(-1, seats), seat)
        steps = STEPS_BETWEEN_TEXT_CHECKS if self.config.stop_strings else programs.MAX_STEPS
        self.own, decoded = programs.decode(
            self.model,
            self.prompts,
            self.own,
            *sharding.put(state, self.model.mesh, "batch"),
            self.rules,
            np.int32(steps),
            np.int32(until_live),
        )
        tokens, log_probs, reached = jax.device_get(decoded)
        for i, stream in enumerate(self.slots):
            if stream:
                self._extend(stream, tokens[: reached[i] - count[i], i], log_probs[: reached[i] - count[i], i])
        self._release()

    def _extend(self, stream: Stream, tokens: np.ndarray, log_probs: np.ndarray) -> None:
        checked = len(stream.tokens)
        stream.tokens += tokens.tolist()
        stream.log_probs += log_probs.tolist()
        if (kept := self.find_stop(stream.tokens, checked)) is not None:
            del stream.tokens[kept:], stream.log_probs[kept:]
        if kept is not None or stream.tokens[-1] in self.config.stop_token_ids:
            stream.finish_reason = "stop"
        elif len(stream.tokens) >= self.config.max_tokens_to_generate:
            stream.finish_reason = "length"

    def _release(self) -> None:
        self.slots = [stream if stream and not stream.finish_reason else None for stream in self.slots]
        self.rows = [
            group if group and not all(s.finish_reason for s in group.streams) else None for group in self.rows
        ]
