"""Prepares the batches of coming steps on another thread, while the device trains."""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from tunix_like.background import StoppableThreads
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import hosts
from tunix_like.metrics import MetricsBuffer
from tunix_like.runs.row_stream import RowStream, Visit


@dataclass
class Work:
    """One step on its way from rows to an update."""

    step: int  # the number of steps before it
    rows: list[LocatedRow] = field(default_factory=list)
    draw: Callable[[int], list[LocatedRow]] = (
        lambda count: []
    )  # further rows, as far as there are any
    weights: Any = None  # what the learner kept of the model for this step ...
    version: int = 0  # ... and the number of steps that it had been trained for
    batch: Any = None  # None if there is nothing to learn from
    visits: list[Visit] = field(default_factory=list)  # of all the rows that were drawn for it
    metrics_buffer: MetricsBuffer = field(default_factory=MetricsBuffer)


class Feed:
    """Keeps `lookahead` steps in preparation. At 0, a step is prepared when it is asked for.

    A thread then reads this host's share of its rows during the update before it, and gives them to `preview`.
    """

    def __init__(
        self,
        stream: RowStream,
        end: int | None,
        batch_size: int,
        begin: Callable[[Work], None],
        prepare: Callable[[Work], Any],
        lookahead: int,
        preview: Callable[[int, dict[int, LocatedRow]], None],
    ) -> None:
        self._stream, self._position, self._end, self._batch_size = (
            stream,
            stream.used_count,
            end,
            batch_size,
        )
        # Hosts must launch their programs in one order, which threads would not keep.
        self._begin, self._prepare, self._lookahead = (
            begin,
            prepare,
            0 if hosts.several() else lookahead,
        )
        self._workers, self._drawing = StoppableThreads(), threading.RLock()
        self._pending: collections.deque[Future[Work]] = collections.deque()
        self._preview = preview
        self._read_ahead: Future[list[LocatedRow]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._workers.stop()

    def next(self, step: int, total_steps: int) -> Work:
        """The prepared work of `step`. A failure in preparing it is raised here."""
        if not self._lookahead:
            work = self._run(self._begun(step))
            if step + 1 < total_steps:
                positions = self._next_positions(self._batch_size)
                self._read_ahead = self._workers.submit(self._read_and_preview, step + 1, positions)
            return work
        for coming in range(
            step + len(self._pending), min(step + 1 + self._lookahead, total_steps)
        ):
            if self._position != self._end:
                self._pending.append(self._workers.submit(self._run, self._begun(coming)))
        return self._pending.popleft().result()

    def _begun(self, step: int) -> Work:
        work = Work(step)
        work.draw = functools.partial(self._draw, work.visits)
        with work.metrics_buffer.phase("data"):
            work.rows = work.draw(self._batch_size)
        self._begin(work)
        return work

    def _run(self, work: Work) -> Work:
        work.batch, work.weights = self._prepare(work), None
        return work

    def _next_positions(self, count: int) -> range:
        end = self._position + count
        return range(self._position, end if self._end is None else min(end, self._end))

    def _read_and_preview(self, step: int, positions: range) -> list[LocatedRow]:
        """This host's share of a step's rows."""
        rows = [self._stream.row(position) for position in hosts.own_share(positions)]
        self._preview(step, dict(zip(hosts.own_share(range(len(positions))), rows, strict=True)))
        return rows

    def _draw(self, visits: list[Visit], count: int) -> list[LocatedRow]:
        """The next rows, which are added to `visits`."""
        with self._drawing:
            positions = self._next_positions(count)
            self._position = positions.stop
            ahead, self._read_ahead = self._read_ahead, None

            def read(share: Sequence[int]) -> list[tuple[LocatedRow, Visit]]:
                rows = (
                    ahead.result() if ahead else [self._stream.row(position) for position in share]
                )
                return [
                    (row, self._stream.visit(position, row))
                    for position, row in zip(share, rows, strict=True)
                ]

            drawn = hosts.map_batches(read, positions)
        visits += [visit for _, visit in drawn]
        return [row for row, _ in drawn]
