"""Keeps a library's notice from the user while we call that library, and no longer."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def without_message(logger_name: str, text: str) -> Iterator[None]:
    """Within the block, the logger drops each message that contains `text`."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
