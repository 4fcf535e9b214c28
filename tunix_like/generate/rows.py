"""Keeps track of what each row of the prompt cache holds, so that a longer prompt can go on from a shorter one."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class _Held:
    tokens: bytes = b""
    shared: bool = False  # it had several samples, so several prompts may yet go on from it
    used: int = -1


class RowBook:
    def __init__(self, rows: int) -> None:
        self._held, self._clock = [_Held() for _ in range(rows)], itertools.count()

    def source(self, prompt: Sequence[int]) -> tuple[int, int]:
        """The row that holds the longest start of `prompt`, short of all of it, and that start's length."""
        tokens = np.asarray(prompt, np.int32).tobytes()
        sizes = [
            len(held.tokens)
            if len(held.tokens) < len(tokens) and tokens.startswith(held.tokens)
            else 0
            for held in self._held
        ]
        return int(np.argmax(sizes)), max(sizes) // 4

    def choose(self, prompt: Sequence[int], free: Collection[int]) -> int:
        """The prompt's own source if nothing else will want that, and otherwise the row that has lain idle longest."""
        source, length = self.source(prompt)
        if length:
            self._held[source].used = next(self._clock)
            if source in free and not self._held[source].shared:
                return source
        return min(free, key=lambda row: self._held[row].used)

    def record(self, row: int, prompt: Sequence[int], shared: bool) -> None:
        self._held[row] = _Held(np.asarray(prompt, np.int32).tobytes(), shared, next(self._clock))
