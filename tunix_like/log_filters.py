"""Keeps a library's notice from the user while we call that library, and no longer."""

import contextlib
import logging
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def filtered(logger_name: str, is_wanted: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Within the block, the logger drops each record that is not wanted."""
    logger = logging.getLogger(logger_name)
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


@contextlib.contextmanager
def without_message(logger_name: str, text: str) -> Iterator[None]:
    """Within the block, the logger drops each message that contains `text`."""
    with filtered(logger_name, lambda record: text not in record.getMessage()):
        yield
