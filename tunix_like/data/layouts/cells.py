"""Recovers lists and objects that a table stored as text, or that pandas holds as arrays."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunix_like.data.messages.conversations import ROLES
from tunix_like.data.readers.json_values import check_nesting, parse_json
from tunix_like.data.readers.literals import literal_of
from tunix_like.errors import UserError

CONTENT_KEYS = ("content", "value", "tool_calls", "function_call")

# These tell cheaply, without parsing, what a text seems to hold.
OPENS_AN_OBJECT = re.compile(r"\s*(\[\s*)?\{")
OPENS_A_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""", re.I)
OPENS_WITH_PYTHON_QUOTE = re.compile(r"[\s\[{]*'")
HAS_ROLE_KEY = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I)
HAS_CONTENT_KEY = re.compile(rf"""["']({"|".join(CONTENT_KEYS)})["']\s*:""", re.I)


def as_structure(value: object) -> Any:
    """Returns the list or object that a text or an array holds. Other values stay as they are."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return _parse_cell(value)
    except UserError:
        return value


def as_messages(value: object, name: str) -> Any:
    """Returns the messages that a text or an array holds. Other values stay as they are.

    JSON that is not messages stays text, since it may be the very answer to train on.

    Raises:
        UserError: The text in the column `name` starts like messages, but can't be parsed.
    """
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str) or not OPENS_AN_OBJECT.match(value):
        return value
    if not (HAS_ROLE_KEY.search(value) and HAS_CONTENT_KEY.search(value)):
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


def is_messages(value: object) -> bool:
    """Returns whether `value` is a message, or a list of objects of which some are messages."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, Mapping) for item in items) and any(map(_is_message, items))


def _is_message(item: Mapping[object, object]) -> bool:
    fields = {str(key).lower(): value for key, value in item.items()}
    role = str(fields.get("role") or fields.get("from")).strip().lower()
    return role in ROLES and any(key in fields for key in CONTENT_KEYS)


def _parse_cell(text: str) -> object:
    """Parses JSON, or else the Python literal that pandas and `datasets` write into a cell."""
    try:
        value = parse_json(text)
    except UserError as json_error:
        try:
            value = literal_of(text)
        except ValueError as literal_error:
            # Report the error of the syntax that the text was meant to have.
            if not OPENS_WITH_PYTHON_QUOTE.match(text):
                raise json_error from None
            raise UserError(
                f"{literal_error} Write the data set again as JSON lines or Parquet."
            ) from literal_error
    if isinstance(value, list | dict):
        check_nesting(value)
    return value
