"""Curves of metrics over steps, for one run or several."""

import io
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from tunix_like.config.checks import listed
from tunix_like.errors import require
from tunix_like.report import logs
from tunix_like.report.logs import Logs, Record

CHIEF_METRICS = (
    *(
        "reward",
        "loss",
        "accuracy",
        "kl",
        "entropy",
        "completion_length",
        "truncated_share",
        "equal_reward_share",
    ),
    *("critic/explained_variance", "grad_norm", "tokens_per_second"),
)
PANEL_INCHES = 4.2, 2.6
MOST_POINTS = 500
COLUMNS = 3
COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()


def plot(folders: logs.Folders, metrics: Sequence[str] | str = ()) -> Any:
    """A Matplotlib figure of the runs in these folders. Lines are training steps, and dots are evaluations."""
    runs = logs.read_all(folders)
    shown = listed(metrics) or chief_metrics(runs)
    require(shown, "These runs have logged no step yet.")
    for name in shown:
        require(_logged(runs, name), f"No run has logged {name!r}.")
    columns = min(len(shown), COLUMNS)
    figure = new_figure(-(-len(shown) // columns), columns)
    for axes, name in zip(figure.axes, shown, strict=False):
        draw(axes, runs, name)
    for axes in figure.axes[len(shown) :]:
        axes.remove()
    if len(runs) > 1:
        for text in (
            figure.axes[0]
            .legend(figure.axes[0].lines[::2], logs.names(runs), fontsize=8)
            .get_texts()
        ):
            text.set_parse_math(False)
    figure._repr_png_ = lambda: image(figure, "png")  # so that a notebook shows it without pyplot
    return figure


def image(figure: Any, kind: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def new_figure(rows: int = 1, columns: int = 1) -> Any:
    logging.getLogger("matplotlib.font_manager").setLevel(
        logging.ERROR
    )  # it announces its first look at the fonts
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(
        (PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows),
        layout="tight" if rows * columns > 1 else None,
    )
    figure.subplots(
        rows, columns, gridspec_kw=None if rows * columns > 1 else {"left": 0.16, "bottom": 0.18}
    )
    return figure


def chief_metrics(runs: list[Logs]) -> list[str]:
    return [name for name in CHIEF_METRICS if _logged(runs, name)]


def draw(axes: Any, runs: list[Logs], name: str) -> None:
    for run, colour in zip(runs, itertools.cycle(COLOURS)):
        steps, values = _curve(run.steps, name)
        axes.plot(steps, values, "." if len(steps) == 1 else "-", color=colour, linewidth=1.2)
        axes.plot(
            *_curve(run.evaluations, f"eval/{name}"), "o", color=colour, markerfacecolor="white"
        )
    axes.set_title(name, loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def _logged(runs: list[Logs], name: str) -> bool:
    return any(
        name in one or f"eval/{name}" in one for run in runs for one in run.steps + run.evaluations
    )


def _curve(records: list[Record], name: str) -> tuple[list[float], list[float]]:
    """A long run's points are means over neighbouring steps."""
    points = [record for record in records if record.get(name) is not None]
    size = max(-(-len(points) // MOST_POINTS), 1)
    pieces = [points[start : start + size] for start in range(0, len(points), size)]
    return [piece[-1]["step"] for piece in pieces], [
        sum(one[name] for one in piece) / len(piece) for piece in pieces
    ]
