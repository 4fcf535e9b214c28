"""Opens text files in UTF-8 or UTF-16, and limits how long one line may be."""

import contextlib
import json
from collections.abc import Iterator
from typing import TextIO

from tunix_like.data.readers.local_files import LocalFile
from tunix_like.errors import UserError

MAX_ROW_BYTES = 64 * 2**20
TOO_LONG = f"The row is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB."
NOT_UNICODE = "The text is not UTF-8 or UTF-16. Save the file as UTF-8."


def encoding_of(file: LocalFile) -> str:
    """Returns the Unicode encoding that the file's first bytes show, by default UTF-8."""
    with file.path.open("rb") as binary:
        return json.detect_encoding(binary.read(4))


@contextlib.contextmanager
def open_text(file: LocalFile) -> Iterator[TextIO]:
    """Opens a file in its own encoding, and leaves its line ends as they are."""
    try:
        with file.path.open(encoding=encoding_of(file), newline="") as text:
            yield text
    except UnicodeError as error:
        raise UserError(f"{file}: {NOT_UNICODE}") from error


def lines_of(file: LocalFile) -> Iterator[str]:
    """Yields the lines with their line ends, and refuses a long one before it fills memory."""
    with open_text(file) as text:
        number = 0
        while line := text.readline(MAX_ROW_BYTES + 1):
            number += 1
            if len(line) > MAX_ROW_BYTES:
                raise UserError(f"{file}, line {number}: {TOO_LONG}")
            yield line
