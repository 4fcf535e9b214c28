"""Decides, in plain Python, which completion runs in which slot."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import arrays, sharding
from tunix_like.generate import cache, programs
from tunix_like.generate.capacity import Capacity
from tunix_like.generate.protocol import FinishReason, Request, Sample
from tunix_like.generate.rows import RowBook
from tunix_like.kernels.sampling import Sampling
from tunix_like.models.snapshot import Snapshot
from tunix_like.shapes import bucket, floor_power_of_two, pad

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


class Shard:
    """The rows and the slots on one data shard. A group's slots are always on the shard of its row."""

    def __init__(self, rows: int, slots: int, continuing: bool) -> None:
        self.rows: list[Group | None] = [None] * rows
        self.slots: list[Draft | None] = [None] * slots
        self.book = RowBook(rows) if continuing else None

    @property
    def free_slots(self) -> int:
        return self.slots.count(None)

    def has_room(self, group: Group) -> bool:
        return None in self.rows and len(group.drafts) <= self.free_slots

    def source(self, prompt: Sequence[int]) -> tuple[int, int]:
        """The row that holds the longest start of a prompt, and that start's length."""
        return self.book.source(prompt) if self.book else (0, 0)

    def admit(self, group: Group, seats: int) -> int:
        """Gives the group a row and each of its drafts a slot. Returns the row."""
        if self.book:
            row = self.book.choose(
                group.prompt, [row for row, held in enumerate(self.rows) if held is None]
            )
        else:
            row = self.rows.index(None)
        self.rows[row], slot = group, -1
        for column, draft in enumerate(group.drafts):
            draft.seat = row * seats + column
            slot = self.slots.index(None, slot + 1)
            self.slots[slot] = draft
        return row

    def release_finished(self) -> None:
        self.slots = [draft if draft and not draft.finish_reason else None for draft in self.slots]
        self.rows = [
            group if group and not all(s.finish_reason for s in group.drafts) else None
            for group in self.rows
        ]


class Run(NamedTuple):
    """The part of a group's prompt that is still to be prefilled."""

    row: int
    group: Group
    source: int  # the row that holds the part before it
    start: int

    @property
    def length(self) -> int:
        return len(self.group.prompt) - self.start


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
        self.model, self.config, self.find_stop, self.continuing = (
            model,
            config,
            find_stop,
            continuing,
        )
        self.waiting: collections.deque[Group] = collections.deque()
        self.shards: list[Shard] = []
        stop_ids = np.full(bucket(len(config.stop_token_ids), least=8), -1, np.int32)
        stop_ids[: len(config.stop_token_ids)] = config.stop_token_ids
        how = Sampling(
            np.float32(config.temperature),
            np.int32(config.top_k),
            np.float32(config.top_p),
            token_count,
        )
        self.rules = arrays.put(
            programs.Rules(how, stop_ids, np.int32(config.max_tokens_to_generate)), model.mesh
        )
        self.restart(capacity)

    def restart(self, capacity: Capacity) -> None:
        """Drops the caches, and queues each unfinished completion afresh. Its seed gives it the same tokens again."""
        groups = [*(group for shard in self.shards for group in shard.rows if group), *self.waiting]
        count = sharding.shard_count(self.model.mesh)
        self.capacity = capacity
        self.shards = [
            Shard(capacity.rows // count, capacity.slots // count, self.continuing)
            for _ in range(count)
        ]
        self.prompts: list[Any] = []
        self.own: list[Any] = []
        self.waiting.clear()
        for group in groups:
            unfinished = [draft for draft in group.drafts if not draft.finish_reason]
            for draft in unfinished:
                draft.tokens, draft.log_probs = [], []
            self._queue(group.prompt, unfinished, group.shared)

    def submit(self, request: Request) -> list[Draft]:
        drafts = [Draft(seed) for seed in request.seeds]
        self._queue(request.prompt, drafts, shared=len(drafts) > 1)
        return drafts

    def _queue(self, prompt: Sequence[int], drafts: list[Draft], shared: bool) -> None:
        seats = self.capacity.seats
        self.waiting.extend(
            Group(prompt, drafts[i : i + seats], shared) for i in range(0, len(drafts), seats)
        )

    @property
    def slots(self) -> list[Draft | None]:
        """The slots of all shards, in the order of the cache."""
        return [draft for shard in self.shards for draft in shard.slots]

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or any(self.slots)

    def advance(self) -> None:
        """Admits what there is room for, and makes one call to the decode loop."""
        with sharding.using(self.model.mesh):
            if not self.own:
                self.prompts, self.own = cache.allocate_all(self.model, self.capacity)
            if self.waiting and len(self.slots) < self.capacity.slots:
                arriving = sum(len(group.drafts) for group in self.waiting)
                self._resize(self._most_live() + arriving)
            self._admit()
            if any(self.slots):
                self._decode(self._shrink())

    def _most_live(self) -> int:
        return max(len(shard.slots) - shard.free_slots for shard in self.shards)

    def _admit(self) -> None:
        admitted: dict[Shard, dict[int, Group]] = {shard: {} for shard in self.shards}
        while self.waiting and (
            roomy := [shard for shard in self.shards if shard.has_room(self.waiting[0])]
        ):
            group = self.waiting.popleft()
            # The shard that holds the most of the prompt already is best, and then the emptiest.
            shard = max(roomy, key=lambda shard: (shard.source(group.prompt)[1], shard.free_slots))
            admitted[shard][shard.admit(group, self.capacity.seats)] = group
        while any(admitted.values()):
            # Looked up afresh each time, since the last prefill may have written over a source.
            runs = [
                sorted(
                    (Run(row, g, *shard.source(g.prompt)) for row, g in groups.items()),
                    key=lambda run: -run.length,
                )
                for shard, groups in admitted.items()
            ]
            width = bucket(max(own[0].length for own in runs if own), 2, least=32)
            count = min(
                floor_power_of_two(self.capacity.prefill_tokens / width),
                bucket(max(map(len, runs))),
            )
            self._prefill([own[:count] for own in runs], count, width)
            for groups, own in zip(admitted.values(), runs, strict=True):
                for run in own[:count]:
                    del groups[run.row]
        self._release()

    def _prefill(self, runs: list[list[Run]], count: int, width: int) -> None:
        """Prefills up to `count` runs on each shard, and samples their first tokens."""
        size = len(self.shards) * count
        tokens, seeds = (
            np.zeros((size, width), np.int32),
            np.zeros((size, self.capacity.seats, 2), np.uint32),
        )
        rows = np.full(
            size, len(self.shards[0].rows), np.int32
        )  # no such row, so padding is not written
        lengths = np.ones(size, np.int32)
        sources, starts = np.zeros((2, size), np.int32)
        placed = {
            shard * count + i: run for shard, own in enumerate(runs) for i, run in enumerate(own)
        }
        for i, run in placed.items():
            rows[i], lengths[i], sources[i], starts[i] = run.row, run.length, run.source, run.start
            tokens[i, : run.length] = run.group.prompt[run.start :]
            seeds[i, : len(run.group.drafts)] = [
                divmod(draft.seed, 2**32) for draft in run.group.drafts
            ]
            if book := self.shards[i // count].book:
                book.record(run.row, run.group.prompt, run.group.shared)
        positions = (starts[:, None] + np.arange(width, dtype=np.int32)).ravel()
        layout = cache.Prefill(positions, rows, lengths, sources if starts.any() else None)
        tokens, seeds, layout = arrays.put(
            (tokens.ravel(), seeds, layout), self.model.mesh, "batch"
        )
        hidden = programs.prefill(self.model, tokens, layout, self.prompts)
        first, log_probs = arrays.fetch(
            programs.first_tokens(self.model.ends, hidden, seeds, self.rules)
        )
        for i, run in placed.items():
            for j, draft in enumerate(run.group.drafts):
                self._extend(draft, [int(first[i, j])], [float(log_probs[i, j])])

    def _shrink(self) -> int:
        """Drops idle slots if that pays. Returns the number of live ones at which to look again."""
        live = [draft for draft in self.slots if draft]
        left = self.config.max_tokens_to_generate - min(len(draft.tokens) for draft in live)
        if left >= SHRINK_HORIZON and not self.waiting:
            self._resize(self._most_live())
        if (
            self.waiting or self.continuing
        ):  # something can use a slot or a result as soon as it is there
            return max(len(live) - max(len(self.slots) // 8, 1), 0)
        threshold = (
            len(self.shards) * _smaller(len(self.shards[0].slots)) if left >= SHRINK_HORIZON else 0
        )
        # With that few left, the batch has not shrunk only because one shard has more than its share of them.
        return threshold if threshold < len(live) else len(live) // 2

    def _resize(self, wanted: int) -> None:
        """Gives each shard the smallest of the batch sizes that has `wanted` slots, or else the largest."""
        size = self.capacity.slots // len(self.shards)
        while wanted <= _smaller(size):
            size = _smaller(size)
        if size == len(self.shards[0].slots):
            return
        live = [[i for i, draft in enumerate(shard.slots) if draft] for shard in self.shards]
        for shard, kept in zip(self.shards, live, strict=True):
            shard.slots = [*(shard.slots[i] for i in kept), *[None] * (size - len(kept))]
        index = arrays.put(pad(live, np.int32, size).ravel(), self.model.mesh, "batch")
        for layer, state in enumerate(self.own):
            self.own[layer] = state and cache.keep_rows(state, index)

    def _decode(self, until_live: int) -> None:
        state = self._state()
        steps = (
            STEPS_BETWEEN_CHECKS
            if self.config.stop_strings or self.continuing
            else programs.MAX_STEPS
        )
        self.own, decoded = programs.decode(
            self.model,
            self.prompts,
            self.own,
            *arrays.put(state, self.model.mesh, "batch"),
            self.rules,
            np.int32(steps),
            np.int32(until_live),
            self.capacity.expanded_layers,
        )
        tokens, log_probs, reached = arrays.fetch(decoded)
        counts = (reached - state[0].length).tolist()
        by_slot = (values[: max(counts)].T.tolist() for values in (tokens, log_probs))
        for draft, count, own_tokens, own_log_probs in zip(
            self.slots, counts, *by_slot, strict=True
        ):
            if draft:
                self._extend(draft, own_tokens[:count], own_log_probs[:count])
        self._release()

    def _state(self) -> tuple[programs.Slots, cache.Seating]:
        """What the decode loop must know of each slot and row, with the shards one after another."""
        slots, seats = self.slots, self.capacity.seats
        token = np.array([draft.tokens[-1] if draft else 0 for draft in slots], np.int32)
        length = np.array([len(draft.tokens) if draft else 0 for draft in slots], np.int32)
        seat = np.array([draft.seat if draft else 0 for draft in slots], np.int32)
        seed = np.array([divmod(draft.seed if draft else 0, 2**32) for draft in slots], np.uint32)
        prompt_length = np.array(
            [[len(group.prompt) if group else 0 for group in shard.rows] for shard in self.shards],
            np.int32,
        )
        shard, place = np.divmod(np.arange(len(slots)), len(self.shards[0].slots))
        live = length > 0
        slot_of_seat = np.zeros((len(self.shards), len(self.shards[0].rows) * seats), np.int32)
        slot_of_seat[shard[live], seat[live]] = place[live]
        return (
            programs.Slots(token, length, prompt_length[shard, seat // seats], live, seed),
            cache.Seating(prompt_length.ravel(), slot_of_seat.reshape(-1, seats), seat),
        )

    def _extend(self, draft: Draft, tokens: list[int], log_probs: list[float]) -> None:
        checked = len(draft.tokens)
        draft.tokens += tokens
        draft.log_probs += log_probs
        if (kept := self.find_stop(draft.tokens, checked)) is not None:
            del draft.tokens[kept:], draft.log_probs[kept:]
        if kept is not None or draft.tokens[-1] in self.config.stop_token_ids:
            draft.finish_reason = "stop"
        elif len(draft.tokens) >= self.config.max_tokens_to_generate:
            draft.finish_reason = "length"

    def _release(self) -> None:
        for shard in self.shards:
            shard.release_finished()


def _smaller(size: int) -> int:
    """The next batch size down for a shard, or 0 if there is none."""
    smaller = max(size // SHRINK_FACTOR, FEWEST_SLOTS)
    return smaller if 2 * smaller <= size else 0
