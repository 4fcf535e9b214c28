"""The one exception type for mistakes that the caller can correct."""

import contextlib
import re
from collections.abc import Iterator

# Control characters but for the tab and the line feed, marks that reorder text, and lone surrogates.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LOST_HOST = re.compile(
    r"Gloo \w+|coordination service|remote process exited|ncclRemoteError", re.IGNORECASE
)


def printable(text: str) -> str:
    """Spells out the characters of users' data that a terminal would take for commands."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class UserError(ValueError):
    """Bad input or settings. The message says what was wrong, where, and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


class OutOfMemory(UserError):
    """A device could not allocate what a program needed."""


class SequenceTooLong(UserError):
    """One sequence alone needs more memory than a device has. One of `fitting` tokens would not."""

    def __init__(self, message: str, fitting: int = 0) -> None:
        super().__init__(message)
        self.fitting = fitting


class HostLost(UserError):
    """Another process of the job has ended, so nothing that needs all of them can be done any more."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def explaining_device_failures() -> Iterator[None]:
    """Says which setting gets round a failed kernel or a full device, and when another host is gone."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        text = str(error).strip().partition("\n")[0][:300]
        if LOST_HOST.search(str(error)):
            raise HostLost(
                "Another host of this job has stopped or can't be reached. Its own output may say why. "
                "Start all hosts again to go on from the latest checkpoint."
            ) from error
        if "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in str(error).lower():
            raise OutOfMemory(
                f"The device ran out of memory ({text}). Lower micro_batch_tokens or decode_batch_size, and see that "
                "no other program uses the device. `--dry_run` shows what takes the memory."
            ) from error
        if re.search(
            "cudnn|mosaic|pallas|vmem", f"{type(error).__module__} {error}", re.IGNORECASE
        ):
            raise UserError(
                f'A fused attention kernel failed ({text}). Load the model with attention="plain" (--attention plain). '
                "`tunix-like check` prints what a bug report needs."
            ) from error
        raise
