"""Refuses unused columns that belong in the prompt, such as the passage that a question is on."""

import shlex
from collections.abc import Sequence

from tunix_like.data.columns import columns_flag
from tunix_like.data.contents import trained_columns
from tunix_like.data.layouts.adapters import question_columns
from tunix_like.data.rows import MOST_NAMES_SHOWN, LocatedRow
from tunix_like.data.unused_columns.extra_columns import (
    ExtraColumn,
    source_of_completion,
    unused_columns_error,
)
from tunix_like.data.unused_columns.names import ANSWER_NAME, INPUT_NAME, is_bookkeeping

MULTIPLE_CHOICE_NAMES = ("a", "b", "c", "d", "e")


def belongs_in_prompt(column: ExtraColumn, method: str) -> bool:
    """Returns whether the model seems to need the column in order to give the answer."""
    row = column.rows[0]
    if "prompt" not in row or trained_columns(row, method) == ["text"] or column.repeats_the_row():
        return False
    name = column.snake_name
    if INPUT_NAME.fullmatch(name):
        return True

    # Weaker signs count only where the prompt is our guess, and not the user's own column.
    if not _has_guessed_prompt(row) or is_bookkeeping(column.name):
        return False
    last_word = name.rpartition("_")[2]
    if name in MULTIPLE_CHOICE_NAMES or INPUT_NAME.fullmatch(last_word):
        return True
    if not column.is_prose():
        return False

    # Prose under a name such as `solution` is no input, but may be what SFT should have learned.
    user_chose_completion = row.options is not None and "completion" in row.options.columns
    has_guessed_answer = method == "sft" and not user_chose_completion
    return has_guessed_answer or not ANSWER_NAME.search(name)


def _has_guessed_prompt(row: LocatedRow) -> bool:
    """Returns whether a layout made the prompt from a question, or from a pair's shared start."""
    if "prompt" not in row.derived or "messages" in row:
        return False
    return bool(question_columns(row)) or isinstance(row.get("chosen"), str)


def refuse_lost_inputs(inputs: Sequence[ExtraColumn], rows: Sequence[LocatedRow]) -> None:
    """Raises `UserError` if there are any `inputs`, with flags that put them into the prompt."""
    if not inputs:
        return
    names = [column.name for column in inputs]
    flags = _flags_to_add_to_prompt(names, inputs[0].rows[0], rows)
    remedy = "Put that into the prompt or the answer."
    if flags:
        remedy = f"To show that to the model, give {flags}."
    raise unused_columns_error(inputs, "would go unused, and the model would never see it", remedy)


def _flags_to_add_to_prompt(
    names: Sequence[str], row: LocatedRow, all_rows: Sequence[LocatedRow]
) -> str | None:
    """Returns flags that put these columns into the prompt, or None if none suit all the rows."""
    if row.options is None or len(names) > MOST_NAMES_SHOWN:
        return None
    for name in names:
        can_be_placeholder = name.isprintable() and "{" not in name and "}" not in name
        if not can_be_placeholder or any(other.get(name) is None for other in all_rows):
            return None
    labelled_inputs = " ".join(f"{name}: {_placeholder(name)}" for name in names)

    if not _has_guessed_prompt(row):
        if row.options.prompt_template:
            return _template_flag(f"{labelled_inputs} {row.options.prompt_template}")
        if isinstance(row["prompt"], str) and "prompt" not in row.derived:
            return _template_flag(f"{labelled_inputs} {_placeholder('prompt')}")
        return None

    if not question_columns(row):
        return columns_flag(row, {"prompt": names[0]})
    if len(names) == 1 and isinstance(row[names[0]], str) and "context" not in row:
        return columns_flag(row, {"context": names[0]})

    # A template replaces the question's layout, so the flags must do all that the layout did.
    question = " ".join(map(_placeholder, question_columns(row)))
    flags = ["--chat true", _template_flag(f"{question} {labelled_inputs}")]
    answer_column = source_of_completion(row)
    if answer_column:
        flags.append(columns_flag(row, {"completion": answer_column}))
    return " ".join(flags)


def _placeholder(name: str) -> str:
    return "{" + name + "}"


def _template_flag(template: str) -> str:
    return f"--prompt_template {shlex.quote(template)}"
