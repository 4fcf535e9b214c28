"""Padding, and the rounding of sizes that keeps the set of compiled shapes small."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

# A NumPy array that is about to be placed on a mesh, and so fills a field typed as a JAX array.
HostArray = Any

# Sequences are padded to a multiple of this many tokens, which every attention kernel takes.
WIDTH_MULTIPLE = 32


def round_up(size: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `size`."""
    return (size + multiple - 1) // multiple * multiple


def floor_power_of_two(size: float) -> int:
    """Returns the largest power of two that is at most `size`, or 1 if `size` is below that."""
    return 2 ** max(int(size).bit_length() - 1, 0)


def bucket(size: int, steps: int = 1, least: int = 1) -> int:
    """Rounds up to one of `steps` evenly spaced sizes between two powers of two.

    With 1 step the sizes are 64, 128, 256 and so on. With 4 they are 64, 80, 96, 112, 128, 160
    and so on. They are never closer together than `least`.
    """
    spacing = max(least, floor_power_of_two(size) // steps)
    return round_up(max(size, 1), spacing)


def pad(
    rows: Sequence[Sized], dtype: DTypeLike, width: int | None = None, value: int = 0
) -> HostArray:
    """Stacks lists of different lengths into one array, by default as wide as the longest."""
    if width is None:
        width = max(map(len, rows), default=0)
    padded = np.full((len(rows), width), value, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
