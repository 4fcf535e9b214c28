"""Counts the rows that a run drops, and stops a run that drops all of them."""

from typing import Self

from tunix_like.errors import require
from tunix_like.metrics import MetricsBuffer
from tunix_like.runs.callbacks import Say

MAX_REASONS_SHOWN = 3
# A run that has dropped this many rows before using any is not going to find a usable one.
MAX_DROPS_BEFORE_FIRST_USE = 10_000


class DropCounter:
    """A running count of dropped rows.

    Attributes:
        used: True once any row has been used.
        count: The number of rows dropped so far.
    """

    def __init__(self, used: bool = False) -> None:
        self.used = used
        self.count = 0
        self._first_reason = ""

    def add(self, metrics_buffer: MetricsBuffer, say: Say = lambda text: None) -> Self:
        """Counts the rows of one step, and tells the user why the run's first few were dropped."""
        for reason in metrics_buffer.dropped:
            if self.count < MAX_REASONS_SHOWN:
                say(f"RowDropped {reason}")
            if self.count == 0:
                self._first_reason = reason
            self.count += 1
        if metrics_buffer.rows_used:
            self.used = True
        if self.count >= MAX_DROPS_BEFORE_FIRST_USE:
            self.require_usable_row()
        return self

    def require_usable_row(self) -> None:
        """Raises `UserError` if rows were dropped and none was used."""
        require(self.used or self.count == 0, f"No row is left to use. {self._first_reason}")
