"""The rows of an endless Grain data set, in its own order. A checkpoint holds its iterator."""

import copy
import itertools
import json
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tunix_like import digests
from tunix_like.data import grain_datasets
from tunix_like.data.order import locate
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import UserError, require
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.row_stream import RowStream, Visit

# The data is judged, before training, by this many of its first rows.
ROWS_REVIEWED = 256


class _Read(NamedTuple):
    element: object
    iterator_state: Mapping[str, Any]  # From here, the iterator gives this element again.


class EndlessStream:
    """It has the methods of `RowStream`. If the data set does end, it starts again.

    A resumed run takes the data to be the same if its first row and its last used row are.

    Attributes:
        rows: The first rows.
    """

    rows_per_epoch = None
    gone: frozenset[int] = frozenset()

    def __init__(
        self, dataset: grain_datasets.Dataset, earlier: Mapping[str, Any] | None = None
    ) -> None:
        self._dataset = dataset
        self._iterator = grain_datasets.iterate(dataset)
        self._lock = threading.Lock()
        self._held: dict[int, _Read] = {}  # By position, from that of the last used row on.
        self._next_position = 0
        self.used_count = 0
        self.change: str | None = None
        self.rows = list(itertools.islice(grain_datasets.iterate(dataset), ROWS_REVIEWED))
        require(self.rows, "There are no rows.")
        self._first_digest = digests.of_row(locate(self.rows, 0, "Row 1"))
        if earlier:
            self._go_on_from(earlier)

    def reopened(self, earlier: Mapping[str, Any] | None) -> "EndlessStream":
        return EndlessStream(self._dataset, earlier)

    def after(self, count: int) -> "EndlessStream":
        return self.reopened({"rows": count})

    def row(self, position: int) -> LocatedRow:
        return locate([self._read(position).element], 0, f"Row {position + 1}")

    def visit(self, position: int, row: LocatedRow) -> Visit:
        return Visit(epoch=0, digest=0)

    def mark_used(self, visits: Iterable[Visit]) -> None:
        self.used_count += len(list(visits))
        with self._lock:
            self._held = {p: read for p, read in self._held.items() if p >= self.used_count - 1}

    def end(self, settings: ResolvedSettings) -> None:
        return None

    def last_step(self, settings: ResolvedSettings, steps_done: int) -> int:
        assert settings.max_steps
        return settings.max_steps

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"count": self.used_count, "first_row": self._first_digest}
        if self.used_count:
            last = self.used_count - 1
            state["last_row"] = digests.of_row(self.row(last))
            state["iterator"] = self._read(last).iterator_state
        return state

    def _read(self, position: int) -> _Read:
        with self._lock:
            while self._next_position <= position:
                self._held[self._next_position] = self._next()
                self._next_position += 1
            return self._held[position]

    def _next(self) -> _Read:
        # Going through JSON copies the state, and shows now that a checkpoint could hold it.
        try:
            state = json.loads(json.dumps(self._iterator.get_state()))
        except TypeError as error:
            raise UserError(f"A Grain iterator's state must be fit for JSON: {error}.") from error
        try:
            return _Read(next(self._iterator), state)
        except StopIteration:
            self._iterator = grain_datasets.iterate(self._dataset)
            return self._next()

    def _go_on_from(self, earlier: Mapping[str, Any]) -> None:
        if "count" not in earlier:
            self.change = "the data was not an endless Grain data set"
            return
        if earlier["first_row"] != self._first_digest:
            self.change = "the first row of the data has changed"
        if not earlier["count"]:
            return
        self.used_count = earlier["count"]
        self._next_position = self.used_count - 1
        try:
            self._iterator.set_state(copy.deepcopy(earlier["iterator"]))
        except (KeyError, TypeError, ValueError):  # It is the state of another kind of pipeline.
            self._iterator = grain_datasets.iterate(self._dataset)
        if digests.of_row(self.row(self.used_count - 1)) != earlier["last_row"]:
            self.change = self.change or "the data has another row where training left off"


Stream = RowStream | EndlessStream
