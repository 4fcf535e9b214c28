"""Writes a run's settings, metrics and samples to its folder."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunix_like.errors import UserError
from tunix_like.metrics import Metrics

LOG_FILES = ("metrics.jsonl", "eval.jsonl", "samples.jsonl", "dropped.jsonl")
# Flushing TensorBoard's events waits for the disk.
SECONDS_BETWEEN_FLUSHES = 10


class RunLog:
    """Every write happens in the caller's thread, so that a full disk is an error there and then."""

    def __init__(self, folder: Path, steps_done: int, settings: dict[str, Any] | None) -> None:
        """Forgets what an interrupted run logged after `steps_done`, since those steps will be taken again."""
        # These are slow to import, and only a run with a folder needs them.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.folder = folder
        self._event_type = Event
        self._flushed_at = time.monotonic()
        with self._explaining():
            if settings is not None:
                (folder / "settings.json").write_text(json.dumps(settings, indent=2))
            last_steps = {name: _cut_after(folder / name, steps_done or -1) for name in LOG_FILES}
            self.last_evaluation = last_steps["eval.jsonl"]
            (folder / "tensorboard").mkdir(exist_ok=True)
            self._events = EventsWriter(str(folder / "tensorboard/events"), f".{time.time_ns()}")
            # TensorBoard forgets the events from this step on that earlier files hold.
            self._write_event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def metrics(self, step: int, metrics: Metrics, file: str = "metrics.jsonl") -> None:
        finite = {
            name: value
            for name, value in metrics.items()
            if math.isfinite(value) and name != "step"
        }
        self.append(file, step, [{name: finite.get(name) for name in metrics if name != "step"}])
        scalars = [
            {"tag": name.encode(errors="replace"), "simple_value": value}
            for name, value in finite.items()
        ]
        with self._explaining():
            self._write_event(step=step, summary={"value": scalars})
            if time.monotonic() - self._flushed_at > SECONDS_BETWEEN_FLUSHES:
                self._events.flush()
                self._flushed_at = time.monotonic()

    def append(self, file: str, step: int, records: list[dict[str, Any]]) -> None:
        lines = [
            json.dumps({"step": step} | record, ensure_ascii=False, default=str) + "\n"
            for record in records
        ]
        if not lines:
            return
        # A lone surrogate, which UTF-8 can't hold, becomes the escape that JSON has for it.
        with (
            self._explaining(),
            (self.folder / file).open("a", encoding="utf-8", errors="backslashreplace") as log,
        ):
            log.writelines(lines)

    def close(self) -> None:
        with contextlib.suppress(
            OSError
        ):  # metrics.jsonl holds the same, and this must not hide why a run stopped
            self._events.close()

    def _write_event(self, **fields: Any) -> None:
        self._events.write_event(self._event_type(wall_time=time.time(), **fields))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The logs in {self.folder} can't be written: {error.strerror}. "
                "Put that right, and run the same command again."
            ) from error


def _cut_after(path: Path, step: int) -> int | None:
    """Cuts a log off after `step`, or at a line that was not finished. Returns the step of the last line kept."""
    if not path.is_file():
        return None
    kept_bytes, last_step = 0, None
    with path.open("r+b") as log:
        for line in log:
            line_step = _step_of(line)
            if not line.endswith(b"\n") or (line_step is not None and line_step > step):
                break
            kept_bytes += len(line)
            last_step = last_step if line_step is None else line_step
        log.truncate(kept_bytes)
    return last_step


def _step_of(line: bytes) -> int | None:
    """None for a line that is blank or damaged."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, LookupError, TypeError):
        return None
