"""Applies the user's `columns` and `prompt_template` to a record of a file."""

import collections
import json
import re
from typing import Any

from tunix_like.data.contents import as_text
from tunix_like.data.layouts.cells import as_structure
from tunix_like.data.rows import ReadOptions, listing
from tunix_like.errors import UserError

PLACEHOLDER = re.compile(r"\{([^{}]+)}")
PLAIN_NAME = re.compile(r"[\w.]+")
LIST_INDEX = re.compile(r"-?[0-9]+")


def remap(record: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    """Returns the record with lower-case names, the mapped columns and the template's prompt."""
    fields = _with_lower_case_keys(record)
    if len(fields) < len(record):
        counts = collections.Counter(name.strip().lower() for name in record)
        clashing = [name for name in record if counts[name.strip().lower()] > 1]
        raise UserError(f"The columns {listing(clashing)} differ only in letter case or spaces.")

    row = dict(fields)
    left_out = []
    for name, source in options.columns.items():
        if isinstance(source, str):
            row[name] = _value_at(fields, source)
        elif source:
            row[name] = [_value_at(fields, path) for path in source]
        else:
            left_out.append(name)

    # The template may read a column that is left out, so it is filled first.
    prompt = _fill_template(options.prompt_template, row) if options.prompt_template else None
    for name in left_out:
        row.pop(name, None)
    if prompt is not None:
        row["prompt"] = prompt
    return row


def source_columns(options: ReadOptions) -> set[str]:
    """Returns the columns of the file that `columns` or `prompt_template` take a value from."""
    paths = PLACEHOLDER.findall(options.prompt_template or "")
    for source in options.columns.values():
        if isinstance(source, str):
            paths.append(source)
        elif source:
            paths.extend(source)

    names = set()
    for path in paths:
        # "a.b" may be the name of a column, or a path into the column "a".
        name = path.strip().lower()
        names.add(name)
        names.add(name.partition(".")[0])
    return names


def _with_lower_case_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy whose keys are in lower case, without white space at their ends."""
    return {name.strip().lower(): value for name, value in record.items()}


def _fill_template(template: str, row: dict[str, Any]) -> str:
    """Fills the template in one pass, so that braces in a column's text stay text."""

    def replacement(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if not PLAIN_NAME.fullmatch(name) and name.strip().lower() not in row:
            return placeholder[0]  # These braces hold something else, such as an example of JSON.
        value = _value_at(row, name)
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False)
        return as_text(value, name)

    return PLACEHOLDER.sub(replacement, template)


def _value_at(fields: dict[str, Any], path: str) -> object:
    """Returns the value at a path such as "a.b.0". The keys of `fields` must be in lower case."""
    whole_path = path.strip().lower()
    if whole_path in fields:
        return fields[whole_path]
    name, _, rest = whole_path.partition(".")
    if name not in fields:
        raise UserError(f"There is no column {path!r}. There are: {listing(fields)}.")
    return _value_inside(fields[name], rest)


def _value_inside(cell: object, path: str) -> object:
    """Returns the value at `path` inside an object or a list, which may be stored as text."""
    container = as_structure(cell)
    if isinstance(container, dict):
        return _value_at(_with_lower_case_keys(container), path)
    if not isinstance(container, list):
        raise UserError(f"There is no {path!r} inside {container!r:.60}.")

    index, _, rest = path.partition(".")
    length = len(container)
    if not LIST_INDEX.fullmatch(index) or not -length <= int(index) < length:
        raise UserError(f"A list of {length} has no item {index!r}.")
    item = container[int(index)]
    return _value_inside(item, rest) if rest else item
