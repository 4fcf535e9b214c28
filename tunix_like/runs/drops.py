"""Counts the rows that a run drops, and stops a run that finds no other kind."""

from tunix_like.errors import require
from tunix_like.metrics import MetricsBuffer
from tunix_like.runs.callbacks import Say

SHOWN = 3
# A run in which this many rows were dropped before any was used is not going to find one.
MOST_BEFORE_USE = 10_000


class Drops:
    def __init__(self, used: bool = False) -> None:
        self.used, self.count, self._first = used, 0, ""

    def add(self, metrics_buffer: MetricsBuffer, say: Say = lambda text: None) -> "Drops":
        for reason in metrics_buffer.dropped[: max(SHOWN - self.count, 0)]:
            say(f"Dropped {reason}")
        self._first = self._first or next(iter(metrics_buffer.dropped), "")
        self.count += len(metrics_buffer.dropped)
        self.used |= bool(metrics_buffer.rows_used)
        if self.count >= MOST_BEFORE_USE:
            self.require_use()
        return self

    def require_use(self) -> None:
        require(self.used or not self.count, f"No row is left to use. {self._first}")
