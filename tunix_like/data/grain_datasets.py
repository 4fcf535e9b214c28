"""What Grain's data sets need beyond a list: a filtered one has holes, and one may never end.

A streamed Hugging Face data set is read as one of Grain's.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from tunix_like.errors import require

# Grain is slow to import, so its types are not named here.
Dataset = Any

# A data set that may be endless is read whole only if it ends within this many rows. The first
# limit is for one that repeats or is streamed from the hub, and the second for one whose source is
# the user's own class.
MOST_REPEATED_ROWS = 20_000
MOST_UNKNOWN_ROWS = 1_000_000


def is_grain(rows: object) -> bool:
    grain = sys.modules.get("grain")  # Whoever has such a data set has imported it.
    return grain is not None and isinstance(rows, grain.MapDataset | grain.IterDataset)


def is_hub_stream(rows: object) -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(rows, getattr(datasets, "IterableDataset", ()))


def as_grain(dataset: Dataset) -> Dataset:
    """Returns a Grain data set whose elements are rows, for one of those or a hub stream."""
    if is_hub_stream(dataset):
        from tunix_like.data.streams import HubStream  # It imports Grain.

        return HubStream(dataset)
    if any("Batch" in type(stage).__name__ for stage in _stages(dataset)):
        require(
            not _gives_batches(dataset),
            "This Grain data set gives batches, but a learner takes single rows. "
            "Leave out `.batch()`, and set batch_size.",
        )
    return dataset


def _gives_batches(dataset: Dataset) -> bool:
    """A later stage may make a row of each batch. A row has text, where a batch has arrays."""
    element = next(_iterator(dataset), {"text": ""})
    if not isinstance(element, Mapping):
        return True
    return not any(isinstance(leaf, str) for leaf in jax.tree.leaves(dict(element)))


def may_be_endless(rows: object) -> bool:
    """Returns whether this is a data set that repeats for ever, or whose end is unknown."""
    if is_hub_stream(rows):
        return True
    if not is_grain(rows):
        return False
    if hasattr(rows, "__len__"):
        return len(rows) == sys.maxsize
    return _repeats(rows) or any(_is_own_source(stage) for stage in _stages(rows))


def iterate(dataset: Dataset) -> Dataset:
    """Returns Grain's iterator, which skips filtered rows and has a state that can be restored."""
    return _iterator(as_grain(dataset))


def _iterator(dataset: Dataset) -> Dataset:
    if hasattr(dataset, "__len__"):
        options = sys.modules["grain"].ReadOptions(num_threads=0, prefetch_buffer_size=0)
        dataset = dataset.to_iter_dataset(options)
    return iter(dataset)


def with_random_access(dataset: Dataset) -> Dataset:
    """Returns a finite data set's rows as something that has a length and no holes."""
    dataset = as_grain(dataset)
    if may_be_endless(dataset):
        is_streamed = any(type(stage).__name__ == "HubStream" for stage in _stages(dataset))
        limit = MOST_REPEATED_ROWS if is_streamed or _repeats(dataset) else MOST_UNKNOWN_ROWS
        rows = list(itertools.islice(_iterator(dataset), limit + 1))
        require(
            len(rows) <= limit,
            f"This data set has not ended after {limit:,} rows. An endless or streamed one can "
            "only be trained on, and needs max_steps.",
        )
        return rows
    if not hasattr(dataset, "__len__"):
        return list(dataset)
    if not any("Filter" in type(stage).__name__ for stage in _stages(dataset)):
        return dataset
    # `filter` leaves None in the place of each row that it takes out.
    kept = [index for index in range(len(dataset)) if dataset[index] is not None]
    return _Selected(dataset, kept)


class _Selected:
    def __init__(self, dataset: Dataset, indices: list[int]) -> None:
        self._dataset = dataset
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> object:
        return self._dataset[self._indices[index]]


def _stages(dataset: Dataset) -> Iterator[Dataset]:
    yield dataset
    for parent in getattr(dataset, "_parents", ()):
        yield from _stages(parent)


def _repeats(dataset: Dataset) -> bool:
    if hasattr(dataset, "__len__"):
        return len(dataset) == sys.maxsize
    if "Repeat" in type(dataset).__name__ and getattr(dataset, "_num_epochs", None) is None:
        return True
    return any(map(_repeats, getattr(dataset, "_parents", ())))


def _is_own_source(stage: Dataset) -> bool:
    return not hasattr(stage, "__len__") and not getattr(stage, "_parents", ())
