"""Opens text files in UTF-8 or UTF-16, and limits how long one line may be."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tunix_like.errors import UserError

MAX_ROW_BYTES = 64 * 2**20
TOO_LONG = f"The row is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB."
NOT_UNICODE = "The text is not UTF-8 or UTF-16. Save the file as UTF-8."


def encoding_of(path: Path) -> str:
    """Returns the Unicode encoding that the file's first bytes show, by default UTF-8."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file in its own encoding, and leaves its line ends as they are."""
    try:
        with path.open(encoding=encoding_of(path), newline="") as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path}: {NOT_UNICODE}") from error


def lines_of(path: Path) -> Iterator[str]:
    """Yields the lines with their line ends, and refuses a long one before it fills memory."""
    with open_text(path) as file:
        number = 0
        while line := file.readline(MAX_ROW_BYTES + 1):
            number += 1
            if len(line) > MAX_ROW_BYTES:
                raise UserError(f"{path}, line {number}: {TOO_LONG}")
            yield line
