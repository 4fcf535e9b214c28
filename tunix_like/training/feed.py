"""Prepares the batches of coming steps on another thread, while the device trains."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from tunix_like.data.order import Order
from tunix_like.data.rows import Located
from tunix_like.training.metrics import Tally


@dataclass
class Work:
    """One step on its way from rows to an update."""

    step: int  # the number of steps before it
    rows: list[Located] = field(default_factory=list)
    draw: Callable[[int], list[Located]] = lambda count: []  # further rows, as far as there are any
    weights: Any = None  # what the learner kept of the model for this step
    batch: Any = None  # None if there is nothing to learn from
    position: int = 0  # in the data, after this step
    tally: Tally = field(default_factory=Tally)


class Feed:
    """Keeps `lookahead` steps in preparation. At 0 there is no thread, and a step is prepared when it is asked for."""

    def __init__(
        self,
        order: Order,
        position: int,
        end: int | None,
        batch_size: int,
        begin: Callable[[Work], None],
        prepare: Callable[[Work], Any],
        lookahead: int,
    ) -> None:
        self._order, self._position, self._end, self._batch_size = order, position, end, batch_size
        self._begin, self._prepare, self._lookahead = begin, prepare, lookahead
        self._worker = ThreadPoolExecutor(1, "prepare")
        self._pending: collections.deque[Future[Work]] = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._worker.shutdown(cancel_futures=True)

    def next(self, step: int, total_steps: int) -> Work:
        """The prepared work of `step`. A failure in preparing it is raised here."""
        if not self._lookahead:
            return self._run(self._begun(step))
        for coming in range(step + len(self._pending), min(step + 1 + self._lookahead, total_steps)):
            self._pending.append(self._worker.submit(self._run, self._begun(coming)))
        return self._pending.popleft().result()

    def _begun(self, step: int) -> Work:
        work = Work(step, draw=self._draw)
        self._begin(work)
        return work

    def _run(self, work: Work) -> Work:
        with work.tally.phase("data"):
            work.rows = self._draw(self._batch_size)
        work.batch = self._prepare(work) if work.rows else None
        work.position, work.weights = self._position, None
        return work

    def _draw(self, count: int) -> list[Located]:
        start = self._position
        self._position = start + count if self._end is None else min(start + count, self._end)
        return [self._order.row(position) for position in range(start, self._position)]
