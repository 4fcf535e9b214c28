"""Loads the rows that a command's flags name."""

import itertools
import sys
from pathlib import Path
from typing import Any

import tunix_like as tl
from tunix_like.config import inputs
from tunix_like.config.inputs.data import Source, SourceArguments
from tunix_like.data import grain_datasets
from tunix_like.data.concatenation import concatenate
from tunix_like.data.readers.hub import HUB_PREFIX
from tunix_like.data.rows import Rows
from tunix_like.data.tasks import TASKS
from tunix_like.devices import hosts
from tunix_like.errors import require

# Each source may have its own value of these flags, which are arguments of `tl.data.read`.
READ_OPTIONS = ("columns", "prompt_template", "chat", "system_prompt", "streaming")
# A stream that is not trained on is read into memory, up to this many rows.
MOST_STREAMED_ROWS = 50_000


def load_training_rows(arguments: inputs.TrainingData) -> tuple[Rows, Rows | None]:
    """Returns the rows to train on, and the held-out rows if there are any."""
    sources = _sources(arguments.data)
    eval_sources = _sources(arguments.eval_data or [])
    _require_something_to_stream(sources + eval_sources, arguments)
    require(
        all(source.weight is None for source in eval_sources),
        "A weight would have no effect in --eval_data, where each row counts once.",
    )
    weights = [source.weight for source in sources if source.weight is not None]
    require(
        len(weights) in (0, len(sources)), "Give a weight to every source of --data, or to none."
    )

    loaded = [_load_source(source, arguments) for source in sources]
    rows = tl.data.mix(loaded, weights or None)
    if not arguments.eval_fraction:
        return rows, _load_in_turn(eval_sources, arguments) if eval_sources else None

    rows, eval_rows = tl.data.split(rows, arguments.eval_fraction)
    row_count = sum(map(len, loaded))
    if hosts.is_first():
        print(
            f"Holding out {len(eval_rows):,} of the {row_count:,} rows "
            f"({len(eval_rows) / row_count:.1%}). Rows with the same prompt are on one side.",
            file=sys.stderr,
        )
    return rows, eval_rows


def load_rows(sources: list[Source] | Source, arguments: inputs.DataArguments) -> Rows:
    """Returns each row of the sources once, whatever their weights, one source after another."""
    return _load_in_turn(_sources(sources), arguments)


def _sources(values: list[Source] | Source) -> list[SourceArguments]:
    return list(map(SourceArguments.of, values if isinstance(values, list) else [values]))


def _is_on_hub(source: SourceArguments) -> bool:
    return str(source.path).startswith(HUB_PREFIX)


def _require_something_to_stream(
    sources: list[SourceArguments], arguments: inputs.DataArguments
) -> None:
    require(
        not arguments.streaming or any(map(_is_on_hub, sources)),
        "--streaming would have no effect without a hub data set (hf:NAME).",
    )


def _load_in_turn(sources: list[SourceArguments], arguments: inputs.DataArguments) -> Rows:
    loaded = []
    for source in sources:
        rows = _load_source(source, arguments)
        if grain_datasets.may_be_endless(rows):
            rows = list(itertools.islice(rows, MOST_STREAMED_ROWS + 1))
            name, _, split = str(source.path).partition("@")
            require(
                len(rows) <= MOST_STREAMED_ROWS,
                f"The stream {source.path} has more than {MOST_STREAMED_ROWS:,} rows. "
                f"Say how many to take, as in '{name}@{split or 'train'}[:1000]'.",
            )
        loaded.append(rows)
    return concatenate(loaded)


def _load_source(source: SourceArguments, arguments: inputs.DataArguments) -> Any:
    options = {name: getattr(source, name) for name in READ_OPTIONS}
    for name in READ_OPTIONS:
        if options[name] is None and (name != "streaming" or _is_on_hub(source)):
            options[name] = getattr(arguments, name)

    task, _, split = str(source.path).partition(":")
    is_built_in = task in TASKS and not Path(str(source.path)).is_file()
    if not is_built_in:
        return tl.data.read(source.path, **options)

    require(
        not options["columns"] and not options["prompt_template"],
        f"--columns and --prompt_template don't apply to the built-in task {task}.",
    )
    require(not options["streaming"], f"The built-in task {task} can't be streamed.")
    task_arguments = [split or "train"]
    if task == "gsm8k" and ":" in split:  # gsm8k:SPLIT:PATH names a local copy
        task_arguments = split.split(":", maxsplit=1)
    rows = TASKS[task](*task_arguments)
    system_prompt = options["system_prompt"]
    return tl.data.with_system_prompt(rows, system_prompt) if system_prompt else rows
