"""The order in which a run visits its rows."""

from tunix_like.data.grain_datasets import Dataset
from tunix_like.data.locating import locate
from tunix_like.data.mixing import Mix
from tunix_like.data.rows import LocatedRow, Rows


def row_at(rows: Rows, index: int) -> LocatedRow:
    """Returns a row in the standard layout."""
    return locate(rows, index, f"Row {index + 1}")


class Order:
    """An endless sequence of rows that holds each row once in each epoch.

    The sources of a mix are shuffled apart, so that each batch has them in their proportions.
    """

    def __init__(self, rows: Rows, seed: int, shuffle: bool) -> None:
        import grain  # It takes a second to import, which sampling need not wait for.

        self.rows = rows
        self._shuffled_mix = rows.shuffled(seed) if shuffle and isinstance(rows, Mix) else None
        indices = grain.MapDataset.range(len(rows))
        if shuffle:
            indices = indices.shuffle(seed % 2**32)
        self._indices = indices.repeat()

    def row(self, position: int) -> LocatedRow:
        if self._shuffled_mix:
            return self._shuffled_mix(position)
        return row_at(self.rows, self._indices[position])


def stream_order(dataset: Dataset, seed: int, shuffle: bool) -> Dataset:
    """Returns an endless data set in the order to train on. The user's own pipeline keeps its."""
    from tunix_like.data.streams import HubStream, MixedStream  # It imports Grain.

    is_ours = isinstance(dataset, HubStream | MixedStream)
    return dataset.shuffled(seed) if shuffle and is_ours else dataset
