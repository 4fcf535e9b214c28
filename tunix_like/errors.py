"""`UserError`, the exception for mistakes that the caller can correct, and its special cases."""

import contextlib
import re
from collections.abc import Iterator

UNPRINTABLE = re.compile(
    "["
    "\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, but for the tab and the line feed
    "\u202a-\u202e\u2066-\u2069"  # marks that reorder text
    "\ud800-\udfff"  # lone surrogates
    "]"
)
# What JAX's errors say when another host has gone, and when a fused kernel has failed.
LOST_HOST = re.compile(
    r"Gloo \w+|coordination service|remote process exited|ncclRemoteError", re.IGNORECASE
)
FAILED_KERNEL = re.compile("cudnn|mosaic|pallas|vmem", re.IGNORECASE)
# How much of the first line of such an error is quoted.
QUOTED_LENGTH = 300


def printable(text: str) -> str:
    """Returns `text` with escapes for the characters that a terminal would take for commands."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


class UserError(ValueError):
    """The input or the settings are bad. The message says what was wrong, where, and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())  # a message may quote the user's data


class OutOfMemory(UserError):
    """A device could not allocate what a program needed."""


class SequenceTooLong(UserError):
    """One sequence alone needs more memory than a device has.

    Attributes:
        fitting: A length, in tokens, that would fit.
    """

    def __init__(self, message: str, fitting: int = 0) -> None:
        super().__init__(message)
        self.fitting = fitting


class HostLost(UserError):
    """Another process of the job has ended, so nothing that needs all of them can be done."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def explaining_device_failures() -> Iterator[None]:
    """Turns a lost host, a full device or a failed kernel into a `UserError` with a remedy."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        explanation = _explain_device_failure(error)
        if explanation is None:
            raise
        raise explanation from error


def _explain_device_failure(error: Exception) -> UserError | None:
    """Returns the error to raise in place of `error`, or None if it is not a known failure."""
    message = str(error)
    first_line, _, _ = message.strip().partition("\n")
    quote = first_line[:QUOTED_LENGTH]
    if LOST_HOST.search(message):
        return HostLost(
            "Another host of this job has stopped or can't be reached. Its own output may say why. "
            "Start all hosts again to go on from the latest checkpoint."
        )
    # VMEM is a TPU kernel's scratch memory, which a smaller batch would not free.
    if "RESOURCE_EXHAUSTED" in message and "vmem" not in message.lower():
        return OutOfMemory(
            f"The device ran out of memory ({quote}). Lower micro_batch_tokens or "
            "decode_batch_size, and see that no other program uses the device. "
            "`--dry_run` shows what takes the memory."
        )
    if FAILED_KERNEL.search(f"{type(error).__module__} {message}"):
        return UserError(
            f"A fused attention kernel failed ({quote}). "
            'Load the model with attention="plain" (--attention plain). '
            "`tunix-like check` prints what a bug report needs."
        )
    return None
