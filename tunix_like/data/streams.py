"""Data sets that are read while training runs: streamed hub data sets, and mixes that have one.

This module imports Grain, which takes a second, so others import it only when they need it.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain

from tunix_like.data import grain_datasets
from tunix_like.data.grain_datasets import Dataset
from tunix_like.data.locating import locate, located
from tunix_like.data.mixing import source_seed
from tunix_like.data.readers.hub import explaining_hub_errors
from tunix_like.data.readers.records import Record
from tunix_like.data.rows import LocatedRow, Rows, as_rows, without_added_nulls

SHUFFLE_WINDOW_ROWS = 10_000


class _Pipeline(grain.IterDataset):
    """A data set that gives the rows of its one parent."""

    def __iter__(self) -> grain.DatasetIterator:
        return self._parent.__iter__()


class HubStream(_Pipeline):
    """The rows of a Hugging Face `IterableDataset`, with a position that a checkpoint can hold.

    Args:
        dataset: The `IterableDataset`.
        source: Its name, if `read` opened it. It is then read shard by shard, and can be shuffled.
            The user's own pipeline is read as it is.
        to_row: Brings a record to the standard layout.
        seed: Shuffles the shards, and the rows within a window. None keeps their order.
    """

    def __init__(
        self,
        dataset: Dataset,
        source: str | None = None,
        to_row: Callable[[Record], LocatedRow] | None = None,
        seed: int | None = None,
    ) -> None:
        self._arguments = dataset, source, to_row
        self.source = source
        records: Dataset = _Records(dataset, source, seed)
        if seed is not None:
            # The shuffle of `datasets` forgets its buffer on resuming, which would lose rows.
            records = grain.experimental.WindowShuffleIterDataset(
                records, window_size=SHUFFLE_WINDOW_ROWS, seed=seed % 2**31
            )
        super().__init__(records.map(to_row or _located_record))

    def shuffled(self, seed: int) -> "HubStream":
        return HubStream(*self._arguments, seed=seed) if self.source else self


def _located_record(record: Record) -> LocatedRow:
    return located(record.value, record.where)


class _Records(grain.IterDataset):
    def __init__(self, dataset: Dataset, source: str | None, seed: int | None) -> None:
        super().__init__()
        self._dataset = dataset
        self._source = source
        self.shards = list(range(dataset.num_shards if source else 1))
        if seed is not None:
            random.Random(seed).shuffle(self.shards)

    def __iter__(self) -> grain.DatasetIterator:
        return _RecordIterator(self)

    def read_shard(self, shard: int, start: int) -> Iterator[Record]:
        """Yields a shard's records from the one with the index `start` on."""
        if not self._source:
            rows = itertools.islice(self._dataset, start, None)
            yield from _numbered(rows, "The stream", start)
            return
        place = f"{self._source}, shard {shard + 1}" if len(self.shards) > 1 else self._source
        with explaining_hub_errors(place):
            rows = itertools.islice(self._dataset.shard(len(self.shards), shard), start, None)
            yield from _numbered(rows, place, start)


def _numbered(rows: Iterator[Any], place: str, start: int) -> Iterator[Record]:
    for number, row in enumerate(rows, start + 1):
        yield Record(f"{place}, row {number}", without_added_nulls(row))


class _RecordIterator(grain.DatasetIterator):
    """Its state is a number of shards and of rows, so resuming reads at most one shard again."""

    def __init__(self, records: _Records) -> None:
        super().__init__()
        self._records = records
        self._shards_done = 0
        self._rows_done = 0  # in the current shard
        self._shard: Iterator[Record] | None = None

    def __next__(self) -> Record:
        shards = self._records.shards
        while self._shards_done < len(shards):
            if self._shard is None:
                self._shard = self._records.read_shard(shards[self._shards_done], self._rows_done)
            try:
                record = next(self._shard, None)
            except BaseException:
                self._shard = None  # A generator that has failed would seem to have ended.
                raise
            if record is not None:
                self._rows_done += 1
                return record
            self.set_state({"shards_done": self._shards_done + 1, "rows_done": 0})
        raise StopIteration

    def get_state(self) -> dict[str, int]:
        return {"shards_done": self._shards_done, "rows_done": self._rows_done}

    def set_state(self, state: dict[str, int]) -> None:
        self._shards_done = state["shards_done"]
        self._rows_done = state["rows_done"]
        self._shard = None


class MixedStream(_Pipeline):
    """An endless mix. Each source starts again when it ends. Make one with `mix`.

    Args:
        seed: Shuffles each source that can be shuffled. None keeps their order.
    """

    def __init__(
        self, sources: Sequence[Dataset], weights: Sequence[float], seed: int | None = None
    ) -> None:
        self._sources = [
            grain_datasets.as_grain(rows) if grain_datasets.may_be_endless(rows) else as_rows(rows)
            for rows in sources
        ]
        self._weights = [float(weight) for weight in weights]
        endless = [
            _repeated(rows, number, None if seed is None else source_seed(seed, number))
            for number, rows in enumerate(self._sources)
        ]
        super().__init__(grain.IterDataset.mix(endless, self._weights))

    def shuffled(self, seed: int) -> "MixedStream":
        return MixedStream(self._sources, self._weights, seed)


def _repeated(rows: Dataset, source: int, seed: int | None) -> Dataset:
    """Returns a source's rows as an `IterDataset` that never ends."""
    if not grain_datasets.may_be_endless(rows):
        indices = grain.MapDataset.range(len(rows))
        if seed is not None:
            indices = indices.shuffle(seed)
        rows = indices.repeat().map(functools.partial(_row_of_source, rows, source))
    if isinstance(rows, grain.MapDataset):
        return rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if seed is not None and isinstance(rows, HubStream | MixedStream):
        rows = rows.shuffled(seed)
    return grain.experimental.RepeatIterDataset(rows)


def _row_of_source(rows: Rows, source: int, index: int) -> LocatedRow:
    return locate(rows, index, f"Data set {source + 1}, row {index + 1}")
