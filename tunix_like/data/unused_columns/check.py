"""Runs the checks of the columns that apply to a training method."""

from collections.abc import Collection, Sequence

from tunix_like.data.columns import columns_flag
from tunix_like.data.contents import trained_columns
from tunix_like.data.layouts.formatted import is_formatted
from tunix_like.data.layouts.names import SYSTEM_COLUMNS
from tunix_like.data.rows import LocatedRow
from tunix_like.data.unused_columns import loss_weights, prompt_inputs, sft
from tunix_like.data.unused_columns.extra_columns import find_extra_columns
from tunix_like.errors import UserError

# In `used`, it says that the user's code takes every column, as with `**kwargs`.
ANY_COLUMN = "*"


def check_columns(rows: Sequence[LocatedRow], method: str, used: Collection[str]) -> list[str]:
    """Returns the names of the unused columns.

    With `ANY_COLUMN` in `used`, it returns only those that seem to belong in the prompt.

    Args:
        rows: The rows of one data set, or a sample of them.
        method: "sft", "dpo", "kto", "reward" or "rl".
        used: The columns that reward functions or environments ask for.

    Raises:
        UserError: Without one of those columns, the job would likely not do what the user means.
    """
    # The learner reports a row that lacks the method's columns.
    rows = [row for row in rows if trained_columns(row, method)]
    _refuse_mixed_prompts(rows)

    columns = find_extra_columns(rows, method, used)
    unused = [column for column in columns if not column.is_used]
    inputs = [column for column in unused if prompt_inputs.belongs_in_prompt(column, method)]
    if ANY_COLUMN in used:
        return [column.name for column in inputs]

    if method == "sft":
        sft.refuse_ignored_options(rows)
    if method != "rl":
        loss_weights.refuse_loss_masks(columns)
    if method == "sft":
        sft.refuse_lost_answers(columns)
        sft.refuse_labelled_text(columns, len(rows))
        sft.refuse_bad_answers(columns)
        sft.refuse_lost_reasoning(unused)
    loss_weights.refuse_row_weights(columns)
    prompt_inputs.refuse_lost_inputs(inputs, rows)
    return [column.name for column in unused]


def _refuse_mixed_prompts(rows: Sequence[LocatedRow]) -> None:
    """Refuses data in which a context column sends only some prompts through the chat template.

    A system text, tools or a history turn a prompt into messages, while the prompt of a row without
    that column would stay plain text.
    """
    plain_row = next((row for row in rows if _has_plain_prompt(row)), None)
    if plain_row is None:
        return
    chat_rows = [row for row in rows if isinstance(row.get("prompt"), list)]
    name = _context_column(chat_rows)
    if name is None:
        return

    if plain_row.options:
        leave_out = columns_flag(plain_row, {name: []})
        remedy = f"Give --chat true for all to go through it, or {leave_out} for none."
    else:
        remedy = "Make every prompt a list of messages, or remove that column."
    raise UserError(
        f"{plain_row.where}: The prompt would be plain text, "
        f"while rows with {name!r} go through the chat template. {remedy}"
    )


def _has_plain_prompt(row: LocatedRow) -> bool:
    return isinstance(row.get("prompt"), str) and not is_formatted(row["prompt"])


def _context_column(rows: Sequence[LocatedRow]) -> str | None:
    """Returns a column that turns the prompt of some row into messages, if there is one."""
    for name in (*SYSTEM_COLUMNS, "history"):
        if any(name in row for row in rows):
            return name
    if any(row.get("tools") and "messages" not in row for row in rows):
        return "tools"
    return None
