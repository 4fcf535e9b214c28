"""Opens a Hugging Face data set as records, through the optional `datasets` package."""

from tunix_like.data.readers.records import Record
from tunix_like.data.rows import without_added_nulls
from tunix_like.errors import UserError

HUB_PREFIX = "hf:"


class HubRecords:
    """The records of `hf:NAME[:CONFIG][@SPLIT]`. The default split is "train"."""

    def __init__(self, source: str) -> None:
        try:
            import datasets
        except ImportError as error:
            raise UserError(
                "A hub data set needs the `datasets` extra: pip install datasets"
            ) from error

        location, _, split = source.removeprefix(HUB_PREFIX).partition("@")
        name, _, config = location.partition(":")
        try:
            self._dataset = datasets.load_dataset(name, config or None, split=split or "train")
        except (OSError, ValueError) as error:
            raise UserError(f"{source} could not be loaded: {error}") from error
        self._source = source

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Record:
        where = f"{self._source}, row {index + 1}"
        return Record(where, without_added_nulls(self._dataset[index]))
