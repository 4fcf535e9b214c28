"""A progress bar in a terminal or notebook, and a line a step where output goes to a file."""

import importlib.util
import logging
import sys

from rich import progress
from rich.console import Console

from tunix_like.devices import hosts
from tunix_like.errors import printable
from tunix_like.metrics import Metrics

SHOWN = ("loss", "reward", "accuracy", "kl")


def _summary(metrics: Metrics, prefix: str = "") -> str:
    return "  ".join(
        f"{name} {metrics[prefix + name]:.4g}" for name in SHOWN if prefix + name in metrics
    )


class Progress:
    def __init__(self, title: str, done: int, total: int, visible: bool) -> None:
        self._console = Console(
            stderr=True, quiet=not visible, markup=False, highlight=False, soft_wrap=True
        )
        can_redraw = (
            importlib.util.find_spec("ipywidgets")
            if self._console.is_jupyter
            else self._console.is_terminal
        )
        self._live, self._total = visible and can_redraw, total
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[summary]}", markup=False),
            console=self._console,
            disable=not self._live,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, summary="")
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def step(self, step: int, metrics: Metrics) -> None:
        self._bar.update(self._task, completed=step, summary=_summary(metrics))
        if not self._live:
            self.say(
                f"step {step}/{self._total}  {_summary(metrics)}  {metrics['seconds/step']:.2f} s"
            )

    def evaluation(self, step: int, metrics: Metrics) -> None:
        self.say(f"evaluation at step {step}  {_summary(metrics, 'eval/')}")

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def warn(self, text: str) -> None:
        """For what the user must hear even without a progress bar."""
        if not self._console.quiet:
            self.say(text)
        elif hosts.is_first():
            logging.getLogger("tunix_like").warning(printable(text))
