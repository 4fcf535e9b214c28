"""Explains that a row lacks a column, and suggests the `--columns` flag that would supply it."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tunix_like.data.layouts.adapters import question_columns
from tunix_like.data.layouts.names import SYSTEM_COLUMNS
from tunix_like.data.layouts.remapping import source_columns
from tunix_like.data.rows import MOST_NAMES_SHOWN, Columns, LocatedRow, Row, listing
from tunix_like.errors import UserError

# For each standard column, the parts of a name which suggest that another column means it.
NAME_HINTS = {
    "prompt": re.compile("prompt|quest|instr|input|query|problem|source|src"),
    "completion": re.compile("complet|answer|respon|output|target|reply|solution|ref|tgt"),
    "chosen": re.compile("chosen|better|good|prefer|accept|pos|win"),
    "rejected": re.compile("reject|worse|bad|neg|los"),
    "label": re.compile("label|good|like|accept|desir|thumb|kto"),
}
VOTE_HINT = re.compile("annotat|vote|winner|judg|prefer|label")
# The last characters of two columns that form a pair, as in `response_1` and `response_2`.
SECOND_OF_PAIR = {"1": "2", "a": "b"}


def prompt_of(row: Row) -> Any:
    """Returns the row's prompt. Raises `UserError` if it has none."""
    if row.get("prompt") is None:
        raise missing_columns(row, "prompt")
    return row["prompt"]


def columns_flag(row: Row, mapping: Columns) -> str:
    """Returns the `--columns` flag that adds `mapping` to the one that the row was read with."""
    merged = dict(mapping)
    if isinstance(row, LocatedRow) and row.options:
        merged = {**row.options.columns, **mapping}
    text = json.dumps(merged, ensure_ascii=False)
    if not text.isprintable():
        text = json.dumps(merged)
    return f"--columns {shlex.quote(text)}"


def missing_columns(row: Row, *needed: str) -> UserError:
    """Returns the error for a row that lacks some `needed` columns, with a guess at the mapping."""
    missing = [name for name in needed if row.get(name) is None]
    mapping = _guess_pair(row) if "chosen" in missing else {}
    to_guess = missing
    if mapping:
        to_guess = [name for name in missing if name not in ("chosen", "rejected")]

    taken = {*needed, *_columns_with_a_role(row)}
    for name in to_guess:
        candidates = _candidates(row, name, taken, mapping)
        hinted = [column for column in candidates if NAME_HINTS[name].search(str(column))]
        if hinted:
            mapping[name] = hinted[0]
            continue
        if name == "completion":
            error = _structured_answer_error(row, taken, mapping)
            if error is not None:
                return error
        # A preference is never guessed from the order of the columns.
        can_guess_by_order = name in ("prompt", "completion")
        mapping[name] = candidates[0] if candidates and can_guess_by_order else "NAME"

    return UserError(
        f"There is no {' or '.join(map(repr, missing))}. The columns are: {listing(row)}. "
        f"If this is what they mean, give {columns_flag(row, mapping)}"
    )


def _columns_with_a_role(row: Row) -> set[str]:
    """Returns the columns that a layout or the user's options read already.

    They are not suggested again, since one column is never both the question and the answer.
    """
    names = set(SYSTEM_COLUMNS)
    if isinstance(row, LocatedRow):
        if row.options:
            names.update(source_columns(row.options))
        if "prompt" in row.derived:
            names.update(question_columns(row))
            names.add("source")
    return names


def _candidates(row: Row, name: str, taken: Collection[str], mapping: Columns) -> list[str]:
    """Returns the columns that are still free to be mapped to the standard column `name`."""
    if name == "label":
        columns = list(row)
    else:
        # `--columns` can take only what is in the file, and nothing that a layout made.
        derived = row.derived if isinstance(row, LocatedRow) else ()
        columns = [column for column in _text_columns(row) if column not in derived]
    return [column for column in columns if column not in taken and column not in mapping.values()]


def _text_columns(row: Row) -> list[str]:
    """Returns the columns that hold text, and the path to the first text of each ranked list."""
    paths = []
    for name, value in row.items():
        if _is_ranking(value):
            paths.append(f"{name}.0")
        elif isinstance(value, str):
            paths.append(str(name))
    return paths


def _is_ranking(value: object) -> bool:
    """Returns whether `value` is a list of several texts, which may be ranked answers."""
    if not isinstance(value, list):
        return False
    return len(value) > 1 and all(isinstance(item, str) for item in value)


def _guess_pair(row: Row) -> dict[str, str | Sequence[str]]:
    """Returns a mapping for answers that are ranked in a list, or for two answers with votes."""
    for name, value in row.items():
        if _is_ranking(value) and NAME_HINTS["completion"].search(str(name)):
            return {"chosen": f"{name}.0", "rejected": f"{name}.-1"}

    votes = [name for name in row if VOTE_HINT.search(str(name))][:MOST_NAMES_SHOWN]
    if not votes:
        return {}
    for first in _text_columns(row):
        last_character = first[-1:]
        if last_character not in SECOND_OF_PAIR or first in votes:
            continue
        second = first[:-1] + SECOND_OF_PAIR[last_character]
        if second in row:
            winner = votes if len(votes) > 1 else votes[0]
            return {"answer_a": first, "answer_b": second, "winner": winner}
    return {}


def _structured_answer_error(
    row: Row, taken: Collection[str], mapping: Columns
) -> UserError | None:
    """Returns an error if a column that is named like an answer holds a list or an object."""
    for name, value in row.items():
        if name in taken or not isinstance(value, list | Mapping):
            continue
        if not NAME_HINTS["completion"].search(str(name)):
            continue

        remedy = "To train on all of it, store it as a string, such as json.dumps makes."
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        scalar_keys = [key for key, part in parts if isinstance(part, str | int | float)]
        if scalar_keys:
            flag = columns_flag(row, {**mapping, "completion": f"{name}.{scalar_keys[0]}"})
            remedy += f" To train on a part of it, give {flag}"
        return UserError(f"The answer in {name!r} is not text, but {value!r:.60}. {remedy}")
    return None
