"""Tells the user of a choice that was made for their model."""

import sys

from tunix_like.devices import hosts
from tunix_like.errors import printable


def say(text: str) -> None:
    """Prints a line to stderr, on the first host only."""
    if hosts.is_first():
        print(printable(text), file=sys.stderr)
