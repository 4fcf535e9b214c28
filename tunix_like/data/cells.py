"""Lists and objects that were stored as text, as in a table's cell, or as arrays, as pandas holds them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunix_like.data.messages import ROLES
from tunix_like.data.readers.literals import literal_of
from tunix_like.data.readers.text_files import check_nesting, parse_json
from tunix_like.errors import UserError

OPENS_AN_OBJECT = re.compile(r"\s*(\[\s*)?\{")
OPENS_A_MESSAGE = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""", re.IGNORECASE
)
OPENS_WITH_PYTHON_QUOTE = re.compile(r"[\s\[{]*'")
NAMES_A_ROLE = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE
)
NAMES_A_CONTENT = re.compile(
    r"""["'](content|value|tool_calls|function_call)["']\s*:""", re.IGNORECASE
)
CONTENT_KEYS = frozenset({"content", "value", "tool_calls", "function_call"})


def _parse_cell(text: str) -> Any:
    """JSON, or else what pandas and `datasets` write for a list or a dict."""
    try:
        value = parse_json(text)
    except UserError as not_json:
        try:
            value = literal_of(text)
        except ValueError as error:
            if not OPENS_WITH_PYTHON_QUOTE.match(text):
                raise not_json from None
            raise UserError(
                f"{error} Write the data set again as JSON lines or Parquet."
            ) from error
    if isinstance(value, list | dict):
        check_nesting(value)
    return value


def as_structure(value: Any) -> Any:
    """The list or object that a text spells. Any other value is returned as it is."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return _parse_cell(value)
    except UserError:
        return value


def as_messages(value: Any, name: str) -> Any:
    """The messages that a text spells. Other text, and JSON that is not messages, is returned as it is."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str) or not OPENS_AN_OBJECT.match(value):
        return value
    if not (NAMES_A_ROLE.search(value) and NAMES_A_CONTENT.search(value)):
        return value
    try:
        parsed = _parse_cell(value)
    except UserError as error:
        if OPENS_A_MESSAGE.match(value):
            raise UserError(
                f"{name!r} seems to hold messages, but they can't be read. {error}"
            ) from error
        return value
    return parsed if is_messages(parsed) else value


def is_messages(value: Any) -> bool:
    """Whether this is a message, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, Mapping) for item in items) and any(map(_is_message, items))


def _is_message(item: Mapping[Any, Any]) -> bool:
    fields = {str(key).lower(): value for key, value in item.items()}
    role = str(fields.get("role") or fields.get("from")).strip().lower()
    return role in ROLES and not CONTENT_KEYS.isdisjoint(fields)
