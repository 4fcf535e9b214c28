"""Refuses data on which SFT would learn other text than the user most likely means it to."""

import re
from collections.abc import Mapping, Sequence

from tunix_like.data.columns import columns_flag, missing_columns
from tunix_like.data.contents import trained_columns
from tunix_like.data.layouts.adapters import question_columns
from tunix_like.data.rows import LocatedRow
from tunix_like.data.unused_columns.extra_columns import (
    ExtraColumn,
    answer_texts,
    unused_columns_error,
)
from tunix_like.data.unused_columns.loss_weights import distinct_values
from tunix_like.data.unused_columns.names import (
    ANSWER_NAME,
    CLASS_WORDS,
    INPUT_NAME,
    is_bookkeeping,
    words_of,
)
from tunix_like.errors import UserError

REPLY_NAME = re.compile(
    r"(\w+_)?(answer|response|output|completion|reply|solution|target|assistant)s?"
)
REASONING_NAME = re.compile(
    r"(complex_)?(reasoning(_content)?|thinking|thoughts?|cot|chain_of_thought)"
)
VERDICT_NAME = re.compile(r"label|kto_tag|(is_)?(correct|good|desirable)")
TRUTH_WORDS = frozenset({"true", "false", "yes", "no"})
METADATA_VALUE = re.compile(
    r"(\w+:/)?/\S+"  # a URL or a path
    r"|\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?"  # a date
    r"|[0-9a-f-]{16,}"  # a hash or a UUID
)
DECIMAL_NUMBER = re.compile(r"-?\d+\.\d+(e-?\d+)?")


def refuse_ignored_options(rows: Sequence[LocatedRow]) -> None:
    """Refuses rows in which SFT would ignore a column made with `columns` or `prompt_template`."""
    for row in rows:
        options = row.options
        if options is None:
            return
        trained = trained_columns(row, "sft")
        made_prompt_or_completion = options.sets_prompt or options.columns.get("completion")
        if made_prompt_or_completion and "prompt" not in trained:
            raise _ignored_prompt_error(row, trained)
        if options.columns.get("text") and trained != ["text"]:
            raise _ignored_text_error(row, trained)


def _ignored_prompt_error(row: LocatedRow, trained: list[str]) -> UserError:
    if trained == ["text"]:
        return UserError(f"{row.where}: {missing_columns(row, 'prompt', 'completion')}")
    last_message = "conversations.-1" if "messages" in row.derived else "messages.-1"
    flag = columns_flag(row, {"completion": last_message})
    return UserError(
        f"{row.where}: The messages would be trained on, and not the prompt that was asked for. "
        f"Do without it, or to train on the last message after it, give {flag}."
    )


def _ignored_text_error(row: LocatedRow, trained: list[str]) -> UserError:
    # The flag must name the file's own columns, and not those that a layout made from them.
    names = [name for name in trained if name not in row.derived]
    if not names:
        names = question_columns(row) or ["conversations"]
    flag = columns_flag(row, {name: [] for name in names})
    return UserError(
        f"{row.where}: Other columns would be trained on in place of 'text'. So give {flag}."
    )


def refuse_lost_answers(columns: Sequence[ExtraColumn]) -> None:
    """Refuses messages that end in a question, if a column that no layout knows may answer it."""
    for column in columns:
        if not REPLY_NAME.fullmatch(column.snake_name):
            continue
        unanswered = [row for row in column.rows if _ends_in_question(row)]
        if not column.is_majority(len(unanswered)):
            continue
        row = unanswered[0]
        if _can_be_mapped(row, column.name):
            remedy = f"To train on it, give {columns_flag(row, {'completion': column.name})}."
        else:
            remedy = "To train on it, put it into 'completion' as text."
        problem = "seems to answer the last message, but would not be trained on"
        raise unused_columns_error([column], problem, remedy)


def _ends_in_question(row: LocatedRow) -> bool:
    if trained_columns(row, "sft") != ["messages"] or not row["messages"]:
        return False
    return row["messages"][-1]["role"] != "assistant"


def _can_be_mapped(row: LocatedRow, name: str) -> bool:
    """Returns whether `--columns` could make a prompt or a completion of this column."""
    return row.options is not None and isinstance(row[name], str | int | float)


def refuse_labelled_text(columns: Sequence[ExtraColumn], row_count: int) -> None:
    """Refuses `text` beside a label or a second text, which is more likely a task than a corpus."""
    task_columns = []
    for column in columns:
        is_beside_text = trained_columns(column.rows[0], "sft") == ["text"]
        if is_beside_text and not _is_corpus_metadata(column, row_count):
            task_columns.append(column)
    if not task_columns:
        return
    if any(column.is_used and column.is_prose() for column in task_columns):
        return  # The user wrote `text` from the other columns.

    column = task_columns[0]
    if INPUT_NAME.fullmatch(column.snake_name):
        mapping = {"prompt": column.name, "completion": "text"}
    else:
        mapping = {"prompt": "text", "completion": column.name}

    row = column.rows[0]
    remedy = f"To learn {mapping['completion']!r} from {mapping['prompt']!r}, "
    if _can_be_mapped(row, column.name):
        remedy += f"give {columns_flag(row, mapping)}."
    else:
        remedy += "put them into 'completion' and 'prompt' as text."
    problem = "would go unused, and 'text' be trained on as plain text"
    raise unused_columns_error(task_columns, problem, remedy)


def _is_corpus_metadata(column: ExtraColumn, row_count: int) -> bool:
    """Returns whether a column beside `text` only describes the documents."""
    texts = column.texts
    if is_bookkeeping(column.name) or all(map(METADATA_VALUE.fullmatch, texts)):
        return True
    words = words_of(column.name)
    if CLASS_WORDS.intersection(words):
        return False
    if INPUT_NAME.fullmatch(column.snake_name) or ANSWER_NAME.match(words[-1]):
        return False

    distinct_count = len(set(texts))
    is_constant = distinct_count == 1 and row_count > 1
    is_unique = distinct_count == len(texts) and len(texts) > 2
    is_id = is_unique and all(map(_could_be_an_id, texts))
    is_measurement = all(map(DECIMAL_NUMBER.fullmatch, texts))
    is_object = all(isinstance(row[column.name], Mapping) for row in column.rows)
    return is_constant or is_id or is_measurement or is_object


def _could_be_an_id(text: str) -> bool:
    return " " not in text and any(map(str.isdigit, text))


def refuse_bad_answers(columns: Sequence[ExtraColumn]) -> None:
    """Refuses data for KTO, since SFT would imitate the answers that it marks as bad."""
    for column in columns:
        is_verdict = VERDICT_NAME.fullmatch(column.snake_name) and "prompt" in column.rows[0]
        if is_verdict and _marks_bad_answers(column):
            raise unused_columns_error(
                [column],
                problem="marks some answers as bad, but they would be learned like the others",
                remedy="Remove those rows, or train with KTO.",
            )


def _marks_bad_answers(column: ExtraColumn) -> bool:
    """Tells verdicts on the answers from the labels of a classification task."""
    labels = distinct_values(column.texts)
    answers = {" ".join(answer_texts(row)).lower() for row in column.rows}
    if labels <= TRUTH_WORDS:
        # If the answers are yes and no too, the label is just the answer.
        has_negative = "false" in labels or "no" in labels
        return has_negative and not answers <= TRUTH_WORDS
    if labels <= {"0", "1"}:
        # If there are only two answers, the label is just the number of the class.
        return "0" in labels and len(answers) > 2
    return False


def refuse_lost_reasoning(unused: Sequence[ExtraColumn]) -> None:
    """Refuses a column of reasoning that is no part of the answer."""
    for column in unused:
        if REASONING_NAME.fullmatch(column.snake_name) and not column.repeats_the_row():
            raise unused_columns_error(
                [column],
                problem="would not be trained on",
                remedy="To train on it, put it into the answer, "
                "or into the assistant's message as 'reasoning_content'.",
            )
