"""Writes one self-contained HTML page that shows a run, or compares several."""

import base64
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from tunix_like import buckets
from tunix_like.errors import require
from tunix_like.report import logs, plots, samples
from tunix_like.report.logs import Logs

# Every report holds this tag, by which we know that a file is ours to replace.
SIGNATURE = b'<meta name="generator" content="tunix_like">'
# The held-out metrics that the page opens with, besides each reward function's.
HEADLINE_METRICS = ("reward", "loss", "token_accuracy", "accuracy", "margin")


def write_report(folders: logs.Folders, path: str | os.PathLike[str]) -> buckets.AnyPath:
    """Writes an HTML page with the runs' curves, timings, samples and settings.

    Args:
        folders: The output folder of one run, or a list of several to compare.
        path: The file to write. An earlier report there is replaced, and any other file is refused.

    Returns:
        The path of the page.
    """
    runs = logs.read_all(folders)
    target = buckets.as_path(path)
    require(
        not target.exists() or SIGNATURE in target.read_bytes(),
        f"{target} exists, and is not a report.",
    )
    html = _render(runs)
    if not isinstance(target, Path):
        buckets.write(target, html.encode(errors="backslashreplace"))
        return target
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
    templates.filters["shown"] = _shown
    settings = _side_by_side([run.settings for run in runs])
    unset = [name for name, values in settings.items() if all(map(_is_unset, values))]
    return templates.get_template("page.html").render(
        runs=runs,
        colours=plots.COLOURS,
        names=logs.short_names(runs),
        overview=_side_by_side([_overview(run) for run in runs]),
        curves={metric: _base64_svg(runs, metric) for metric in plots.default_metrics(runs)},
        phases=_side_by_side([run.seconds_per_phase() for run in runs]),
        latest=_side_by_side([run.latest_metrics() for run in runs]),
        samples=[samples.select(run) for run in runs],
        settings={name: values for name, values in settings.items() if name not in unset},
        unset=unset,
    )


def _overview(run: Logs) -> dict[str, object]:
    """Returns what was trained and how, and what that did to the held-out metrics."""
    settings = run.settings
    last_step = run.steps[-1]["step"] if run.steps else 0
    lines = {
        "Learner": settings.get("learner"),
        "Starting model": settings.get("model"),
        "LoRA rank": settings.get("lora.rank"),
        "Learning rate": settings.get("learning_rate"),
        "Trained for": "1 step" if last_step == 1 else f"{last_step} steps",
    }
    if run.evaluations:
        first = run.evaluations[0]
        last = run.evaluations[-1]
        functions = [name for name in last if name.startswith("eval/rewards/")]
        reward, *others = [f"eval/{name}" for name in HEADLINE_METRICS]
        for name in [reward, *(functions if len(functions) > 1 else []), *others]:
            ends = [first] if first is last else [first, last]
            values = [f"{end[name]:.4g}" for end in ends if end.get(name) is not None]
            lines[f"Held-out {name.removeprefix('eval/')}"] = " → ".join(values) or None
    return {name: value for name, value in lines.items() if value is not None}


def _shown(value: object) -> str:
    """Returns a setting, a metric or a gold as a person would type it."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_unset(value: object) -> bool:
    return value in (None, [], {})


def _base64_svg(runs: list[Logs], metric: str) -> str:
    return base64.b64encode(plots.untitled_svg(runs, metric)).decode()


def _side_by_side(per_run: Sequence[Mapping[str, object]]) -> dict[str, list[object]]:
    """Returns a table that has, for each name, every run's value or None."""
    table = {}
    for values in per_run:
        for name in values:
            table[name] = [run_values.get(name) for run_values in per_run]
    return table
