"""Applies `columns` and `prompt_template` to a record of a file."""

import collections
import json
import re
from typing import Any

from tunix_like.data.cells import as_structure
from tunix_like.data.messages import as_text
from tunix_like.data.rows import ReadOptions, listing
from tunix_like.errors import UserError

PLACEHOLDER = re.compile(r"\{([^{}]+)}")
PLAIN_NAME = re.compile(r"[\w.]+")


def remap(record: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """The record with its names in lower case, the columns that were asked for, and the template's prompt."""
    given = _lower_case(record)
    if len(given) < len(record):
        counts = collections.Counter(name.strip().lower() for name in record)
        alike = [name for name in record if counts[name.strip().lower()] > 1]
        raise UserError(f"The columns {listing(alike)} differ only in letter case or spaces.")

    row = dict(given)
    left_out = []
    for name, source in options.columns.items():
        if isinstance(source, str):
            row[name] = _pick(given, source)
        elif source:
            row[name] = [_pick(given, path) for path in source]
        else:
            left_out.append(name)
    prompt = _fill(options.prompt_template, row) if options.prompt_template else None
    for name in left_out:
        row.pop(name, None)
    if prompt is not None:
        row["prompt"] = prompt
    return row


def source_columns(options: ReadOptions) -> set[str]:
    """The columns of the file that `columns` or `prompt_template` take a value from."""
    paths = PLACEHOLDER.findall(options.prompt_template or "")
    for source in options.columns.values():
        paths += [source] if isinstance(source, str) else source
    paths = [path.strip().lower() for path in paths]
    return {*paths, *(path.partition(".")[0] for path in paths)}


def _lower_case(record: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items()}


def _fill(template: str, row: dict[str, Any]) -> str:
    """Fills the template in one pass, so that braces in a column's text stay text."""

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        if not PLAIN_NAME.fullmatch(name) and name.strip().lower() not in row:
            return match[0]  # such as an example of JSON
        value = _pick(row, name)
        return (
            json.dumps(value, ensure_ascii=False)
            if isinstance(value, list | dict)
            else as_text(value, name)
        )

    return PLACEHOLDER.sub(replacement, template)


def _pick(fields: dict[str, Any], path: str) -> Any:
    """The value at a path such as "a.b.0", among fields whose names are in lower case."""
    whole = path.strip().lower()
    if whole in fields:
        return fields[whole]
    name, _, rest = whole.partition(".")
    if name not in fields:
        raise UserError(f"There is no column {path!r}. There are: {listing(fields)}.")
    return _pick_inside(fields[name], rest)


def _pick_inside(value: Any, path: str) -> Any:
    value = as_structure(value)
    if isinstance(value, dict):
        return _pick(_lower_case(value), path)
    if not isinstance(value, list):
        raise UserError(f"There is no {path!r} inside {value!r:.60}.")
    index, _, rest = path.partition(".")
    if not re.fullmatch(r"-?[0-9]+", index) or not -len(value) <= int(index) < len(value):
        raise UserError(f"A list of {len(value)} has no item {index!r}.")
    return _pick_inside(value[int(index)], rest) if rest else value[int(index)]
