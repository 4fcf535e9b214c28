"""Opens the user's files as one sequence of records."""

import bisect
import contextlib
import errno
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tunix_like.data.readers import formats
from tunix_like.data.readers.folders import find_files, no_such_file
from tunix_like.data.readers.json_lines import JsonLines, Spool
from tunix_like.data.readers.local_files import local_file
from tunix_like.data.readers.records import Record
from tunix_like.data.readers.storage import changed_in_use, storage_of
from tunix_like.errors import UserError

PathLike = str | os.PathLike[str]


class FileRecords:
    """The records of a file, of the shards in a folder or a glob, or of aligned text files.

    A pickle holds the paths of the user's files, and none of their text. Unpickling reads them
    again, so the copy depends neither on this object nor on its temporary file.

    Args:
        source: `PATH[@SPLIT]`, or the paths of aligned text files by column name.
        known_columns: Names by which the header of a table is recognised.
    """

    def __init__(
        self, source: PathLike | Mapping[str, PathLike], known_columns: Collection[str]
    ) -> None:
        self._known_columns = known_columns
        self._aligned_columns: list[str] = []
        self._part: str | None = None
        if isinstance(source, Mapping):
            self._aligned_columns = list(source)
            self._names = [_existing_file(os.fspath(path)) for path in source.values()]
        else:
            self._names, self._part = find_files(os.fspath(source))
        # A copy may be made in another working directory.
        self._locations = [storage_of(name).absolute(name) for name in self._names]
        self._versions = self._current_versions()
        self._open()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Record:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._shards[shard][index - self._starts[shard]]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        del state["_shards"], state["_starts"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy must have the same records as the object that was pickled.
        versions = zip(self._names, self._versions, self._current_versions(), strict=True)
        for name, earlier, current in versions:
            if current != earlier:
                raise changed_in_use(name)
        self._open()

    def _current_versions(self) -> list[object]:
        versions: list[object] = []
        for name, location in zip(self._names, self._locations, strict=True):
            with explaining_os_errors(name):
                versions.append(storage_of(location).version(location))
        return versions

    def _open(self) -> None:
        self._shards = [self._parse_aligned()] if self._aligned_columns else self._parse_shards()
        self._starts = list(itertools.accumulate(map(len, self._shards), initial=0))

    def _parse_shards(self) -> list[JsonLines]:
        spool = Spool()
        is_shard = len(self._names) > 1
        shards = []
        for name, location in zip(self._names, self._locations, strict=True):
            with explaining_os_errors(name), local_file(location, name) as file:
                shards += formats.parse(file, self._part, self._known_columns, spool, is_shard)
        return shards

    def _parse_aligned(self) -> JsonLines:
        name = " and ".join(self._names)
        with explaining_os_errors(name), contextlib.ExitStack() as stack:
            files = map(stack.enter_context, map(local_file, self._locations, self._names))
            lines = formats.aligned_lines(dict(zip(self._aligned_columns, files, strict=True)))
            return JsonLines.spool(lines, Spool(), name, "line")


@contextlib.contextmanager
def explaining_os_errors(source: object) -> Iterator[None]:
    """Turns an `OSError` into a `UserError` that names `source`."""
    try:
        yield
    except OSError as error:
        message = f"{source} can't be read: {error.strerror or error}."
        if error.errno == errno.ENOSPC:
            message += f" A copy goes to {tempfile.gettempdir()}: make room there, or set TMPDIR."
        raise UserError(message) from error


def _existing_file(location: str) -> str:
    storage = storage_of(location)
    name = storage.tidy(location)
    if not storage.is_file(name):
        raise no_such_file(name)
    return name
