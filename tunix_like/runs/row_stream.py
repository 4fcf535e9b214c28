"""The rows that a run has yet to use, and a record of those that it has.

The record holds a digest of each used row, and not its place. A resumed run finds those rows in
the data as it is now. So a row that was not used yet may be mended, deleted or added, although
that changes the shuffled order.
"""

import base64
import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tunix_like import digests
from tunix_like.data.order import Order
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import hosts
from tunix_like.errors import UserError
from tunix_like.runs.defaults import ResolvedSettings

# The search for used rows reads between these numbers of rows at once.
FEWEST_ROWS_AT_ONCE = 256
MOST_ROWS_AT_ONCE = 65_536
DIGEST_TYPE = np.dtype("<u8")


class Visit(NamedTuple):
    """One use of a row."""

    epoch: int
    digest: int


class RowStream:
    """The rows of `order`, with those that an `earlier` state records as used moved to the front.

    Attributes:
        used_count: The number of rows used so far, which is also the position of the next one.
        change: A description of what no longer holds of the rows that `earlier` records, or None.
        gone: The digests of the used rows that the data no longer has.
    """

    def __init__(self, order: Order, earlier: Mapping[str, Any] | None = None) -> None:
        self._order = order
        self.rows = order.rows
        self.rows_per_epoch = len(order.rows)
        self.change: str | None = None
        self.gone: set[int] = set()
        self._used_digests: dict[int, bytearray] = collections.defaultdict(bytearray)  # By epoch.

        used_positions = []
        if earlier and "epochs" not in earlier:
            self.change = "the data was an endless Grain data set"
        elif earlier and earlier["epochs"]:
            used_positions = self._find_used(earlier)
        first = min(self._used_digests, default=0) * self.rows_per_epoch
        self.used_count = first + len(used_positions)
        self._resumed_at = self.used_count
        # These unused rows now come before a used one. They are the next to be read.
        last = max(used_positions, default=first)
        self._passed_over = sorted(set(range(first, last)) - set(used_positions))

    def reopened(self, earlier: Mapping[str, Any] | None) -> "RowStream":
        """Returns a stream of the same data that goes on from a saved `state`."""
        return RowStream(self._order, earlier)

    def after(self, count: int) -> "RowStream":
        """Returns the stream of a run that has used the first `count` rows of the order."""
        stream = RowStream(self._order)
        size = self.rows_per_epoch
        # Only the last two epochs are recorded.
        stream.used_count = max(math.ceil(count / size) - 2, 0) * size
        positions = range(stream.used_count, count)
        epochs = [position // size for position in positions]
        stream.mark_used(map(Visit, epochs, hosts.map_items(stream._digest_at, positions)))
        return stream

    def row(self, position: int) -> LocatedRow:
        return self._order.row(self._position_in_order(position))

    def visit(self, position: int, row: LocatedRow) -> Visit:
        epoch = self._position_in_order(position) // self.rows_per_epoch
        return Visit(epoch, digests.of_row(row))

    def mark_used(self, visits: Iterable[Visit]) -> None:
        for epoch, digest in visits:
            self._record(epoch, digest)
            self.used_count += 1
        # One finished epoch stands for all before it.
        epochs = sorted(self._used_digests)
        while len(epochs) > 1 and self._is_finished(epochs[0]) and self._is_finished(epochs[1]):
            del self._used_digests[epochs.pop(0)]

    def end(self, settings: ResolvedSettings) -> int | None:
        """Returns the number of rows after which training stops, unless `max_steps` decides."""
        return None if settings.max_steps else settings.num_epochs * self.rows_per_epoch

    def last_step(self, settings: ResolvedSettings, steps_done: int) -> int:
        """Returns the step at which a run that has come this far will stop."""
        if settings.max_steps:
            return settings.max_steps
        rows_left = max(settings.num_epochs * self.rows_per_epoch - self.used_count, 0)
        return steps_done + math.ceil(rows_left / settings.batch_size)

    def state(self) -> dict[str, Any]:
        epochs = {
            str(epoch): base64.b64encode(used).decode()
            for epoch, used in sorted(self._used_digests.items())
        }
        return {"rows": self.rows_per_epoch, "epochs": epochs}

    def _position_in_order(self, position: int) -> int:
        since_resuming = position - self._resumed_at
        if 0 <= since_resuming < len(self._passed_over):
            return self._passed_over[since_resuming]
        return position

    def _record(self, epoch: int, digest: int) -> None:
        self._used_digests[epoch] += digest.to_bytes(DIGEST_TYPE.itemsize, "little")

    def _is_finished(self, epoch: int) -> bool:
        return len(self._used_digests[epoch]) == self.rows_per_epoch * DIGEST_TYPE.itemsize

    def _find_used(self, earlier: Mapping[str, Any]) -> list[int]:
        """Returns the positions in the order that count as used, and notes the first change."""
        positions: list[int] = []
        changes = []
        last_epoch = max(map(int, earlier["epochs"]))
        for name, encoded in earlier["epochs"].items():
            epoch = int(name)
            used = np.frombuffer(base64.b64decode(encoded), DIGEST_TYPE).tolist()
            was_finished = len(used) == earlier["rows"]
            found, missing = self._search(epoch, used, is_over=was_finished and epoch < last_epoch)
            positions += found
            if missing:
                changes.append(
                    f"{missing} of the {len(used)} rows that were trained on are changed or gone"
                )
            elif was_finished and last_epoch > 0 and self.rows_per_epoch != earlier["rows"]:
                changes.append(
                    f"the data has {self.rows_per_epoch} rows, "
                    f"and had {len(used)} in earlier epochs"
                )
        self.change = changes[0] if changes else None
        return positions

    def _search(self, epoch: int, used: list[int], is_over: bool) -> tuple[list[int], int]:
        """Records an epoch's rows that have the `used` digests or, if it `is_over`, all its rows.

        It returns their positions, and the number of digests that it did not find.
        """
        wanted = collections.Counter(used)
        missing = len(used)
        found: list[int] = []
        self._used_digests[epoch] = bytearray()
        unread = range(epoch * self.rows_per_epoch, (epoch + 1) * self.rows_per_epoch)
        while unread and (missing or is_over):
            count = min(max(missing, FEWEST_ROWS_AT_ONCE), MOST_ROWS_AT_ONCE)
            positions = unread[:count]
            unread = unread[count:]
            row_digests = hosts.map_items(self._digest_at, positions)
            for position, digest in zip(positions, row_digests, strict=True):
                was_used = wanted[digest] > 0
                if was_used:
                    wanted[digest] -= 1
                    missing -= 1
                if was_used or is_over:
                    found.append(position)
                    self._record(epoch, digest)
        self.gone.update(+wanted)
        return found, missing

    def _digest_at(self, position: int) -> int:
        try:
            return digests.of_row(self._order.row(position))
        except UserError:  # No run has used such a row. This one raises the error on reaching it.
            return 0
