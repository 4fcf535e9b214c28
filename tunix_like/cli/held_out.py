"""Chooses the rows that `eval` measures, and never calls a run's training rows held out."""

import dataclasses

from tunix_like.cli.data import READ_OPTIONS, load_rows, load_training_rows
from tunix_like.cli.training_flags import TrainingFlags
from tunix_like.config import inputs
from tunix_like.config.checks import listed
from tunix_like.config.inputs.data import SourceArguments
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.errors import require


def rows_to_measure(
    arguments: inputs.TrainingData, training: TrainingFlags | None
) -> tuple[Rows, str]:
    """Returns the held-out rows if the flags name any, and else all, with words that say which."""
    sources = arguments.eval_data or arguments.data
    if arguments.eval_fraction:
        rows = _held_out(arguments, training)
    else:  # With --eval_data, the training data need not be on this machine.
        rows = load_rows(sources, arguments)

    sources = sources if isinstance(sources, list) else [sources]
    names = ", ".join(str(SourceArguments.of(source).path) for source in sources)
    if arguments.eval_data or arguments.eval_fraction:
        return rows, f"the {len(rows):,} held-out rows of {names}"
    return rows, f"all {len(rows):,} rows of {names}"


def _held_out(arguments: inputs.TrainingData, training: TrainingFlags | None) -> Rows:
    run_config = training.run_config if training else {}
    if listed(run_config.get("data")) != listed(arguments.data):
        return _split_off(arguments)

    fraction = run_config.get("eval_fraction") or 0
    require(
        (arguments.eval_fraction or 0) <= fraction,
        f"The run held out {fraction:.0%} of its --data, and trained on the rest. So "
        f"--eval_fraction {arguments.eval_fraction} would take rows that the model has learned. "
        "Leave it out, or give other rows as --eval_data.",
    )
    options = {name: run_config[name] for name in READ_OPTIONS if name in run_config}
    as_in_the_run = dataclasses.replace(arguments, **options)
    if as_in_the_run == arguments:
        return _split_off(arguments)
    # The split goes by the prompts, which are now made in another way.
    held_out = _split_off(as_in_the_run)
    places = {row_at(held_out, i).where for i in range(len(held_out))}
    rows = load_rows(arguments.data, arguments)
    return [row for i in range(len(rows)) if (row := row_at(rows, i)).where in places]


def _split_off(arguments: inputs.TrainingData) -> Rows:
    _, rows = load_training_rows(arguments)
    assert rows is not None
    return rows
