"""Decides, in plain Python, which completion runs in which slot."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import sharding
from tunix_like.generate import cache, programs
from tunix_like.generate.capacity import Capacity
from tunix_like.generate.protocol import FinishReason, Request, Sample
from tunix_like.generate.rows import RowBook
from tunix_like.kernels.sampling import Sampling
from tunix_like.models.snapshot import Snapshot
from tunix_like.shapes import bucket, floor_power_of_two, pad, round_up

# Each batch size is another compilation, so the batch shrinks in large strides, and only with time left to gain.
SHRINK_FACTOR = 4
FEWEST_SLOTS = 8
SHRINK_HORIZON = 32
STEPS_BETWEEN_CHECKS = 16


@dataclass(eq=False)
class Draft:
    """One completion in the making."""

    seed: int
    seat: int = 0
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def sample(self) -> Sample:
        assert self.finish_reason
        return Sample(self.tokens, self.log_probs, self.finish_reason)


@dataclass(eq=False)
class Group:
    """Drafts that share one row of the prompt cache."""

    prompt: Sequence[int]
    drafts: list[Draft]
    shared: bool  # whether its request has several samples


class Scheduler:
    """Gives free slots to waiting requests and, once none waits, shrinks the batch as completions end.

    Args:
        find_stop: Given tokens and how many of them were checked before, how many to keep if a stop string ends them.
        continuing: Whether requests arrive over time, and extend earlier ones. Rows then outlive their requests.
    """

    def __init__(
        self,
        model: Snapshot,
        config: RolloutConfig,
        capacity: Capacity,
        token_count: int,
        find_stop: Callable[[list[int], int], int | None],
        continuing: bool,
    ) -> None:
        self.model, self.config, self.capacity, self.find_stop = model, config, capacity, find_stop
        self.shards = sharding.shard_count(model.mesh)
        self.waiting: collections.deque[Group] = collections.deque()
        self.rows: list[Group | None] = [None] * capacity.rows
        self.slots: list[Draft | None] = [None] * capacity.slots
        stop_ids = np.full(bucket(len(config.stop_token_ids), least=8), -1, np.int32)
        stop_ids[: len(config.stop_token_ids)] = config.stop_token_ids
        how = Sampling(np.float32(config.temperature), np.int32(config.top_k), np.float32(config.top_p), token_count)
        self.rules = sharding.put(programs.Rules(how, stop_ids, np.int32(config.max_tokens_to_generate)), model.mesh)
        self._book = RowBook(capacity.rows) if continuing else None
        with sharding.using(model.mesh):
            self.prompts, self.own = cache.allocate_all(model, capacity)

    def submit(self, request: Request) -> list[Draft]:
        drafts, seats = [Draft(seed) for seed in request.seeds], self.capacity.seats
        self.waiting.extend(
            Group(request.prompt, drafts[i : i + seats], len(drafts) > 1) for i in range(0, len(drafts), seats)
        )
        return drafts

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or any(self.slots)

    def advance(self) -> None:
        """Admits what there is room for, and makes one call to the decode loop."""
        with sharding.using(self.model.mesh):
            wanted = sum(map(bool, self.slots)) + sum(len(group.drafts) for group in self.waiting)
            if wanted > len(self.slots) < self.capacity.slots:
                self._resize(wanted)
            self._admit()
            if any(self.slots):
                self._decode(self._shrink())

    def _admit(self) -> None:
        admitted = {}
        free = [i for i, draft in enumerate(self.slots) if draft is None][::-1]
        free_rows = [i for i, group in enumerate(self.rows) if group is None]
        while self.waiting and free_rows and len(self.waiting[0].drafts) <= len(free):
            group = self.waiting.popleft()
            free_rows.remove(row := self._book.choose(group.prompt, free_rows) if self._book else free_rows[0])
            self.rows[row] = admitted[row] = group
            for column, draft in enumerate(group.drafts):
                draft.seat = row * self.capacity.seats + column
                self.slots[free.pop()] = draft
        while admitted:
            # Looked up afresh each time, since the last prefill may have written over a source.
            sources = {row: self._book.source(g.prompt) if self._book else (0, 0) for row, g in admitted.items()}
            new = {row: len(group.prompt) - sources[row][1] for row, group in admitted.items()}
            rows = sorted(new, key=lambda row: -new[row])
            width = bucket(new[rows[0]], 2, least=32)
            count = min(floor_power_of_two(self.capacity.prefill_tokens / width), bucket(len(rows)))
            count = round_up(count, self.shards)
            self._prefill([(row, admitted.pop(row), *sources[row]) for row in rows[:count]], count, width)
        self._release()

    def _prefill(self, runs: list[tuple[int, Group, int, int]], count: int, width: int) -> None:
        """Each run is a row, its group, the row to go on from, and the number of tokens which that holds."""
        tokens, seeds = np.zeros((count, width), np.int32), np.zeros((count, self.capacity.seats, 2), np.uint32)
        rows, lengths, sources, starts = np.tile(np.int32([[len(self.rows)], [1], [0], [0]]), count)
        for i, (row, group, source, start) in enumerate(runs):
            rows[i], lengths[i], sources[i], starts[i] = row, len(group.prompt) - start, source, start
            tokens[i, : lengths[i]] = group.prompt[start:]
            seeds[i, : len(group.drafts)] = [divmod(draft.seed, 2**32) for draft in group.drafts]
            if self._book:
                self._book.record(row, group.prompt, group.shared)
        positions = (starts[:, None] + np.arange(width, dtype=np.int32)).ravel()
        layout = cache.Prefill(positions, rows, lengths, sources if starts.any() else None)
        tokens, seeds, layout = sharding.put((tokens.ravel(), seeds, layout), self.model.mesh, "batch")
        hidden = programs.prefill(self.model, tokens, layout, self.prompts)
        first, log_probs = jax.device_get(programs.first_tokens(self.model.ends, hidden, seeds, self.rules.sampling))
        for i, (_, group, _, _) in enumerate(runs):
            for j, draft in enumerate(group.drafts):
                self._extend(draft, first[i, j : j + 1], log_probs[i, j : j + 1])

    def _shrink(self) -> int:
        """Drops idle slots if that pays. Returns the number of live ones at which to look again."""
        live = sum(map(bool, self.slots))
        left = self.config.max_tokens_to_generate - min(len(draft.tokens) for draft in self.slots if draft)
        if left >= SHRINK_HORIZON and not self.waiting:
            self._resize(live)
        if self.waiting or self._book:  # something can use a slot or a result as soon as it is there
            return max(live - max(len(self.slots) // 8, 1), 0)
        return self._smaller(len(self.slots)) if left >= SHRINK_HORIZON else 0

    def _resize(self, wanted: int) -> None:
        size, live = self.capacity.slots, [i for i, draft in enumerate(self.slots) if draft]
        while wanted <= self._smaller(size):
            size = self._smaller(size)
        if size != len(self.slots):
            self.slots = [*(self.slots[i] for i in live), *[None] * (size - len(live))]
            for i in range(len(self.own)):
                self.own[i] = cache.keep_rows(self.own[i], pad([live], np.int32, size)[0])

    def _smaller(self, size: int) -> int:
        """The next batch size down, or 0 if there is none."""
        smaller = round_up(max(size // SHRINK_FACTOR, FEWEST_SLOTS), self.shards)
        return smaller if 2 * smaller <= size else 0

    def _decode(self, until_live: int) -> None:
        size, seats = len(self.slots), self.capacity.seats
        token, count, seat = np.zeros((3, size), np.int32)
        seed, slot = np.zeros((size, 2), np.uint32), np.zeros(len(self.rows) * seats, np.int32)
        for i, draft in enumerate(self.slots):
            if draft:
                token[i], count[i], seat[i] = draft.tokens[-1], len(draft.tokens), draft.seat
                seed[i], slot[draft.seat] = divmod(draft.seed, 2**32), i
        lengths = np.array([len(group.prompt) if group else 0 for group in self.rows], np.int32)
        state = programs.Slots(token, count, count > 0, seed), cache.Seating(lengths, slot.reshape(-1, seats), seat)
        steps = STEPS_BETWEEN_CHECKS if self.config.stop_strings or self._book else programs.MAX_STEPS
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
        for i, draft in enumerate(self.slots):
            if draft:
                self._extend(draft, tokens[: reached[i] - count[i], i], log_probs[: reached[i] - count[i], i])
        self._release()

    def _extend(self, draft: Draft, tokens: np.ndarray, log_probs: np.ndarray) -> None:
        checked = len(draft.tokens)
        draft.tokens += tokens.tolist()
        draft.log_probs += log_probs.tolist()
        if (kept := self.find_stop(draft.tokens, checked)) is not None:
            del draft.tokens[kept:], draft.log_probs[kept:]
        if kept is not None or draft.tokens[-1] in self.config.stop_token_ids:
            draft.finish_reason = "stop"
        elif len(draft.tokens) >= self.config.max_tokens_to_generate:
            draft.finish_reason = "length"

    def _release(self) -> None:
        self.slots = [draft if draft and not draft.finish_reason else None for draft in self.slots]
        self.rows = [group if group and not all(s.finish_reason for s in group.drafts) else None for group in self.rows]
