"""Tells the user of a choice that was made for their model."""

import logging

from tunix_like.devices import hosts
from tunix_like.errors import printable


def say(text: str) -> None:
    """Logs a line from the first host. Unless logging was configured, it goes to stderr."""
    if hosts.is_first():
        logging.getLogger("tunix_like").warning(printable(text))
