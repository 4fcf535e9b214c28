"""Opens text files, and bounds what one row may hold."""

import collections
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tunix_like.errors import UserError, require

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 64
TOO_LONG = f"The row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB."
TOO_DEEP = f"The row is nested more deeply than the limit of {MAX_NESTING} levels."
NOT_UNICODE = "The text is not UTF-8 or UTF-16. Save the file as UTF-8."


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Line ends are left as they are."""
    try:
        with path.open(encoding=encoding_of(path), newline="") as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path}: {NOT_UNICODE}") from error


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise UserError(f"{path}, line {number}: {TOO_LONG}")
            yield line


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise UserError(TOO_DEEP) from error
    except UserError:
        raise
    except json.JSONDecodeError as error:
        raise UserError(
            f"This is not valid JSON ({reason_of(error)} at character {error.pos + 1})."
        ) from error
    except ValueError as error:
        raise UserError(f"This is not valid JSON ({error}).") from error


def reason_of(error: json.JSONDecodeError) -> str:
    """What the parser found wrong, without a place."""
    return error.msg.removesuffix(" at").removesuffix(" starting")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = collections.Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"The key {repeated!r} stands twice in one object.")
    return found


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        items = (
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
        )
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    require(not level, TOO_DEEP)
