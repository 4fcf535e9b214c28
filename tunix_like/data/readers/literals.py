"""Reads values as Python and NumPy print them, which is how pandas and `datasets` write lists into a table's cells."""

import ast
import re
import warnings
from typing import Any

from tunix_like.data.readers.text_files import MAX_NESTING

STRING = re.compile(r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\"""")
NUMBER = re.compile(
    r"[-+]?(?:(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?|inf|nan)"
)
CONSTANTS = {"True": True, "False": False, "None": None, "np.True_": True, "np.False_": False}
CONSTANT = re.compile("|".join(map(re.escape, CONSTANTS)))
# NumPy wraps the arrays, lists and scalars that stand inside another value.
WRAPPER = re.compile(r"(?:array|list|np\.(?:str_|u?int[0-9]+|float[0-9]+))\(")
WRAPPER_END = re.compile(r"(?:,\s*+shape=\([0-9, ]*+\))?(?:,\s*+dtype=[\w'<>|]++)?\)")
SPACE = re.compile(r"\s*+")
CLOSING = {"[": "]", "(": ")", "{": "}"}


def literal_of(text: str) -> Any:
    """The value that `text` spells, such as `['a' 'b']` or `{'k': array([1, 2])}`. Arrays and tuples become lists.

    Nothing is evaluated, and time and memory are linear in the text's length.

    Raises:
        ValueError: The text is no such value, or is ambiguous, as when NumPy has left items out for `...`.
    """
    reader = _Reader(text)
    value = reader.value(depth=0)
    reader.take(SPACE)
    if reader.position < len(text):
        raise reader.unexpected()
    return value


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def take(self, pattern: re.Pattern[str]) -> str:
        """Moves past what `pattern` matches here, and returns it."""
        match = pattern.match(self.text, self.position)
        if match is None:
            return ""
        self.position = match.end()
        return match[0]

    def take_mark(self, mark: str) -> bool:
        """Moves past white space, and past `mark` if that is next."""
        self.take(SPACE)
        found = self.text.startswith(mark, self.position)
        self.position += len(mark) if found else 0
        return found

    def unexpected(self) -> ValueError:
        rest = self.text[self.position : self.position + 20]
        if rest.startswith("..."):
            return ValueError("Some of its items were left out for '...'.")
        return ValueError(
            f"It has {rest!r} at character {self.position + 1}." if rest else "It ends too early."
        )

    def value(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"It has more than {MAX_NESTING} levels of nesting.")
        for opening in CLOSING:
            if self.take_mark(opening):
                return self.collection(opening, depth + 1)
        if string := self.take(STRING):
            return _unquoted(string)
        if number := self.take(NUMBER):
            return int(number) if number.lstrip("+-").isdigit() else float(number)
        if constant := self.take(CONSTANT):
            return CONSTANTS[constant]
        if self.take(WRAPPER):
            wrapped = self.value(depth + 1)
            if self.take(WRAPPER_END):
                return wrapped
        raise self.unexpected()

    def collection(self, opening: str, depth: int) -> Any:
        """The rest of a list, tuple or dict. Commas part all its items, or, in an array, white space does."""
        items: list[Any] = []
        has_commas = False
        while not self.take_mark(CLOSING[opening]):
            items.append(self.entry(depth) if opening == "{" else self.value(depth))
            has_space = bool(self.take(SPACE))
            if self.text.startswith(CLOSING[opening], self.position):
                continue
            if (has_commas or len(items) == 1) and self.take_mark(","):
                has_commas = True
            elif has_commas or not has_space or opening != "[":
                raise self.unexpected()
        if opening == "(" and len(items) == 1 and not has_commas:
            return items[0]
        return dict(items) if opening == "{" else items

    def entry(self, depth: int) -> tuple[Any, Any]:
        key = self.value(depth)
        if isinstance(key, list | dict) or not self.take_mark(":"):
            raise self.unexpected()
        return key, self.value(depth)


def _unquoted(string: str) -> str:
    if "\\" not in string:
        return string[1:-1]
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # An unknown escape, such as LaTeX's \pi, stays as it is.
            return ast.literal_eval(string)
    except SyntaxError as error:
        raise ValueError(f"The string {string:.40} has a broken escape.") from error
