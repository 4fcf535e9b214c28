"""Writes a run's settings, metrics and samples to its folder, as JSON and as TensorBoard events."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from tunix_like.errors import UserError
from tunix_like.metrics import Metrics
from tunix_like.runs.run_folder import JsonObject

LOG_FILES = ("metrics.jsonl", "eval.jsonl", "samples.jsonl", "dropped.jsonl")
# Flushing TensorBoard's events waits for the disk.
SECONDS_BETWEEN_FLUSHES = 10


class RunLog:
    """The log files of one run.

    Every write happens in the caller's thread, so that a full disk raises an error at once.

    Args:
        folder: The run's output folder.
        steps_done: The step that the run resumes from. What an interrupted run logged after it
            is removed, since those steps will be taken again.
        settings: What to write to settings.json, or None to leave that file as it is.

    Attributes:
        last_evaluation: The step of the last evaluation that an earlier run logged, if any.
    """

    def __init__(self, folder: Path, steps_done: int, settings: JsonObject | None) -> None:
        # These are slow to import, and only a run with a folder needs them.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.folder = folder
        self._event_class = Event
        self._last_flush = time.monotonic()
        # A run that starts afresh also repeats the evaluation at step 0.
        last_kept_step = steps_done if steps_done > 0 else -1
        with self._explaining_failed_write():
            if settings is not None:
                (folder / "settings.json").write_text(json.dumps(settings, indent=2))
            last_steps = {
                name: _truncate_after(folder / name, last_kept_step) for name in LOG_FILES
            }
            self.last_evaluation = last_steps["eval.jsonl"]

            (folder / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(folder / "tensorboard/events"), f".{time.time_ns()}")
            # This makes TensorBoard ignore what earlier files hold from this step on.
            self._write_event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def metrics(self, step: int, metrics: Metrics, file: str = "metrics.jsonl") -> None:
        """Logs metrics to `file` and to TensorBoard. JSON gets null for NaN and infinity."""
        record: dict[str, float | None] = {}
        scalars = []
        for name, value in metrics.items():
            if name == "step":
                continue
            if math.isfinite(value):
                record[name] = value
                scalars.append({"tag": name.encode(errors="replace"), "simple_value": value})
            else:
                record[name] = None
        self.append(file, step, [record])

        with self._explaining_failed_write():
            self._write_event(step=step, summary={"value": scalars})
            if time.monotonic() - self._last_flush > SECONDS_BETWEEN_FLUSHES:
                self._events.flush()
                self._last_flush = time.monotonic()

    def append(self, file: str, step: int, records: list[JsonObject]) -> None:
        """Appends a line of JSON to `file` for each record, with the step as its first field."""
        if not records:
            return
        lines = [
            json.dumps({"step": step} | record, ensure_ascii=False, default=str) + "\n"
            for record in records
        ]
        # UTF-8 cannot hold a lone surrogate. "backslashreplace" writes JSON's own escape for it.
        with (
            self._explaining_failed_write(),
            (self.folder / file).open("a", encoding="utf-8", errors="backslashreplace") as log,
        ):
            log.writelines(lines)

    def flush(self) -> None:
        with self._explaining_failed_write():
            self._events.flush()

    def values(self, file: str, name: str) -> dict[int, float]:
        """Returns a metric's logged values by step. Damaged lines are passed over."""
        values = {}
        with contextlib.suppress(FileNotFoundError), (self.folder / file).open("rb") as log:
            for line in log:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    record = json.loads(line)
                    values[int(record["step"])] = float(record[name])
        return values

    def close(self) -> None:
        # A failure here must not hide why the run stopped, and metrics.jsonl has the same values.
        with contextlib.suppress(OSError):
            self._events.close()

    def _write_event(self, **fields: object) -> None:
        self._events.write_event(self._event_class(wall_time=time.time(), **fields))

    @contextlib.contextmanager
    def _explaining_failed_write(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The logs in {self.folder} can't be written: {error.strerror}. "
                "Put that right, and run the same command again."
            ) from error


def copy_logs(source: epath.Path, folder: Path) -> None:
    """Gives a branch the logs of the run that it comes from, so that its curves start at 0."""
    for name in LOG_FILES:
        if (source / name).exists():
            (source / name).copy(folder / name, overwrite=True)


def _truncate_after(path: Path, step: int) -> int | None:
    """Removes a log's lines after `step`, and any unfinished line at its end.

    Returns:
        The step of the last line that is kept, or None if there is none.
    """
    if not path.is_file():
        return None
    kept_bytes = 0
    last_step = None
    with path.open("r+b") as log:
        for line in log:
            if not line.endswith(b"\n"):
                break
            line_step = _step_of(line)
            if line_step is not None:
                if line_step > step:
                    break
                last_step = line_step
            kept_bytes += len(line)
        log.truncate(kept_bytes)
    return last_step


def _step_of(line: bytes) -> int | None:
    """Returns the step of a line of a log, or None if the line is blank or damaged."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):
        return None
