"""Finds the rows of a JSON file. It goes by the text, since suffixes are often wrong.

The rows may be lines, the items of an array, the items of an array within one object, as in
`{"data": [...]}`, or objects that follow one another over any number of lines.
"""

import json
from collections.abc import Collection, Iterator

from tunix_like.data.layouts.names import KNOWN_COLUMNS
from tunix_like.data.readers import splits, text_files
from tunix_like.data.readers.json_lines import JsonLines, Spool
from tunix_like.data.readers.json_scanner import Scanner
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.data.rows import listing
from tunix_like.errors import UserError

USUAL_KEY = "data"
# An object with one of these keys is a row, even if it is alone in its file and holds a list.
ROW_KEYS = frozenset(
    {"prompt", "messages", "conversations", "text", "instruction", "question", "chosen"}
)
# Lines that open an object are looked for among this many characters at the start of a file.
SNIFFED_CHARACTERS = 2**16

# The number of each row, and its JSON text.
Texts = Iterator[tuple[int, bytes]]


def open_json(
    file: LocalFile, key: str | None, known_columns: Collection[str], spool: Spool, keep_open: bool
) -> JsonLines:
    """Indexes a file's rows. If its one object holds several lists, `key` picks from them."""
    with text_files.open_text(file) as text:
        scanner = Scanner(text)
        opening = scanner.peek()
        keys = _keys_of_lists(scanner, file, known_columns) if opening == "{" else []

    if keys:
        chosen = splits.choose_parts(file.name, keys, key, "list", usual=[USUAL_KEY])
        return JsonLines.spool_json(_wrapped_rows(file, chosen), spool, file.name, "row")
    if key is not None:
        raise UserError(f"{file} holds no named lists of rows. Leave out @{key}.")
    if opening == "[":
        return JsonLines.spool_json(_array_rows(file), spool, file.name, "row")
    if opening == "{" and not _has_a_row_on_each_line(file):
        return JsonLines.spool_json(_consecutive_objects(file), spool, file.name, "line")
    return JsonLines.open(file, spool, keep_open)


def _keys_of_lists(scanner: Scanner, file: LocalFile, known_columns: Collection[str]) -> list[str]:
    """Returns the keys that hold lists of objects, if the file is one object that is not a row."""
    keys = []
    has_mapped_column = False  # one that the user's options name
    try:
        for key in scanner.fields():
            name = key.strip().lower()
            if name in ROW_KEYS or (name in known_columns and scanner.peek() == "["):
                return []
            has_mapped_column |= name in known_columns and name not in KNOWN_COLUMNS
            if _skip_value(scanner):
                keys.append(key)
    except UserError as error:
        raise UserError(f"{file}, line {scanner.line()}: {error}") from error
    if scanner.peek() or (has_mapped_column and USUAL_KEY not in keys):
        return []
    if len(set(keys)) < len(keys):
        raise UserError(f"{file}: One of the keys {listing(keys)} stands twice.")
    return keys


def _skip_value(scanner: Scanner) -> bool:
    """Passes over a value, which may be a very long array. Returns whether that lists objects."""
    if scanner.peek() != "[":
        scanner.take_value()
        return False
    has_objects = False
    for _ in scanner.items():
        has_objects |= scanner.take_value().startswith("{")
    return has_objects


def _wrapped_rows(file: LocalFile, keys: list[str]) -> Texts:
    """Yields the items of the lists with these keys."""
    with text_files.open_text(file) as text:
        scanner = Scanner(text)
        number = 0
        for key in scanner.fields():
            if key not in keys:
                _skip_value(scanner)
                continue
            for _ in scanner.items():
                number += 1
                yield number, scanner.take_value().encode()


def _array_rows(file: LocalFile) -> Texts:
    with text_files.open_text(file) as text:
        scanner = Scanner(text)
        number = 0
        try:
            for number in scanner.items():
                yield number, scanner.take_value().encode()
        except UserError as error:
            raise UserError(f"{file}, row {number} (line {scanner.line()}): {error}") from error
        if scanner.peek():
            raise UserError(
                f"{file}, line {scanner.line()}: There is more text after the array of rows. "
                "The file needs one array of objects, or one object on each line."
            )


def _has_a_row_on_each_line(file: LocalFile) -> bool:
    """Returns whether the first row is one whole line, and no line near it only opens an object."""
    with text_files.open_text(file) as text:
        lines = iter(lambda: text.readline(text_files.MAX_ROW_BYTES + 1), "")
        first_row = next(line for line in lines if line.strip())
        following = text.read(SNIFFED_CHARACTERS).splitlines()
    try:
        json.loads(first_row)
    except (ValueError, RecursionError):
        return False
    return not any(line.strip() == "{" for line in following[:-1])


def _consecutive_objects(file: LocalFile) -> Texts:
    """Yields the first line and the text of each value. A comma may follow each."""
    with text_files.open_text(file) as text:
        scanner = Scanner(text)
        while scanner.peek():
            first_line = scanner.line()
            try:
                value = scanner.take_value()
            except UserError as error:
                place = f"{file}, line {scanner.line()}"
                if scanner.line() != first_line:
                    place += f" (in the row that starts on line {first_line})"
                raise UserError(f"{place}: {error}") from error
            yield first_line, value.encode()
            if scanner.peek() == ",":
                scanner.take_one_of(",")
