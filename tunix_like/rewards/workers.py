"""Runs reward code in other processes, where it can be timed out and can't bring the run down."""

import base64
import contextlib
import functools
import inspect
import json
import os
import queue
import select
import signal
import subprocess
import sys
import tempfile
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle

from tunix_like import background
from tunix_like.errors import UserError, require
from tunix_like.rewards import functions


class WorkerLost(UserError):
    """The process ran out of time, or died."""


class Worker:
    """One process, started when it is first needed and again after it was lost."""

    def __init__(self, python: str, setup: dict[str, Any]) -> None:
        self._python, self._setup = python, setup
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        if self._process is None:
            self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  (lives with the process)
            # -P keeps this folder's modules from hiding others. A worker must not take the accelerator.
            command = [self._python, "-P", str(Path(__file__).with_name("worker_main.py"))]
            options: dict[str, Any] = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": self._log,
                "text": True,
            }
            self._process = subprocess.Popen(
                command, **options, env=os.environ | {"JAX_PLATFORMS": "cpu"}, start_new_session=True
            )
            self._stop = weakref.finalize(self, _kill, self._process)
            try:
                self.ask(self._setup)
            except UserError as error:
                self._lose()
                raise UserError(f"The reward worker under {self._python} could not start. {error}") from error

    def ask(self, message: Any, timeout: float | None = None) -> Any:
        self.start()
        assert self._process and self._process.stdin and self._process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(message), file=self._process.stdin, flush=True)
            answered = select.select([self._process.stdout], [], [], timeout)[0]
            line = self._process.stdout.readline() if answered else ""
        except BaseException:
            self._lose()  # its late answer would be taken for the next one's
            raise
        if not line:
            self._lose()
            self._log.seek(0)
            raise WorkerLost(f"It died: {self._log.read()[-300:]}" if answered else f"It took more than {timeout} s.")
        reply = json.loads(line)
        require("error" not in reply, reply.get("error", ""))
        return reply["result"]

    def _lose(self) -> None:
        self._stop()
        self._process = None


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
    with contextlib.suppress(BrokenPipeError), process:
        pass


def _pack(value: Any) -> str:
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def _call(fn: functions.RewardFn, arguments: dict[str, Any]) -> Any:
    result = fn(**arguments)
    return background.start(result).result() if inspect.isawaitable(result) else result


class Isolated:
    """A reward function that runs in worker processes, one completion a call. It is not a sandbox.

    Args:
        timeout: Seconds for each completion.
        on_failure: The score of a completion that runs out of time or kills its worker. None leaves it unscored.
        workers: The default is one a core, up to 16.
    """

    def __init__(
        self,
        fn: functions.RewardFn | str,
        timeout: float = 10.0,
        on_failure: float | None = 0.0,
        workers: int | None = None,
    ) -> None:
        require(timeout > 0, f"The timeout must be above 0, but is {timeout}.")
        fn = functions.scorer(fn)
        self.__name__, self.__signature__ = functions.name_of(fn), functions.signature(fn)
        self.options, self._timeout, self._on_failure = functions.options_of(fn), timeout, on_failure
        setup = {"kind": "function", "fn": _pack(functools.partial(_call, fn)), "paths": sys.path}
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for _ in range(workers or min(os.cpu_count() or 1, 16)):
            self._idle.put(Worker(sys.executable, setup))

    def __call__(self, **columns: Any) -> list[Any]:
        singles = [
            dict(zip(columns, ([value] for value in row), strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        with ThreadPoolExecutor(self._idle.qsize()) as pool:
            return list(pool.map(self._score, singles))

    def _score(self, arguments: dict[str, Any]) -> Any:
        worker = self._idle.get()
        try:
            result = worker.ask(_pack(arguments), self._timeout)
            require(isinstance(result, list) and len(result) == 1, f"For one completion it returned {result!r:.80}.")
            return result[0]
        except WorkerLost:
            warnings.warn(
                f"{self.__name__} timed out or died on a completion, which scores {self._on_failure}.", stacklevel=1
            )
            return self._on_failure
        finally:
            self._idle.put(worker)
