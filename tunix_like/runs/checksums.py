"""Records the size and the CRC-32 of each file in a checkpoint, and finds the files that no longer have them."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from tunix_like.devices import hosts

CHECKSUM_FILE = "checksums.json"
BYTES_AT_ONCE = 2**22


def write(folder: epath.Path) -> None:
    files = [
        parent / name
        for parent, _, names in folder.walk()
        for name in names
        if name != CHECKSUM_FILE
    ]
    with ThreadPoolExecutor() as readers:
        sums = readers.map(_checksum, files)
    listing = {
        str(file.relative_to(folder)): checksum for file, checksum in zip(files, sums, strict=True)
    }
    partial = folder / f"{CHECKSUM_FILE}.partial"
    partial.write_text(json.dumps(listing, separators=(",", ":")))
    partial.replace(folder / CHECKSUM_FILE)


def damaged_files(folder: epath.Path) -> list[str]:
    """The files that differ from what `write` recorded. All hosts call it together, and each reads a share."""
    if not hosts.on_first(
        (folder / CHECKSUM_FILE).exists
    ):  # format 1, or the run was killed just after the save
        return []
    try:
        listing = dict(json.loads((folder / CHECKSUM_FILE).read_bytes()))
    except (ValueError, TypeError):
        return [CHECKSUM_FILE]

    def is_whole(name: str) -> bool:
        if "\0" in name or not (folder / name).exists():
            return False
        found = _checksum(folder / name)
        shared = found.keys() & listing[name].keys()
        return listing[name].keys() <= {"bytes", "crc32"} and all(
            found[key] == listing[name][key] for key in shared
        )

    with ThreadPoolExecutor() as readers:
        whole = hosts.map_batches(lambda names: list(readers.map(is_whole, names)), list(listing))
    return [name for name, file_is_whole in zip(listing, whole, strict=True) if not file_is_whole]


def _checksum(file: epath.Path) -> dict[str, int]:
    """A bucket checks the content of its objects itself, so those are not downloaded again."""
    size = {"bytes": file.stat().length}
    if "://" in str(file):
        return size
    crc = 0
    with file.open("rb") as content:
        while block := content.read(BYTES_AT_ONCE):
            crc = zlib.crc32(block, crc)
    return size | {"crc32": crc}
