"""Reads Parquet and Arrow files, a batch of rows at a time."""

import collections
from collections.abc import Iterator
from typing import Any

from tunix_like.data.readers.json_values import parse_json
from tunix_like.data.readers.local_files import LocalFile
from tunix_like.data.rows import blaming, without_added_nulls
from tunix_like.errors import UserError, require

# pyarrow is slow to import, so its types are not named here.
RecordBatch = Any
DataType = Any

BATCH_ROWS = 1024
BUFFER_BYTES = 2**20
ARROW_FILE_MAGIC = b"ARROW1"  # The stream format, which `datasets` writes, has none.


def records(file: LocalFile) -> Iterator[dict[str, Any]]:
    """Yields the rows as they were before Arrow gave them one schema."""
    import pyarrow

    is_parquet = file.suffix == ".parquet"
    try:
        for batch in _parquet_batches(file) if is_parquet else _arrow_batches(file):
            for column, count in collections.Counter(batch.schema.names).items():
                require(count == 1, f"{file}: The column {column!r:.60} stands twice.")
            with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
            for row in batch.to_pylist():
                row = without_added_nulls(row)
                for field in with_json:
                    if field.name in row:
                        with blaming(file.name):
                            row[field.name] = _with_json_parsed(row[field.name], field.type)
                yield row
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{file} can't be read as {kind}: {error}") from error


def _parquet_batches(file: LocalFile) -> Iterator[RecordBatch]:
    import pyarrow.parquet

    # By default it would hold the compressed columns of a whole row group.
    with pyarrow.parquet.ParquetFile(
        file.path, buffer_size=BUFFER_BYTES, pre_buffer=False
    ) as parquet:
        yield from parquet.iter_batches(BATCH_ROWS)


def _arrow_batches(file: LocalFile) -> Iterator[RecordBatch]:
    import pyarrow.ipc

    with file.path.open("rb") as binary:
        is_stream = binary.read(len(ARROW_FILE_MAGIC)) != ARROW_FILE_MAGIC
        binary.seek(0)
        if is_stream:
            batches = pyarrow.ipc.open_stream(binary)
        else:
            reader = pyarrow.ipc.open_file(binary)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def _with_json_parsed(value: Any, data_type: DataType) -> Any:
    """Parses the values of Arrow's JSON type, in which `datasets` keeps objects of mixed shapes."""
    if isinstance(value, str) and getattr(data_type, "extension_name", None) == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict):
        return {
            key: _with_json_parsed(item, data_type.field(key).type) for key, item in value.items()
        }
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_with_json_parsed(item, data_type.value_type) for item in value]
    return value
