"""Padding, and the rounding of sizes that keeps the set of compiled shapes small."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# A NumPy array that is about to be placed on a mesh, and so fills a field that is typed as a JAX array.
HostArray = Any


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def bucket(size: int, steps: int = 1, least: int = 1) -> int:
    """Rounds up to a multiple of `least` on a ladder with `steps` rungs between powers of two."""
    return round_up(max(size, 1), max(least, floor_power_of_two(size) // steps))


def floor_power_of_two(size: float) -> int:
    return 1 << max(int(size).bit_length() - 1, 0)


def pad(rows: Sequence[Any], dtype: Any, width: int | None = None, value: int = 0) -> HostArray:
    """Rows of different lengths as one array, by default as wide as the longest."""
    padded = np.full(
        (len(rows), max(map(len, rows), default=0) if width is None else width), value, dtype
    )
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
