"""Parses JSON with errors that a user can act on, and limits how deeply a row may be nested."""

import collections
import json
from typing import Any

from tunix_like.errors import UserError

MAX_NESTING = 64
TOO_DEEP = f"The row is nested more deeply than the limit of {MAX_NESTING} levels."


def parse_json(text: str) -> Any:
    """Returns the value of `text`. Raises `UserError` if it is invalid or repeats a key."""
    try:
        return json.loads(text, object_pairs_hook=_dict_without_repeated_keys)
    except UserError:  # It is a ValueError too, and already says what is wrong.
        raise
    except RecursionError as error:
        raise UserError(TOO_DEEP) from error
    except json.JSONDecodeError as error:
        raise invalid_json(f"{reason_of(error)} at character {error.pos + 1}") from error
    except ValueError as error:
        raise invalid_json(str(error)) from error


def parse_if_text(value: object) -> Any:
    """Parses a string as JSON, and returns any other value as it is."""
    return parse_json(value) if isinstance(value, str) else value


def invalid_json(reason: str) -> UserError:
    return UserError(f"This is not valid JSON ({reason}).")


def reason_of(error: json.JSONDecodeError) -> str:
    """Returns what the parser found wrong, without the words that lead up to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")


def _dict_without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise UserError(f"The key {repeated!r} stands twice in one object.")
    return fields


def check_nesting(value: dict[str, Any] | list[Any]) -> None:
    """Raises `UserError` if lists and objects are nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING):
        next_level = []
        for parent in level:
            children = parent.values() if isinstance(parent, dict) else parent
            next_level += [child for child in children if isinstance(child, dict | list)]
        if not next_level:
            return
        level = next_level
    raise UserError(TOO_DEEP)
