"""Several data sets, one after another, as one."""

import bisect
import itertools
from collections.abc import Sequence

from tunix_like.data.locating import locate
from tunix_like.data.rows import LocatedRow, Rows, as_rows
from tunix_like.errors import require


class Concatenation:
    """The rows of each source in turn. A row is read when asked for, and keeps its place."""

    def __init__(self, sources: Sequence[Rows]) -> None:
        self.sources = list(sources)
        self._starts = list(itertools.accumulate(map(len, sources), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> LocatedRow:
        # As in a list, a negative index counts from the end, and one past it is an IndexError.
        index = range(len(self))[index]
        source = bisect.bisect_right(self._starts, index) - 1
        index_in_source = index - self._starts[source]
        return locate(
            self.sources[source],
            index_in_source,
            f"Data set {source + 1}, row {index_in_source + 1}",
        )


def concatenate(sources: Sequence[Rows]) -> Rows:
    """Returns one data set that holds the rows of all `sources`, in their order."""
    require(sources, "There are no data sets to concatenate.")
    checked = [as_rows(source) for source in sources]
    return checked[0] if len(checked) == 1 else Concatenation(checked)
