"""Plots metrics against steps with Matplotlib, for one run or several."""

import io
import itertools
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tunix_like.config.checks import listed
from tunix_like.errors import require
from tunix_like.report import logs
from tunix_like.report.logs import Logs, Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DEFAULT_METRICS = (
    "reward",
    "loss",
    "token_accuracy",
    "accuracy",
    "margin",
    "kl",
    "entropy",
    "completion_length",
    "truncated_share",
    "equal_reward_share",
    "critic/explained_variance",
    "grad_norm",
    "learning_rate",
    "tokens_per_second",
)
PANEL_WIDTH_INCHES = 4.2
PANEL_HEIGHT_INCHES = 2.6
TITLE_WIDTH_CHARACTERS = 36
MAX_POINTS = 500
MAX_COLUMNS = 3
COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()


class _Curve(NamedTuple):
    steps: list[int]
    values: list[float]


def plot(folders: logs.Folders, metrics: Sequence[str] | str = ()) -> "Figure":
    """Returns a Matplotlib figure with a panel for each metric.

    Lines are training steps, and dots are evaluations.

    Args:
        folders: The output folder of one run, or a list of several to compare.
        metrics: The names of the metrics to plot. The default is the main ones that were logged.
    """
    runs = logs.read_all(folders)
    shown = listed(metrics) or default_metrics(runs)
    require(shown, "These runs have logged no step yet.")
    for metric in shown:
        require(_is_logged(runs, metric), f"No run has logged {metric!r}.")

    columns = min(len(shown), MAX_COLUMNS)
    rows = math.ceil(len(shown) / columns)
    size = (PANEL_WIDTH_INCHES * columns, PANEL_HEIGHT_INCHES * rows)
    figure = _import_figure_class()(size, layout="tight")
    figure.subplots(rows, columns)
    for axes, metric in zip(figure.axes, shown, strict=False):
        _draw(axes, runs, metric)
        title = textwrap.fill(metric, TITLE_WIDTH_CHARACTERS)
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    for unused_axes in figure.axes[len(shown) :]:
        unused_axes.remove()
    if len(runs) > 1:
        _add_legend(figure.axes[0], runs)
    # With this method, a notebook shows the figure although pyplot was never imported.
    figure._repr_png_ = lambda: _render(figure, "png")  # type: ignore[attr-defined]
    return figure


def default_metrics(runs: list[Logs]) -> list[str]:
    """Returns those of the main metrics that any run has logged, and each reward function's."""
    main = [metric for metric in DEFAULT_METRICS if _is_logged(runs, metric)]
    rates = {step.get("learning_rate") for run in runs for step in run.steps} - {None}
    if len(rates) == 1:  # A constant rate is among the settings, and makes no curve.
        main.remove("learning_rate")
    return [*main[:1], *_reward_functions(runs), *main[1:]]


def _reward_functions(runs: list[Logs]) -> list[str]:
    """Returns each function's metric, unless there is just one, and it is the reward itself."""
    records = [record for run in runs for record in run.steps + run.evaluations]
    equals_reward: dict[str, bool] = {}
    for record in records:
        for logged_name, value in record.items():
            name = logged_name.removeprefix("eval/")
            if name.startswith("rewards/"):
                is_equal = value == record.get("reward" if name == logged_name else "eval/reward")
                equals_reward[name] = equals_reward.get(name, True) and is_equal
    return [] if list(equals_reward.values()) == [True] else list(equals_reward)


def untitled_svg(runs: list[Logs], metric: str) -> bytes:
    """Returns one metric's panel as an image for a page, which sets the title in its own text."""
    figure = _import_figure_class()((PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES))
    # Fixed margins are quicker than a tight layout, and line up the images.
    margins = {"left": 0.17, "right": 0.96, "bottom": 0.16, "top": 0.96}
    _draw(figure.subplots(gridspec_kw=margins), runs, metric)
    return _render(figure, "svg")


def _import_figure_class() -> type["Figure"]:
    """Imports Matplotlib, which is slow, and hides its notice that it is indexing the fonts."""
    font_logger = logging.getLogger("matplotlib.font_manager")
    level = font_logger.level
    font_logger.setLevel(logging.ERROR)
    try:
        from matplotlib.figure import Figure
    finally:
        font_logger.setLevel(level)
    return Figure


def _draw(axes: "Axes", runs: list[Logs], metric: str) -> None:
    """Draws one metric. Each run adds two lines to `axes`: its steps, then its evaluations."""
    for run, colour in zip(runs, itertools.cycle(COLOURS)):
        training = _curve(run.steps, metric)
        style = "." if len(training.steps) == 1 else "-"
        axes.plot(training.steps, training.values, style, color=colour, linewidth=1.2)
        held_out = _curve(run.evaluations, f"eval/{metric}")
        axes.plot(held_out.steps, held_out.values, "o:", color=colour, linewidth=1, mfc="white")
    # Matplotlib's own labels leave a factor such as 1e-7 to a note above the panel.
    axes.yaxis.set_major_formatter("{x:.6g}")
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def _render(figure: "Figure", image_format: str) -> bytes:
    """Returns the figure as the bytes of an image file, in a format such as "png" or "svg"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format)
    return buffer.getvalue()


def _add_legend(axes: "Axes", runs: list[Logs]) -> None:
    training_lines = axes.lines[::2]
    legend = axes.legend(training_lines, logs.short_names(runs), fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a dollar sign in a folder's name is not TeX


def _is_logged(runs: list[Logs], metric: str) -> bool:
    for run in runs:
        for record in run.steps + run.evaluations:
            if metric in record or f"eval/{metric}" in record:
                return True
    return False


def _curve(records: list[Record], metric: str) -> _Curve:
    """Returns up to `MAX_POINTS` points. In a long run, each is a mean over consecutive steps."""
    records = [record for record in records if record.get(metric) is not None]
    window_size = max(math.ceil(len(records) / MAX_POINTS), 1)
    curve = _Curve(steps=[], values=[])
    for start in range(0, len(records), window_size):
        window = records[start : start + window_size]
        curve.steps.append(window[-1]["step"])
        curve.values.append(sum(record[metric] for record in window) / len(window))
    return curve
