"""Draws rows from several data sets in fixed proportions, through Grain's mixing."""

import bisect
import functools
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from tunix_like import digests
from tunix_like.data import grain_datasets
from tunix_like.data.concatenation import concatenate
from tunix_like.data.locating import locate
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.errors import require

MAX_WEIGHT_RATIO = 10_000


def mix(sources: Sequence[Rows | Iterable[Row]], weights: Sequence[float] | None = None) -> Any:
    """Returns one data set that draws its rows from all the sources.

    An epoch of a mix lasts until every row of every source has been used. A source that runs out
    earlier starts again. If a source is a stream or endless, so is the mix.

    Args:
        sources: Data sets of any kind that a learner takes.
        weights: Each source's share of the rows, in any unit: `[3, 1]` and `[0.75, 0.25]` are the
            same. Without weights, an epoch holds each row of each source once.
    """
    sources = list(sources)
    require(sources, "There are no data sets to mix.")
    if weights is not None:
        _check_weights(weights, len(sources))
    if len(sources) == 1:
        return sources[0]

    if any(map(grain_datasets.may_be_endless, sources)):
        from tunix_like.data.streams import MixedStream  # It imports Grain.

        require(
            weights is not None,
            "A stream has no size by which to share the rows out. Give each source a weight.",
        )
        assert weights is not None
        return MixedStream(sources, weights)
    finite = [as_rows(source) for source in sources]
    return concatenate(finite) if weights is None else Mix(finite, weights)


def _check_weights(weights: Sequence[float], source_count: int) -> None:
    require(
        len(weights) == source_count,
        f"There are {source_count} sources, but {len(weights)} weights. Give one for each.",
    )
    for weight in weights:
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        require(
            is_number and 0 < weight < math.inf,
            f"A weight must be a number above 0, but is {weight!r}.",
        )
    require(
        max(weights) <= MAX_WEIGHT_RATIO * min(weights),
        f"One weight may be at most {MAX_WEIGHT_RATIO:,} times another, "
        f"but there are {max(weights)} and {min(weights)}.",
    )


class Mix:
    """One epoch of a weighted mix, with each source in its own order. Make one with `mix`."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        import grain  # It takes a second to import, which sampling need not wait for.

        self.sources = list(sources)
        self.weights = list(weights)
        # For each position, this gives a source, and how many rows that has given before.
        counters = [
            grain.MapDataset.range(sys.maxsize).map(functools.partial(_pair, source))
            for source in range(len(sources))
        ]
        self._turns = grain.MapDataset.mix(counters, [float(weight) for weight in weights])
        self._length = max(map(self._end_of_first_pass, range(len(sources))))
        self._rows_drawn = [self._drawn_before(self._length, i) for i in range(len(sources))]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> LocatedRow:
        # As in a list, a negative index counts from the end, and one past it is an IndexError.
        source, drawn = self._turns[range(self._length)[index]]
        return self._row(source, drawn % len(self.sources[source]))

    def shuffled(self, seed: int) -> Callable[[int], LocatedRow]:
        """Returns a function that gives the row at any position of an endless series of epochs.

        Each source is shuffled anew for each pass over it. Each epoch begins a new pass over every
        source, and so holds all their rows.
        """

        # Grain's shuffle takes a millisecond a row on a tiny source, which a mix may repeat often.
        @functools.lru_cache(maxsize=2 * len(self.sources))
        def permutation(source: int, pass_number: int) -> Int[np.ndarray, " rows"]:
            rng = np.random.default_rng([source_seed(seed, source), pass_number])
            return rng.permutation(len(self.sources[source]))

        def row_at_position(position: int) -> LocatedRow:
            epoch, index = divmod(position, self._length)
            source, drawn = self._turns[index]
            size = len(self.sources[source])
            passes_per_epoch = math.ceil(self._rows_drawn[source] / size)
            passes_done, place = divmod(drawn, size)
            order = permutation(source, epoch * passes_per_epoch + passes_done)
            return self._row(source, int(order[place]))

        return row_at_position

    def summary(self) -> str:
        """Returns a line that tells how often an epoch repeats each source."""
        shares = [
            f"{drawn / self._length:.1%} from data set {number} "
            f"({drawn / len(rows):,.1f} times its {len(rows):,} rows)"
            for number, (rows, drawn) in enumerate(
                zip(self.sources, self._rows_drawn, strict=True), 1
            )
        ]
        return f"An epoch of the mix has {self._length:,} rows: {', '.join(shares)}."

    def _row(self, source: int, index: int) -> LocatedRow:
        return locate(self.sources[source], index, f"Data set {source + 1}, row {index + 1}")

    def _drawn_before(self, position: int, source: int) -> int:
        """Returns how many rows a source gives before a position. Its next turn knows that."""
        turns = (self._turns[later] for later in itertools.count(position))
        return next(drawn for turn_source, drawn in turns if turn_source == source)

    def _end_of_first_pass(self, source: int) -> int:
        """Returns the first position by which a source has given all its rows."""
        size = len(self.sources[source])
        # Grain rounds the proportions, so the position is searched for and not computed.
        spacing = math.ceil(sum(self.weights) / self.weights[source])
        positions = range(2 * spacing * (size + len(self.sources)))
        return bisect.bisect_left(positions, size, key=lambda at: self._drawn_before(at, source))


def source_seed(seed: int, source: int) -> int:
    """Returns one source's seed. With one seed, sources of one size would be shuffled alike."""
    return digests.of_data([seed, source]) % 2**32


def _pair(source: int, drawn: int) -> tuple[int, int]:
    return source, drawn
