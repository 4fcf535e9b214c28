"""Records the size and CRC-32 of each file in a checkpoint, and finds files that have changed."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etils import epath

from tunix_like import buckets
from tunix_like.devices import hosts
from tunix_like.runs import run_folder

# A file's size under "bytes" and, unless the file is in a bucket, its CRC-32 under "crc32".
Checksum = dict[str, int]

CHECKSUM_FILE = "checksums.json"
READ_BLOCK_BYTES = 2**22


def write(folder: epath.Path) -> None:
    """Writes the checksums of all files under `folder` to a file in it."""
    if buckets.is_remote(folder):  # A bucket checks its objects itself, so none is downloaded.
        listing = {name: {"bytes": file["size"]} for name, file in buckets.files(folder).items()}
    else:
        names = buckets.local_files(Path(folder))
        with ThreadPoolExecutor() as readers:
            checksums = readers.map(_checksum, [folder / name for name in names])
        listing = dict(zip(names, checksums, strict=True))
    listing.pop(CHECKSUM_FILE, None)
    run_folder.write_atomically(folder / CHECKSUM_FILE, json.dumps(listing, separators=(",", ":")))


def damaged_files(folder: epath.Path) -> list[str]:
    """Returns the relative paths of the files that differ from what `write` recorded.

    All hosts must call it together, and each reads a share of the files.
    """
    checksum_file = folder / CHECKSUM_FILE
    if not hosts.on_first(checksum_file.exists):
        return []  # the checkpoint is in format 1, or the run was killed just after the save
    try:
        listing: dict[str, Checksum] = dict(json.loads(checksum_file.read_bytes()))
    except (ValueError, TypeError):
        return [CHECKSUM_FILE]

    def is_intact(name: str) -> bool:
        # The listing itself may be damaged, and so hold an impossible name or an unknown key.
        if "\0" in name or not (folder / name).exists():
            return False
        recorded = listing[name]
        if not recorded.keys() <= {"bytes", "crc32"}:
            return False
        actual = _checksum(folder / name)
        # A checkpoint that was copied to or from a bucket has a CRC on one side only.
        return all(actual[key] == recorded[key] for key in actual.keys() & recorded.keys())

    names = list(listing)
    with ThreadPoolExecutor() as readers:
        verdicts = hosts.map_batches(lambda share: list(readers.map(is_intact, share)), names)
    return [name for name, intact in zip(names, verdicts, strict=True) if not intact]


def _checksum(file: epath.Path) -> Checksum:
    size = file.stat().length
    if buckets.is_remote(file):
        return {"bytes": size}
    crc = 0
    with file.open("rb") as content:
        while block := content.read(READ_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}
