"""The scheduler's record of which sequence is in which slot of the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tunix_like.generate.prefix_index import Prefix, PrefixIndex
from tunix_like.generate.protocol import FinishReason, Sample


@dataclass(eq=False)
class PendingSample:
    """One completion in the making."""

    seed: int
    cell: int = 0  # Its place in the grid of `PromptSharing`.
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def result(self) -> Sample:
        assert self.finish_reason
        return Sample(self.tokens, self.log_probs, self.finish_reason)


@dataclass(eq=False)
class SampleGroup:
    """Samples that share one entry of the prompt cache."""

    prompt: Sequence[int]
    samples: list[PendingSample]
    has_siblings: bool  # Its request has several samples, in this group or in others.

    @property
    def is_finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)


class Shard:
    """The entries and the slots on one data shard. A group stays on one shard."""

    def __init__(self, entry_count: int, slot_count: int, reuses_prefixes: bool) -> None:
        self.entries: list[SampleGroup | None] = [None] * entry_count
        self.slots: list[PendingSample | None] = [None] * slot_count
        self.prefixes = PrefixIndex(entry_count) if reuses_prefixes else None

    @property
    def free_slots(self) -> int:
        return self.slots.count(None)

    def has_room_for(self, group: SampleGroup) -> bool:
        return None in self.entries and len(group.samples) <= self.free_slots

    def longest_prefix(self, prompt: Sequence[int]) -> Prefix:
        return self.prefixes.longest_prefix(prompt) if self.prefixes else Prefix()

    def admit(self, group: SampleGroup, group_size: int) -> int:
        """Gives the group an entry, which it returns, and each of its samples a slot."""
        if self.prefixes:
            free = [entry for entry, held in enumerate(self.entries) if held is None]
            entry = self.prefixes.choose_entry(group.prompt, free)
        else:
            entry = self.entries.index(None)
        self.entries[entry] = group
        slot = -1
        for column, sample in enumerate(group.samples):
            sample.cell = entry * group_size + column
            slot = self.slots.index(None, slot + 1)
            self.slots[slot] = sample
        return entry

    def release_finished(self) -> None:
        self.slots = [s if s and not s.finish_reason else None for s in self.slots]
        self.entries = [
            group if group and not group.is_finished else None for group in self.entries
        ]
