"""Prepares the batches of coming steps on other threads, while the devices train."""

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
from tunix_like.models.language_model import LanguageModel
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.endless_stream import Stream
from tunix_like.runs.row_stream import Visit


@dataclass
class PendingStep:
    """One training step on its way from rows to an update.

    Attributes:
        index: The number of steps before it.
        rows: The rows that it starts with.
        draw_rows: Takes a count, and returns that many further rows, or as many as are left.
        metrics: What is added here is logged with the step.
        rollout_model: The actor that samples for it, which had been trained for `version` steps.
        sampling_rounds: The number of times that rollouts were sampled for it so far.
        batch: What it learns from. It is None if there is nothing to learn.
        visits: The rows that were drawn for it, as the stream records them.
    """

    index: int
    rows: list[LocatedRow] = field(default_factory=list)
    draw_rows: Callable[[int], list[LocatedRow]] = lambda count: []
    metrics: MetricsBuffer = field(default_factory=MetricsBuffer)
    rollout_model: LanguageModel | None = None
    version: int = 0
    sampling_rounds: int = 0
    batch: Any = None
    visits: list[Visit] = field(default_factory=list)


class Feed:
    """Keeps `lookahead` steps in preparation. At 0, a step is prepared when it is asked for.

    Args:
        begin: Gives a step what it needs of the model. It is called between updates.
        prepare: Returns a step's batch. With a lookahead, it is called on another thread.
        prefetch: Without a lookahead, it gets the next step's index and this host's rows of it,
            by their places in the batch, during the update before.
    """

    def __init__(
        self,
        stream: Stream,
        settings: ResolvedSettings,
        lookahead: int,
        begin: Callable[[PendingStep], None],
        prepare: Callable[[PendingStep], Any],
        prefetch: Callable[[int, dict[int, LocatedRow]], None],
    ) -> None:
        self._stream = stream
        self._position = stream.used_count
        self._end = stream.end(settings)
        self._batch_size = settings.batch_size
        # Hosts must launch their programs in one order, which threads would not keep.
        self._lookahead = 0 if hosts.is_multi_host() else lookahead
        self._begin = begin
        self._prepare = prepare
        self._prefetch = prefetch
        self._threads = StoppableThreads()
        self._drawing = threading.RLock()
        self._in_preparation: collections.deque[Future[PendingStep]] = collections.deque()
        self._prefetched_rows: Future[list[LocatedRow]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.stop()

    def next(self, index: int, total_steps: int) -> PendingStep:
        """Returns the step with this index, prepared. A failure in preparing it is raised here."""
        if not self._lookahead:
            step = self._with_batch(self._new_step(index))
            if index + 1 < total_steps:
                positions = self._next_positions(self._batch_size)
                self._prefetched_rows = self._threads.submit(self._read_ahead, index + 1, positions)
            return step

        first_new = index + len(self._in_preparation)
        for coming in range(first_new, min(index + 1 + self._lookahead, total_steps)):
            if self._position != self._end:
                step = self._new_step(coming)
                self._in_preparation.append(self._threads.submit(self._with_batch, step))
        return self._in_preparation.popleft().result()

    def _new_step(self, index: int) -> PendingStep:
        step = PendingStep(index)
        step.draw_rows = functools.partial(self._draw_rows, step.visits)
        with step.metrics.phase("data"):
            step.rows = step.draw_rows(self._batch_size)
        self._begin(step)
        return step

    def _with_batch(self, step: PendingStep) -> PendingStep:
        step.batch = self._prepare(step)
        step.rollout_model = None  # This frees its weights.
        return step

    def _next_positions(self, count: int) -> range:
        end = self._position + count
        return range(self._position, end if self._end is None else min(end, self._end))

    def _read_ahead(self, index: int, positions: range) -> list[LocatedRow]:
        """Returns this host's share of a step's rows."""
        rows = [self._stream.row(position) for position in hosts.local_share(positions)]
        places = hosts.local_share(range(len(positions)))
        self._prefetch(index, dict(zip(places, rows, strict=True)))
        return rows

    def _draw_rows(self, visits: list[Visit], count: int) -> list[LocatedRow]:
        """Returns the next rows, and adds them to `visits`. Each host reads its share of them."""
        stream = self._stream
        with self._drawing:
            positions = self._next_positions(count)
            self._position = positions.stop
            prefetched = self._prefetched_rows
            self._prefetched_rows = None

            def read(share: Sequence[int]) -> list[tuple[LocatedRow, Visit]]:
                rows = prefetched.result() if prefetched else list(map(stream.row, share))
                return list(zip(rows, map(stream.visit, share, rows), strict=True))

            drawn = hosts.map_batches(read, positions)
        visits += [visit for _, visit in drawn]
        return [row for row, _ in drawn]
