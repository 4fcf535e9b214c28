"""Parses values as Python and NumPy print them.

That is how pandas and `datasets` write lists and dicts into the cells of a table.
"""

import ast
import re
import warnings
from typing import Any

from tunix_like.data.readers.json_values import MAX_NESTING

# The quantifiers `*+` and `++` never backtrack, which keeps the time linear.
STRING = re.compile(r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\"""")
NUMBER = re.compile(
    r"[-+]?(?:(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?|inf|nan)"
)
CONSTANTS = {"True": True, "False": False, "None": None, "np.True_": True, "np.False_": False}
CONSTANT = re.compile("|".join(map(re.escape, CONSTANTS)))
# NumPy wraps a value that stands inside another one, as in `array([1], dtype=int32)`.
WRAPPER_START = re.compile(r"(?:array|list|np\.(?:str_|u?int[0-9]+|float[0-9]+))\(")
WRAPPER_END = re.compile(r"(?:,\s*+shape=\([0-9, ]*+\))?(?:,\s*+dtype=[\w'<>|]++)?\)")
SPACE = re.compile(r"\s*+")
CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}


def literal_of(text: str) -> Any:
    """Returns the value of a text such as `['a' 'b']` or `{'k': array([1, 2])}`.

    Arrays and tuples become lists. No code is run, and time and memory are linear in the length.

    Raises:
        ValueError: The text is no such value, or NumPy has replaced some of its items by `...`.
    """
    parser = _Parser(text)
    value = parser.parse_value(depth=0)
    parser.expect_end()
    return value


class _Parser:
    """A recursive-descent parser, with its position in the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def parse_value(self, depth: int) -> object:
        """Consumes and returns the next value, which lies inside `depth` others."""
        if depth > MAX_NESTING:
            raise ValueError(f"It has more than {MAX_NESTING} levels of nesting.")
        for opening in CLOSING_BRACKETS:
            if self._take_symbol(opening):
                return self._parse_collection(opening, depth + 1)

        string = self._take(STRING)
        if string:
            return _unquote(string)
        number = self._take(NUMBER)
        if number:
            return int(number) if number.lstrip("+-").isdigit() else float(number)
        constant = self._take(CONSTANT)
        if constant:
            return CONSTANTS[constant]
        if self._take(WRAPPER_START):
            wrapped = self.parse_value(depth + 1)
            if self._take(WRAPPER_END):
                return wrapped
        raise self._syntax_error()

    def expect_end(self) -> None:
        """Raises `ValueError` if more than white space is left."""
        self._take(SPACE)
        if self._position < len(self._text):
            raise self._syntax_error()

    def _parse_collection(self, opening: str, depth: int) -> object:
        """Consumes a list, tuple or dict, whose opening bracket has been taken.

        Commas separate all of its items, or none: NumPy prints an array as `[1 2 3]`.
        """
        closing = CLOSING_BRACKETS[opening]
        parse_item = self._parse_dict_entry if opening == "{" else self.parse_value
        items: list[Any] = []
        uses_commas = False
        while not self._take_symbol(closing):
            items.append(parse_item(depth))
            space = self._take(SPACE)
            if self._text.startswith(closing, self._position):
                continue
            allows_comma = uses_commas or len(items) == 1
            allows_space = opening == "[" and not uses_commas
            if allows_comma and self._take_symbol(","):
                uses_commas = True
            elif not (allows_space and space):
                raise self._syntax_error()

        if opening == "{":
            return dict(items)
        if opening == "(" and len(items) == 1 and not uses_commas:
            return items[0]  # `(1)` is a number, and `(1,)` a tuple.
        return items

    def _parse_dict_entry(self, depth: int) -> tuple[object, object]:
        key = self.parse_value(depth)
        if isinstance(key, list | dict) or not self._take_symbol(":"):
            raise self._syntax_error()
        return key, self.parse_value(depth)

    def _take(self, pattern: re.Pattern[str]) -> str:
        """Consumes and returns what `pattern` matches here, or returns ""."""
        match = pattern.match(self._text, self._position)
        if match is None:
            return ""
        self._position = match.end()
        return match[0]

    def _take_symbol(self, symbol: str) -> bool:
        """Skips white space. If `symbol` is next, consumes it and returns True."""
        self._take(SPACE)
        if not self._text.startswith(symbol, self._position):
            return False
        self._position += len(symbol)
        return True

    def _syntax_error(self) -> ValueError:
        rest = self._text[self._position : self._position + 20]
        if not rest:
            return ValueError("It ends too early.")
        if rest.startswith("..."):
            return ValueError("Some of its items were left out for '...'.")
        return ValueError(f"It has {rest!r} at character {self._position + 1}.")


def _unquote(string: str) -> str:
    """Returns the value of a Python string literal."""
    if "\\" not in string:
        return string[1:-1]
    try:
        # Python warns of an unknown escape, such as LaTeX's \pi, and keeps it as it is.
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(string)
    except SyntaxError as error:
        raise ValueError(f"The string {string:.40} has a broken escape.") from error
