"""Writes one self-contained HTML page that shows a run, or compares several."""

import base64
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from tunix_like.errors import require
from tunix_like.report import logs, plots
from tunix_like.report.logs import Logs

# Every report holds this tag, by which we know that a file is ours to replace.
SIGNATURE = b'<meta name="generator" content="tunix_like">'


def write_report(folders: logs.Folders, path: str | os.PathLike[str]) -> Path:
    """Writes an HTML page with the runs' curves, timings, samples and settings.

    Args:
        folders: The output folder of one run, or a list of several to compare.
        path: The file to write. An earlier report there is replaced, and any other file is refused.

    Returns:
        The path of the page.
    """
    runs = logs.read_all(folders)
    target = Path(path).expanduser()
    require(
        not target.exists() or SIGNATURE in target.read_bytes(),
        f"{target} exists, and is not a report.",
    )
    html = _render(runs)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A half-written page might lack the signature, and could then never be replaced.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "page")
        draft.write_text(html, encoding="utf-8", errors="backslashreplace")
        return draft.replace(target)


def _render(runs: list[Logs]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        runs=runs,
        colours=plots.COLOURS,
        names=logs.short_names(runs),
        curves={metric: _base64_svg(runs, metric) for metric in plots.default_metrics(runs)},
        phases=_side_by_side([run.seconds_per_phase() for run in runs]),
        latest=_side_by_side([run.latest_metrics() for run in runs]),
        settings=_side_by_side([run.settings for run in runs]),
    )


def _base64_svg(runs: list[Logs], metric: str) -> str:
    figure = plots.new_figure()
    plots.draw(figure.axes[0], runs, metric)
    return base64.b64encode(plots.render(figure, "svg")).decode()


def _side_by_side(per_run: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    """Returns a table that has, for each name, every run's value or None."""
    table = {}
    for values in per_run:
        for name in values:
            table[name] = [run_values.get(name) for run_values in per_run]
    return table
