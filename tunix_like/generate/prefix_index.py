"""Knows what each entry of the prompt cache holds, so that a prompt can reuse a cached prefix."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TOKEN_TYPE = np.dtype(np.int32)


class Prefix(NamedTuple):
    """An entry that holds the start of a prompt, and that start's length in tokens."""

    entry: int = 0
    length: int = 0


@dataclass
class _Entry:
    tokens: bytes = b""
    had_several_samples: bool = False  # Several prompts may then go on from it.
    last_used: int = -1


class PrefixIndex:
    """The entries of one data shard, for multi-turn work, where each prompt extends an old one."""

    def __init__(self, entry_count: int) -> None:
        self._entries = [_Entry() for _ in range(entry_count)]
        self._clock = itertools.count()

    def longest_prefix(self, prompt: Sequence[int]) -> Prefix:
        """Returns the longest cached start of a prompt, short of all of it."""
        tokens = np.asarray(prompt, TOKEN_TYPE).tobytes()
        best = Prefix()
        for index, entry in enumerate(self._entries):
            length = len(entry.tokens) // TOKEN_TYPE.itemsize
            if best.length < length < len(prompt) and tokens.startswith(entry.tokens):
                best = Prefix(index, length)
        return best

    def choose_entry(self, prompt: Sequence[int], free: Collection[int]) -> int:
        """Returns the prefix's own entry if nothing else wants it, or else the one idle longest."""
        prefix = self.longest_prefix(prompt)
        if prefix.length:
            entry = self._entries[prefix.entry]
            entry.last_used = next(self._clock)
            if prefix.entry in free and not entry.had_several_samples:
                return prefix.entry
        return min(free, key=lambda index: self._entries[index].last_used)

    def record(self, entry: int, prompt: Sequence[int], has_several_samples: bool) -> None:
        tokens = np.asarray(prompt, TOKEN_TYPE).tobytes()
        self._entries[entry] = _Entry(tokens, has_several_samples, next(self._clock))
