"""The one exception type for mistakes that the caller can correct."""

import contextlib
import re
from collections.abc import Iterator


class UserError(ValueError):
    """Bad input or settings. The message says what was wrong, where, and what to do."""


class OutOfMemory(UserError):
    """A device could not allocate what a program needed."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def explaining_device_failures() -> Iterator[None]:
    """Says which setting gets round a failed kernel or a full device."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        text = str(error).strip().partition("\n")[0][:300]
        if "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in str(error).lower():
            raise OutOfMemory(
                f"The device ran out of memory ({text}). Lower micro_batch_tokens or decode_batch_size, and see that "
                "no other program uses the device. `--dry_run` shows what takes the memory."
            ) from error
        if re.search("cudnn|mosaic|pallas|vmem", f"{type(error).__module__} {error}", re.IGNORECASE):
            raise UserError(
                f'A fused attention kernel failed ({text}). Load the model with attention="plain" (--attention plain). '
                "`tunix-like check` prints what a bug report needs."
            ) from error
        raise
