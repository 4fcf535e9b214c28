"""Refuses, before the first step, the settings and the rows that would fail later."""

import math
import time
from collections.abc import Callable, Sequence

from tunix_like import digests
from tunix_like.config.training import TrainingConfig
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.runs.defaults import ResolvedSettings
from tunix_like.runs.endless_stream import Stream

# Checking a row costs as much as tokenizing it. Rows past this time are checked as they are used.
SECONDS_TO_CHECK_AHEAD = 3
ROWS_TO_CHECK_AT_ONCE = 64


def coming_positions(
    settings: ResolvedSettings, stream: Stream, steps_done: int, saves: bool
) -> range:
    """Checks the run's length. Returns the positions of its next rows, for one epoch at most."""
    steps_of_epochs = math.ceil(settings.num_epochs * len(stream.rows) / settings.batch_size)
    require(
        settings.num_epochs == 1 or (settings.max_steps or 0) <= steps_of_epochs,
        f"num_epochs={settings.num_epochs} ends at step {steps_of_epochs}, "
        f"but max_steps is {settings.max_steps}. Give only one of them.",
    )
    steps_left = stream.last_step(settings, steps_done) - steps_done
    require(
        steps_left > 0 or saves,  # A run with a folder says itself that it had ended.
        f"This learner has taken its {steps_done} steps. "
        "Raise max_steps or num_epochs, or make a new one.",
    )
    count = min(max(steps_left, 0) * settings.batch_size, len(stream.rows))
    return range(stream.used_count, stream.used_count + count)


def require_held_out(config: TrainingConfig, held_out: Rows | None) -> None:
    """Refuses the settings that need held-out rows, if there are none."""
    for name in ("keep_best", "patience", "eval_every"):
        if getattr(config, name):
            require(
                held_out,
                f"{name} needs held-out rows. Give eval_rows (--eval_data or --eval_fraction).",
            )


def remarks(
    settings: ResolvedSettings, total_steps: int, stream: Stream, held_out: Rows | None
) -> list[str]:
    """Returns what the user should know of a run, once it has been resumed or branched."""
    lines = []
    if settings.warmup_steps > total_steps:
        lines.append(
            f"The warm-up takes {settings.warmup_steps} steps and the run only {total_steps}, "
            f"so the rate stays below {total_steps / settings.warmup_steps:.0%} of learning_rate."
        )
    if held_out and stream.gone:
        rows = (row_at(held_out, i) for i in range(len(held_out)))
        if count := sum(digests.of_row(row) in stream.gone for row in rows):
            lines.append(
                f"{count} of the {len(held_out)} held-out rows were trained on before this step, "
                "so the evaluation will look better than it would on new data."
            )
    return lines


def check_ahead(
    check_rows: Callable[[list[LocatedRow]], None],
    read: Callable[[int], LocatedRow],
    positions: range,
) -> None:
    """Gives `check_rows` as many of the rows at these positions as there is time for."""

    def check(share: Sequence[int]) -> None:
        deadline = time.monotonic() + SECONDS_TO_CHECK_AHEAD
        for start in range(0, len(share), ROWS_TO_CHECK_AT_ONCE):
            if time.monotonic() >= deadline:
                break
            check_rows(list(map(read, share[start : start + ROWS_TO_CHECK_AT_ONCE])))

    hosts.in_shares(positions, check)
