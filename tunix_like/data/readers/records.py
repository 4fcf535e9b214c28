"""Defines what the readers give: records as a file holds them, before any layout is applied."""

from typing import NamedTuple, Protocol


class Record(NamedTuple):
    """One parsed record, and its place, such as "a.jsonl, line 7"."""

    where: str
    value: object


class Records(Protocol):
    """The records of a file or a hub data set, with random access."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...
