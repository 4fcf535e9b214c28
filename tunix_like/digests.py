"""Short digests of data, which are the same in every process."""

import hashlib
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# A larger array is not written out number by number, and not fetched from a device.
MOST_NUMBERS = 10_000
# Columns that only number the rows, and may do so afresh each time that the data is made.
ID_COLUMN = re.compile(r"_?(id|uid|uuid|idx|index)|__index_level_\d+__|unnamed: 0", re.IGNORECASE)


def of_row(row: Mapping[str, Any]) -> int:
    return of_data(
        {name: value for name, value in row.items() if not ID_COLUMN.fullmatch(str(name))}
    )


def of_data(value: Any) -> int:
    """A 64-bit digest. The order of the outermost keys does not count."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    text = json.dumps(value, skipkeys=True, default=_as_data)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _as_data(value: Any) -> Any:
    """What stands for a value that JSON has no form for."""
    if isinstance(value, jax.Array) and (
        value.size > MOST_NUMBERS or value.is_deleted() or not value.is_fully_addressable
    ):
        return value.shape
    if isinstance(value, np.ndarray) and value.size > MOST_NUMBERS and not value.dtype.hasobject:
        return [value.shape, zlib.crc32(value.tobytes())]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(of_data, value))
    if isinstance(value, Mapping):
        return dict(value)
    text = repr(value)
    if " at 0x" not in text:
        return text
    return [type(value).__name__, plain_attributes(value)]


def plain_attributes(value: Any) -> dict[str, Any]:
    """An object's public texts and numbers. Those of a client, a file or the like say only where it leads."""
    if any(hasattr(type(value), name) for name in ("__enter__", "__aenter__", "close")):
        return {}
    held = getattr(value, "__dict__", {})
    return {
        name: x
        for name, x in held.items()
        if not name.startswith("_") and isinstance(x, str | int | float)
    }
