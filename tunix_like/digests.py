"""Short digests of data, which are the same in every process.

Checkpoints store these digests, so a change to any of their values would stop runs from resuming.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Mapping

import jax
import numpy as np

# A larger array is not written out number by number, and is not fetched from a device.
MAX_ARRAY_SIZE = 10_000
# Columns that only number the rows, and may do so afresh each time that the data is made.
ID_COLUMN = re.compile(r"_?(id|uid|uuid|idx|index)|__index_level_\d+__|unnamed: 0", re.IGNORECASE)


def of_row(row: Mapping[str, object]) -> int:
    """Returns the digest of a row of the user's data, without its id columns."""
    content = {name: cell for name, cell in row.items() if not ID_COLUMN.fullmatch(str(name))}
    return of_data(content)


def of_data(value: object) -> int:
    """Returns a 64-bit digest of any value. The order of the outermost keys does not matter."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    text = json.dumps(value, skipkeys=True, default=_to_json)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _to_json(value: object) -> object:
    """Returns a stand-in for a value that JSON cannot represent."""
    if isinstance(value, jax.Array) and not _is_cheap_to_fetch(value):
        return value.shape
    if isinstance(value, np.ndarray) and value.size > MAX_ARRAY_SIZE and not value.dtype.hasobject:
        return [value.shape, zlib.crc32(value.tobytes())]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(of_data(item) for item in value)
    if isinstance(value, Mapping):
        return dict(value)
    text = repr(value)
    if " at 0x" in text:  # a memory address differs between processes
        return [type(value).__name__, plain_attributes(value)]
    return text


def _is_cheap_to_fetch(array: jax.Array) -> bool:
    return array.size <= MAX_ARRAY_SIZE and not array.is_deleted() and array.is_fully_addressable


def plain_attributes(instance: object) -> dict[str, str | int | float]:
    """Returns an object's public attributes that are strings or numbers.

    A resource, such as an HTTP client or an open file, gives none. Its attributes say only where
    it connects to, which may change between runs.
    """
    is_resource = any(
        hasattr(type(instance), method) for method in ("__enter__", "__aenter__", "close")
    )
    if is_resource:
        return {}
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if not name.startswith("_") and isinstance(value, str | int | float)
    }
