"""One self-contained HTML page about one run or several."""

import base64
import os
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from tunix_like.errors import require
from tunix_like.report import logs, plots
from tunix_like.report.logs import Logs

SIGNATURE = b'<meta name="generator" content="tunix_like">'


def write_report(folders: logs.Folders, path: str | os.PathLike[str]) -> Path:
    """Writes the page and returns its path. It replaces an earlier report, and no other file."""
    runs, target = logs.read_all(folders), Path(path).expanduser()
    require(
        not target.exists() or SIGNATURE in target.read_bytes(),
        f"{target} exists, and is not a report.",
    )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    latest = [
        {**next(reversed(run.steps), {}), **next(reversed(run.evaluations), {})} for run in runs
    ]
    page = pages.get_template("page.html").render(
        runs=runs,
        colours=plots.COLOURS,
        names=logs.names(runs),
        curves={name: _image(runs, name) for name in plots.chief_metrics(runs)},
        phases=_table([run.phases() for run in runs]),
        latest=_table(
            [
                {name: x for name, x in one.items() if not name.startswith("seconds/")}
                for one in latest
            ]
        ),
        settings=_table([run.settings for run in runs]),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (whole := Path(scratch, "page")).write_text(
            page, encoding="utf-8", errors="backslashreplace"
        )
        return whole.replace(target)


def _image(runs: list[Logs], name: str) -> str:
    figure = plots.new_figure()
    plots.draw(figure.axes[0], runs, name)
    return base64.b64encode(plots.image(figure, "svg")).decode()


def _table(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A row for each name, with each run's value or None."""
    return {name: [column.get(name) for column in columns] for column in columns for name in column}
