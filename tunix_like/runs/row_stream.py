"""The rows that a run has yet to use, and a record of those that it has.

The record holds a digest of each used row, and not its place. A resumed run finds those rows in the data as it now
is, so a row that was not used yet may be mended, deleted or added, although that changes the shuffled order.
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

FEWEST_ROWS_AT_ONCE, MOST_ROWS_AT_ONCE = 256, 65_536
DIGEST_TYPE = np.dtype("<u8")


class Visit(NamedTuple):
    epoch: int
    digest: int


class RowStream:
    """`order`, with the rows that `earlier` records as used moved to the front.

    Attributes:
        used_count: The number of rows used so far, which is also the position of the next one.
        change: What no longer holds of the rows that `earlier` records, if anything.
    """

    def __init__(self, order: Order, earlier: Mapping[str, Any] | None = None) -> None:
        self._order = order
        self.rows_per_epoch = len(order.rows)
        self._used: dict[int, bytearray] = collections.defaultdict(
            bytearray
        )  # the digests, by epoch
        self.change: str | None = None
        visited = self._find(earlier) if earlier and earlier["epochs"] else []
        first = min(self._used, default=0) * self.rows_per_epoch
        self.used_count = self._resumed_at = first + len(visited)
        self._passed_over = sorted(set(range(first, max(visited, default=first))) - set(visited))

    @classmethod
    def after(cls, order: Order, count: int) -> "RowStream":
        """The stream of a run that has used the first `count` rows of `order`."""
        stream, size = cls(order), len(order.rows)
        stream.used_count = max(math.ceil(count / size) - 2, 0) * size
        positions = range(stream.used_count, count)
        stream.mark_used(
            map(
                Visit,
                (p // size for p in positions),
                hosts.map_shared(stream._digest_at, positions),
            )
        )
        return stream

    def row(self, position: int) -> LocatedRow:
        return self._order.row(self._place_in_order(position))

    def visit(self, position: int, row: LocatedRow) -> Visit:
        return Visit(self._place_in_order(position) // self.rows_per_epoch, digests.of_row(row))

    def mark_used(self, visits: Iterable[Visit]) -> None:
        for epoch, digest in visits:
            self._record(epoch, digest)
            self.used_count += 1
        # One finished epoch stands for all before it.
        while len(self._used) > 1 and all(map(self._is_finished, sorted(self._used)[:2])):
            del self._used[min(self._used)]

    def steps_until(self, end: int, batch_size: int) -> int:
        """The number of steps after which `end` rows have been used."""
        return math.ceil(max(end - self.used_count, 0) / batch_size)

    def state(self) -> dict[str, Any]:
        epochs = {
            str(epoch): base64.b64encode(used).decode()
            for epoch, used in sorted(self._used.items())
        }
        return {"rows": self.rows_per_epoch, "epochs": epochs}

    def _place_in_order(self, position: int) -> int:
        ahead = position - self._resumed_at
        return self._passed_over[ahead] if 0 <= ahead < len(self._passed_over) else position

    def _record(self, epoch: int, digest: int) -> None:
        self._used[epoch] += digest.to_bytes(DIGEST_TYPE.itemsize, "little")

    def _is_finished(self, epoch: int) -> bool:
        return len(self._used[epoch]) == self.rows_per_epoch * DIGEST_TYPE.itemsize

    def _find(self, earlier: Mapping[str, Any]) -> list[int]:
        """The positions in the order that count as used."""
        visited: list[int] = []
        last_epoch = max(map(int, earlier["epochs"]))
        for name, encoded in earlier["epochs"].items():
            epoch, used = int(name), np.frombuffer(base64.b64decode(encoded), DIGEST_TYPE).tolist()
            was_finished = len(used) == earlier["rows"]
            found, missing = self._search(epoch, used, take_all=was_finished and epoch < last_epoch)
            visited += found
            if missing:
                change = (
                    f"{missing} of the {len(used)} rows that were trained on are changed or gone"
                )
                self.change = self.change or change
            elif was_finished and last_epoch > 0 and self.rows_per_epoch != earlier["rows"]:
                self.change = (
                    self.change
                    or f"the data has {self.rows_per_epoch} rows, and had {len(used)} in earlier epochs"
                )
        return visited

    def _search(self, epoch: int, used: list[int], take_all: bool) -> tuple[list[int], int]:
        """Records the rows of an epoch that have the `used` digests. Gives their positions, and how many are missing.

        With `take_all`, the epoch is over, and so its other rows count as used too.
        """
        wanted, missing = collections.Counter(used), len(used)
        found: list[int] = []
        self._used[epoch] = bytearray()
        position, end = epoch * self.rows_per_epoch, (epoch + 1) * self.rows_per_epoch
        while position < end and (missing or take_all):
            count = min(max(missing, FEWEST_ROWS_AT_ONCE), MOST_ROWS_AT_ONCE)
            positions = range(position, min(position + count, end))
            for place, digest in zip(
                positions, hosts.map_shared(self._digest_at, positions), strict=True
            ):
                was_used = wanted[digest] > 0
                if was_used:
                    wanted[digest] -= 1
                    missing -= 1
                if was_used or take_all:
                    found.append(place)
                    self._record(epoch, digest)
            position = positions.stop
        return found, missing

    def _digest_at(self, position: int) -> int:
        try:
            return digests.of_row(self._order.row(position))
        except (
            UserError
        ):  # no run has used such a row, and this one raises the error when it gets there
            return 0
