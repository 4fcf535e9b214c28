"""When a row lacks the columns that a job needs, works out the `--columns` that would most likely supply them."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from tunix_like.data.context_columns import SYSTEM_COLUMNS
from tunix_like.data.layouts import question_columns
from tunix_like.data.remapping import source_columns
from tunix_like.data.rows import MOST_NAMES_SHOWN, Columns, LocatedRow, Row, listing
from tunix_like.errors import UserError

HINTS = {
    "prompt": "prompt|quest|instr|input|query|problem|source|src",
    "completion": "complet|answer|respon|output|target|reply|solution|ref|tgt",
    "chosen": "chosen|better|good|prefer|accept|pos|win",
    "rejected": "reject|worse|bad|neg|los",
    "label": "label|good|like|accept|desir|thumb|kto",
}
VOTE = "annotat|vote|winner|judg|prefer|label"


def columns_flag(row: Row, mapping: Columns) -> str:
    """The `--columns` flag that adds `mapping` to the one that the row was read with."""
    given = row.options.columns if isinstance(row, LocatedRow) and row.options else {}
    merged = {**given, **mapping}
    text = json.dumps(merged, ensure_ascii=False)
    return f"--columns {shlex.quote(text if text.isprintable() else json.dumps(merged))}"


def missing_columns(row: Row, *needed: str) -> UserError:
    missing = [name for name in needed if row.get(name) is None]
    mapping = _for_pairs(row) if "chosen" in missing else {}
    settled = ("chosen", "rejected") if mapping else ()
    taken = {*needed, *_columns_with_a_role(row)}
    made = (
        row.derived if isinstance(row, LocatedRow) else ()
    )  # `columns` can't take what is not in the file
    texts = {name: value for name, value in _texts(row).items() if name not in made}
    for name in (name for name in missing if name not in settled):
        free = [
            found for found in (row if name == "label" else texts) if found not in mapping.values()
        ]
        free = [found for found in free if found not in taken]
        hinted = [found for found in free if re.search(HINTS[name], str(found))]
        if (
            name == "completion"
            and not hinted
            and (error := _answer_is_not_text(row, taken, mapping))
        ):
            return error
        # A preference is never guessed from the order of the columns.
        mapping[name] = next(
            iter(hinted or (free if name in ("prompt", "completion") else [])), "NAME"
        )
    return UserError(
        f"There is no {' or '.join(map(repr, missing))}. The columns are: {listing(row)}. "
        f"If this is what they mean, give {columns_flag(row, mapping)}"
    )


def _columns_with_a_role(row: Row) -> set[str]:
    """The columns that a layout or the user's options already read. One column is never both question and answer."""
    names = set(SYSTEM_COLUMNS)
    if isinstance(row, LocatedRow) and row.options:
        names.update(source_columns(row.options))
    if isinstance(row, LocatedRow) and "prompt" in row.derived:
        names.update(question_columns(row), ["source"])
    return names


def _answer_is_not_text(row: Row, taken: set[str], mapping: Columns) -> UserError | None:
    """The error for a row whose answer, by its column's name, is a list or an object."""
    for name, value in row.items():
        if (
            name in taken
            or not isinstance(value, list | Mapping)
            or not re.search(HINTS["completion"], str(name))
        ):
            continue
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        key = next((key for key, part in parts if isinstance(part, str | int | float)), None)
        remedy = "To train on all of it, store it as a string, such as json.dumps makes."
        if key is not None:
            remedy += f" To train on a part of it, give {columns_flag(row, {**mapping, 'completion': f'{name}.{key}'})}"
        return UserError(f"The answer in {name!r} is not text, but {value!r:.60}. {remedy}")
    return None


def _is_ranking(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
    )


def _texts(row: Row) -> dict[str, Any]:
    found = {f"{name}.0" if _is_ranking(value) else str(name): value for name, value in row.items()}
    return {
        name: value for name, value in found.items() if isinstance(value, str) or _is_ranking(value)
    }


def _for_pairs(row: Row) -> dict[str, Any]:
    """Answers that are ranked in a list, or two answers with votes between them."""
    for name, value in row.items():
        if _is_ranking(value) and re.search(HINTS["completion"], str(name)):
            return {"chosen": f"{name}.0", "rejected": f"{name}.-1"}
    votes = [name for name in row if re.search(VOTE, str(name))][:MOST_NAMES_SHOWN]
    for name in _texts(row):
        twin = name[:-1] + {"1": "2", "a": "b"}.get(name[-1:], "")
        if votes and len(twin) == len(name) and twin in row and name not in votes:
            return {
                "answer_a": name,
                "answer_b": twin,
                "winner": votes if len(votes) > 1 else votes[0],
            }
    return {}


def prompt_of(row: Row) -> Any:
    if row.get("prompt") is None:
        raise missing_columns(row, "prompt")
    return row["prompt"]
