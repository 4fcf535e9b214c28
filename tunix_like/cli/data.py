"""Loads the rows that a command's flags name."""

from pathlib import Path

import tunix_like as tl
from tunix_like.config import inputs
from tunix_like.config.inputs.data import Source
from tunix_like.data.concatenation import concatenate
from tunix_like.data.rows import Rows
from tunix_like.data.tasks import TASKS
from tunix_like.errors import require


def load_training_rows(arguments: inputs.TrainingData) -> tuple[Rows, Rows | None]:
    """Returns the rows to train on, and the held-out rows if there are any."""
    rows = load_rows(arguments.data, arguments)
    eval_rows = load_rows(arguments.eval_data, arguments) if arguments.eval_data else None
    return rows, eval_rows


def load_rows(sources: list[Source] | Source, arguments: inputs.DataArguments) -> Rows:
    """Returns the rows of all the sources, one source after another."""
    if not isinstance(sources, list):
        sources = [sources]
    return concatenate([_load_source(source, arguments) for source in sources])


def _load_source(source: Source, arguments: inputs.DataArguments) -> Rows:
    task, _, split = str(source).partition(":")
    is_built_in = task in TASKS and not Path(str(source)).is_file()
    if not is_built_in:
        return tl.data.read(
            source,
            columns=arguments.columns,
            prompt_template=arguments.prompt_template,
            chat=arguments.chat,
        )

    require(
        not arguments.columns and not arguments.prompt_template,
        f"--columns and --prompt_template don't apply to the built-in task {task}.",
    )
    task_arguments = [split or "train"]
    if task == "gsm8k" and ":" in split:  # gsm8k:SPLIT:PATH names a local copy
        task_arguments = split.split(":", maxsplit=1)
    return TASKS[task](*task_arguments)
