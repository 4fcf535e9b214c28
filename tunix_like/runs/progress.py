"""Shows a run's progress: a bar in a terminal or notebook, and otherwise one line for each step."""

import importlib.util
import logging
import sys
from collections.abc import Sequence

from rich import progress
from rich.console import Console

from tunix_like.devices import hosts
from tunix_like.errors import printable
from tunix_like.metrics import Metrics

# A longer sequence is shown without its middle.
MOST_CHARACTERS_SHOWN = 800


class Progress:
    """Prints a run's steps, evaluations and messages to standard error.

    Args:
        title: The text in front of the bar.
        shown_metrics: The metrics to show, where there are such. "a/" stands for all under it.
        steps_done: The step that the run starts or resumes from.
        total_steps: The step at which it will end.
        visible: If False, nothing is printed, and warnings go to Python's logging.
    """

    def __init__(
        self,
        title: str,
        shown_metrics: Sequence[str],
        steps_done: int,
        total_steps: int,
        visible: bool,
    ) -> None:
        self._console = Console(
            stderr=True, quiet=not visible, markup=False, highlight=False, soft_wrap=True
        )
        self._shown_metrics = shown_metrics
        self._total_steps = total_steps
        self._shows_bar = visible and _can_redraw(self._console)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[summary]}", markup=False),
            console=self._console,
            disable=not self._shows_bar,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(title, total=total_steps, completed=steps_done, summary="")
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def step(self, step: int, metrics: Metrics) -> None:
        """Shows that a training step has ended."""
        summary = _summary(metrics, self._shown_metrics)
        self._bar.update(self._task, completed=step, summary=summary)
        if not self._shows_bar:
            seconds = metrics["seconds/step"]
            self.say(f"step {step}/{self._total_steps}  {summary}  {seconds:.2f} s")

    def evaluation(self, step: int, metrics: Metrics) -> None:
        """Shows the results of an evaluation."""
        results = {name.removeprefix("eval/"): value for name, value in metrics.items()}
        self.say(f"evaluation at step {step}  {_summary(results, self._shown_metrics)}")

    def row(self, where: str, sequences: Sequence[str]) -> None:
        """Shows the texts that a row becomes, indented so that none can pass for a line of ours."""
        if not sequences:
            return
        legend = " Trained tokens are between ⟦ and ⟧." if "⟦" in sequences[0] else ""
        self.say(f"This is how the model sees {where}.{legend}")
        half = MOST_CHARACTERS_SHOWN // 2
        for text in sequences:
            if len(text) > MOST_CHARACTERS_SHOWN:
                text = f"{text[:half]} […] {text[-half:]}"
            self.say("\n".join(f"  │ {line}" for line in text.split("\n")))

    def say(self, text: str) -> None:
        """Prints a line above the bar, unless progress is hidden."""
        self._console.print(printable(text))

    def warn(self, text: str) -> None:
        """Prints a line that the user must see even if progress is hidden."""
        if not self._console.quiet:
            self.say(text)
        elif hosts.is_first():
            logging.getLogger("tunix_like").warning(printable(text))


def _can_redraw(console: Console) -> bool:
    if console.is_jupyter:
        return importlib.util.find_spec("ipywidgets") is not None
    return console.is_terminal


def _summary(metrics: Metrics, shown_metrics: Sequence[str]) -> str:
    """Returns a text such as "loss 0.52  accuracy 0.81"."""
    names = []
    for shown in shown_metrics:
        if shown in metrics:
            names.append(shown)
        elif shown.endswith("/"):
            members = [name for name in metrics if name.startswith(shown)]
            if len(members) > 1:  # A single reward function's score is the reward.
                names += members
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names)
