"""Assigns a batch's sequences to bins. A bin is one data shard's part of one micro-batch."""

import bisect
from dataclasses import dataclass, field

import numpy as np

from tunix_like.batching import trie
from tunix_like.batching.budget import VIEW_CELLS_PER_TOKEN, Budget
from tunix_like.batching.sequences import Sequences
from tunix_like.shapes import round_up


@dataclass
class Bin:
    """Sequences that go together, with an upper bound on their unique tokens."""

    indices: list[int] = field(default_factory=list)
    tokens: int = 0
    width: int = 0  # The longest context, or 0 if attention needs no view.

    def has_room_for(self, other: "Bin", capacity: int) -> bool:
        cells = (len(self.indices) + len(other.indices)) * max(self.width, other.width)
        return self.tokens + other.tokens <= capacity and cells <= VIEW_CELLS_PER_TOKEN * capacity

    def add(self, other: "Bin") -> None:
        self.indices += other.indices
        self.tokens += other.tokens
        self.width = max(self.width, other.width)


def assign(sequences: Sequences, budget: Budget, shards: int) -> list[Bin]:
    """Returns as few micro-batches' worth of bins as the budget prefers, filled evenly."""
    groups = _groups(sequences, budget)
    full_bins = _fill(groups, budget.preferred, budget.flat)
    if budget.flat and shards == 1:  # Full bins all have one shape, and no shard waits for another.
        return full_bins
    count = round_up(len(full_bins), shards)

    def is_enough(capacity: int) -> bool:
        return len(_fill(groups, capacity, budget.flat)) <= count

    least_capacity = bisect.bisect_left(range(budget.preferred), True, key=is_enough)
    return _fill(groups, least_capacity, budget.flat)


def _groups(sequences: Sequences, budget: Budget) -> list[Bin]:
    """Returns a bin for each group, widest first.

    A group that does not fit in memory is split, and each piece repeats the common prefix.
    """
    members: dict[int, list[int]] = {}
    for index in np.flatnonzero(sequences.mask.any(1)).tolist():
        members.setdefault(int(sequences.group_ids[index]), []).append(index)

    bins: list[Bin] = []
    for indices in members.values():
        order = trie.in_prefix_order(sequences, indices)
        current = None
        for index, length, shared in np.stack(order, 1).tolist():
            width = 0 if budget.flat else length
            suffix = Bin([index], length - shared, width)
            if current and current.has_room_for(suffix, budget.limit):
                current.add(suffix)
            else:
                current = Bin([index], length, width)
                bins.append(current)
    return sorted(bins, key=lambda group: (-group.width, -group.tokens))


def _fill(groups: list[Bin], capacity: int, flat: bool) -> list[Bin]:
    """Puts each group into the first bin that has room, or else into a new one."""
    bins: list[Bin] = []
    for group in groups:
        # A view stays tight only among neighbours in width. Without one, any gap will do.
        candidates = bins if flat else bins[-1:]
        target = next((other for other in candidates if other.has_room_for(group, capacity)), None)
        if target is None:
            target = Bin()
            bins.append(target)
        target.add(group)
    return bins
