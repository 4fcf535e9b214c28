"""Brings a checkpoint of format 1 to the current format.

Format 1 keeps the job in job.json alone, and knows the data only by the number of its rows and a
digest of the first few.
"""

from typing import Any

from etils import epath

from tunix_like.buckets import AnyPath
from tunix_like.data.order import row_at
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.runs import run_folder
from tunix_like.runs.endless_stream import Stream
from tunix_like.runs.job import crc

ROWS_DIGESTED = 8


def upgraded(
    state: dict[str, Any], output: AnyPath | None, folder: epath.Path, stream: Stream
) -> tuple[dict[str, Any], Stream]:
    """Returns the checkpoint's state with its job, and the stream of the rows that are left."""

    def read_job_and_length() -> dict[str, Any]:
        settings = run_folder.read_record(output / "settings.json") if output else {}
        length = {name: settings[name] for name in ("max_steps", "num_epochs") if name in settings}
        return length | read_job(output, folder)

    job = hosts.on_first(read_job_and_length)
    stream = stream.after(state["data_position"])
    size = len(stream.rows)
    first_rows = crc([row_at(stream.rows, i) for i in range(min(size, ROWS_DIGESTED))])
    earlier_size = job.pop("rows", size)
    earlier_first_rows = job.pop("first rows", first_rows)
    if earlier_size != size:
        stream.change = f"the data had {earlier_size} rows and has {size}"
    elif earlier_first_rows != first_rows:
        stream.change = "the first rows of the data have changed"
    return state | {"job": job}, stream


def read_job(output: AnyPath | None, folder: epath.Path) -> dict[str, Any]:
    """Returns job.json from beside the checkpoints, or else from the run's folder."""
    job = run_folder.read_record(folder / run_folder.JOB_FILE)
    if not job and output:
        job = run_folder.read_record(output / run_folder.JOB_FILE)
    require(job, f"{folder / run_folder.JOB_FILE} is missing or damaged. Put back a copy of it.")
    return job
