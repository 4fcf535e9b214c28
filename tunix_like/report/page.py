"""One self-contained HTML page about one run or several."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tunix_like.errors import require
from tunix_like.report import logs, plots
from tunix_like.report.logs import Logs

SIGNATURE = b'<meta name="generator" content="tunix_like">'


def write_report(folders: Sequence[str | os.PathLike[str]], path: str | os.PathLike[str]) -> Path:
    """Writes the page and returns its path. It replaces an earlier report, and no other file."""
    require(folders and not isinstance(folders, str), "Give a list of runs' folders.")
    runs, target = [Logs.read(folder) for folder in folders], Path(path).expanduser()
    require(not target.exists() or SIGNATURE in target.read_bytes(), f"{target} exists, and is not a report.")
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    latest = [{**next(reversed(run.steps), {}), **next(reversed(run.evaluations), {})} for run in runs]
    page = pages.get_template("page.html").render(
        runs=runs,
        names=logs.names(runs),
        curves={name: _curve(runs, name) for name in plots.chief_metrics(runs)},
        phases=_table([run.phases() for run in runs]),
        latest=_table([{name: x for name, x in one.items() if not name.startswith("seconds/")} for one in latest]),
        settings=_table([run.settings for run in runs]),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, encoding="utf-8", errors="backslashreplace")
    return target


def _curve(runs: list[Logs], name: str) -> str:
    figure, image = plots.new_figure(), io.BytesIO()
    plots.draw(figure.axes[0], runs, name)
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def _table(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A row for each name, with each run's value or None."""
    return {name: [column.get(name) for column in columns] for column in columns for name in column}
