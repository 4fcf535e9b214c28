"""Opens a Hugging Face data set as records, through the optional `datasets` package."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tunix_like.data.readers.json_lines import JsonLines, Spool
from tunix_like.data.readers.records import Record
from tunix_like.data.rows import without_added_nulls
from tunix_like.errors import UserError, require

HUB_PREFIX = "hf:"
FIRST_ROWS = re.compile(r"(.*@[^@\[]*)\[:(\d+)\]")


def load(source: str, streaming: bool = False) -> Any:
    """Returns the data set `hf:NAME[:CONFIG][@SPLIT]`. The default split is "train"."""
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            "A hub data set needs the `datasets` extra: pip install datasets"
        ) from error

    location, _, split = source.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = location.partition(":")
    require(
        not streaming or "[" not in split,
        f"{source}: Of a stream, only the first rows can be taken, as in @train[:10000].",
    )
    with explaining_hub_errors(source):
        return datasets.load_dataset(
            name, config or None, split=split or "train", streaming=streaming
        )


@contextlib.contextmanager
def explaining_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on what its parsers and HTTP client raise.
        reason = error.__cause__ if "error occurred while generating" in str(error) else error
        raise UserError(f"{source} could not be loaded: {reason or error}") from error


class HubRecords:
    """The records of a hub data set, which is downloaded whole."""

    def __init__(self, source: str) -> None:
        self._dataset = load(source)
        self._source = source

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Record:
        where = f"{self._source}, row {index + 1}"
        return Record(where, without_added_nulls(self._dataset[index]))


def names_first_rows(source: str) -> bool:
    return FIRST_ROWS.fullmatch(source) is not None


class StreamedRecords:
    """The records of `hf:NAME[:CONFIG]@SPLIT[:N]`. Only those are downloaded, to a temporary file.

    A pickle holds only the name, and a copy streams the records again.
    """

    def __init__(self, source: str) -> None:
        match = FIRST_ROWS.fullmatch(source)
        assert match
        self._source = source
        self._records = JsonLines.spool(
            _first_rows(match[1], int(match[2])), Spool(), source, "row"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StreamedRecords, (self._source,)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index]


def _first_rows(source: str, count: int) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = itertools.islice(load(source, streaming=True), count)
    with explaining_hub_errors(source):
        yield from enumerate(map(without_added_nulls, rows), 1)
