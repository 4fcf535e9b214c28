"""Runs reward code in other processes, where it can be timed out and can't bring the run down."""

import base64
import collections
import contextlib
import copy
import functools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any, Literal, Self

import cloudpickle
import numpy as np

from tunix_like import background, registry
from tunix_like.errors import UserError, require
from tunix_like.rewards import functions, results, user_code

# It waits for its standard input to close, as that does however the run ends, and then kills its process group.
WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
LOG_BYTES_SHOWN = 300
MOST_DEFAULT_WORKERS = 16
# The built-in scorers whose time some completions make explode.
SLOW_SCORERS = ("format", "ter")


_watchdog_inputs: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_watchdog_inputs() -> None:
    """A fork of the run, such as a process of a user's pool, must not keep the workers alive after the run has died."""
    for pipe in _watchdog_inputs:
        pipe.close()


os.register_at_fork(after_in_child=_close_watchdog_inputs)


class WorkerLost(UserError):
    """The process gave no answer."""


class WorkerTimedOut(WorkerLost):
    pass


class WorkerDied(WorkerLost):
    pass


class _Process:
    """A running worker. It dies with whatever it started when it is stopped or dropped, or when the run is killed."""

    def __init__(self, python: str) -> None:
        with contextlib.ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            self._socket, other_end = socket.socketpair()
            resources.enter_context(self._socket)
            self._replies = resources.enter_context(self._socket.makefile("rb"))
            with other_end:
                watchdog = resources.enter_context(
                    subprocess.Popen(WATCHDOG, stdin=subprocess.PIPE, process_group=0)
                )
                _watchdog_inputs.add(watchdog.stdin)
                worker = subprocess.Popen(
                    # -P keeps this folder's modules from hiding others.
                    [python, "-P", str(Path(__file__).with_name("worker_main.py"))],
                    stdin=other_end.fileno(),
                    stdout=self._log,
                    stderr=self._log,
                    env=os.environ
                    | {"JAX_PLATFORMS": "cpu"},  # a worker must not take the accelerator
                    process_group=watchdog.pid,
                )
            resources.callback(_kill, worker, watchdog.pid, os.getpid())
            self.stop = weakref.finalize(self, resources.pop_all().close)

    def interrupt(self) -> None:
        """Makes an `ask` that another thread is waiting in fail at once."""
        with contextlib.suppress(OSError):  # it has been stopped already
            self._socket.shutdown(socket.SHUT_RDWR)

    def ask(self, message: Any, timeout: float | None) -> dict[str, Any]:
        self._log.truncate(0)
        self._socket.settimeout(timeout)
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
            while (line := self._replies.readline()) == b"\n":
                pass  # it is importing a module, which starts the clock again
        except TimeoutError:
            raise WorkerTimedOut(f"It took more than {timeout:g} s.") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            output = self._last_output()
            raise WorkerDied(f"It died after printing {output!r}." if output else "It died.")
        return json.loads(line)

    def _last_output(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - LOG_BYTES_SHOWN, 0))
        return " ".join(self._log.read(LOG_BYTES_SHOWN).decode(errors="replace").split())


def _kill(worker: subprocess.Popen[bytes], group: int, owner: int) -> None:
    if os.getpid() != owner:  # a fork of the run is exiting
        return
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    worker.kill()  # in case it has left the group
    worker.wait()


class Worker:
    """One process, started when it is first needed and again after it was lost. It answers one request at a time."""

    def __init__(self, python: str, setup: dict[str, Any]) -> None:
        self._python = python
        self._setup = setup
        self._process: _Process | None = None
        self._asking = threading.RLock()
        self._retired = False

    def start(self) -> None:
        with self._asking:
            if self._process is not None:
                return
            try:
                self._process = _Process(self._python)
                self._exchange(self._setup, None)
            except (UserError, OSError) as error:
                self._stop()
                raise UserError(
                    f"The reward worker under {self._python} could not start. {error}"
                ) from error

    def ask(self, message: Any, timeout: float | None = None) -> Any:
        """Raises `WorkerLost` if the request takes more than `timeout` seconds, or kills a new process."""
        with self._asking:
            if self._process is not None:
                # An old process may have died while it was idle, or of something that an earlier request left behind.
                with contextlib.suppress(WorkerDied):
                    return self._exchange(message, timeout)
            self.start()
            return self._exchange(message, timeout)

    def retire(self) -> None:
        """Ends the request that another thread is waiting for, and refuses any more."""
        self._retired = True
        if process := self._process:
            process.interrupt()

    def _exchange(self, message: Any, timeout: float | None) -> Any:
        assert self._process
        try:
            require(not self._retired, "Its work was abandoned.")
            reply = self._process.ask(message, timeout)
        except BaseException:
            self._stop()  # its late answer would be taken for the next one's
            raise
        require("error" not in reply, reply.get("error", ""))
        return reply["result"]

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()


def _pack(value: Any, what: str, remedy: str) -> str:
    try:
        return base64.b64encode(cloudpickle.dumps(value)).decode()
    except Exception as error:
        raise UserError(f"{what} can't be sent to a worker process: {error}. {remedy}") from error


class Isolated:
    """A reward function that runs in worker processes, one completion a call. It is not a sandbox.

    Args:
        timeout: Seconds for each completion. Time spent on importing modules is not counted.
        on_failure: The score of a completion that runs out of time or kills its worker. "worst" is 0 or the lowest
            score of the batch, whichever is lower, and ranks the completion last among its siblings. None leaves it
            unscored.
        workers: The default is one a core, up to 16.
    """

    def __init__(
        self,
        fn: functions.RewardFn | str,
        timeout: float = 10.0,
        on_failure: float | Literal["worst"] | None = "worst",
        workers: int | None = None,
    ) -> None:
        require(workers is None or workers >= 1, f"workers must be at least 1, but is {workers}.")
        self.fn = functions.scorer(fn)
        self.__name__ = functions.name_of(self.fn)
        self.__signature__ = functions.signature(self.fn)
        self.options = functions.options_of(self.fn)
        if check_row := functions.row_check_of(self.fn):
            self.check_row = check_row
        self.timeout = _checked_timeout(timeout)
        self.on_failure = (
            on_failure if on_failure == "worst" else results.as_reward(on_failure, "on_failure")
        )
        packed = _pack(
            self.fn, f"The reward {self.__name__}", "Make such an object inside the function."
        )
        self._setup = {"kind": "function", "fn": packed, "paths": list(map(str, sys.path))}
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for _ in range(workers or min(os.cpu_count() or 1, MOST_DEFAULT_WORKERS)):
            self._idle.put(Worker(sys.executable, self._setup))

    def with_timeout(self, seconds: float) -> Self:
        """The same function on the same workers, under another limit."""
        changed = copy.copy(self)
        changed.timeout = _checked_timeout(seconds)
        return changed

    def __call__(self, **columns: Any) -> list[Any]:
        rows = zip(*columns.values(), strict=True)
        outcomes = self._run(
            [{name: [value] for name, value in zip(columns, row, strict=True)} for row in rows]
        )
        failures = results.Failures(
            timed_out=[
                i for i, outcome in enumerate(outcomes) if isinstance(outcome, WorkerTimedOut)
            ],
            crashed=[i for i, outcome in enumerate(outcomes) if isinstance(outcome, WorkerDied)],
            rank_last=self.on_failure == "worst",
        )
        if failures.indices:
            cause = outcomes[failures.indices[0]]
            warnings.warn(
                f"{self.__name__} timed out or died on a completion. {cause}", stacklevel=1
            )
            stand_in = _lowest_score(outcomes) if failures.rank_last else self.on_failure
            for i in failures.indices:
                outcomes[i] = stand_in
        return results.ScoresWithFailures(outcomes, failures)

    def _run(self, requests: Sequence[dict[str, Any]]) -> list[Any]:
        """Returns the score of each request, or the `WorkerLost` that it ended in."""
        outcomes: list[Any] = [None] * len(requests)
        waiting = collections.deque(range(len(requests)))

        def keep_busy(worker: Worker) -> None:
            while True:
                try:
                    i = waiting.popleft()
                except IndexError:
                    return
                outcomes[i] = self._score(worker, requests[i])

        workers = [self._idle.get()]  # another caller may hold them all
        try:
            with contextlib.suppress(queue.Empty):
                while len(workers) < len(requests):
                    workers.append(self._idle.get_nowait())
            for done in as_completed(
                [background.in_thread(functools.partial(keep_busy, one)) for one in workers]
            ):
                done.result()
        except (
            BaseException
        ):  # a signal, or an error on one completion, does not wait for the others
            waiting.clear()
            for worker in workers:
                worker.retire()
            workers = [Worker(sys.executable, self._setup) for _ in workers]
            raise
        finally:
            for worker in workers:
                self._idle.put(worker)
        return outcomes

    def _score(self, worker: Worker, arguments: dict[str, Any]) -> Any:
        packed = _pack(
            arguments,
            f"One of its columns ({', '.join(arguments)})",
            "Take only the others, by name.",
        )
        try:
            result = worker.ask(packed, self.timeout)
        except WorkerLost as loss:
            return loss
        require(
            isinstance(result, list) and len(result) == 1,
            f"For one completion it returned {result!r:.80}.",
        )
        return result[0]


def _checked_timeout(seconds: float) -> float:
    require(
        0 < seconds <= threading.TIMEOUT_MAX,
        f"The timeout must be above 0 and finite, but is {seconds}.",
    )
    return seconds


def _lowest_score(outcomes: Sequence[Any]) -> float:
    """The lowest of 0 and the finished scores. A reward for each token counts as its sum."""
    totals = [0.0]
    for outcome in outcomes:
        numbers = map(results.as_number, outcome if isinstance(outcome, list) else [outcome])
        totals.append(sum(number for number in numbers if number is not None))
    return float(np.nanmin(totals))


def with_timeout(fn: functions.RewardFn, seconds: float) -> functions.RewardFn:
    """Gives a reward function `seconds` for each completion, in worker processes if it could take longer.

    Built-in scorers that are quick on any text, and those that run a model, are returned as they are.
    """
    if isinstance(fn, Isolated):
        return fn.with_timeout(seconds)
    _checked_timeout(seconds)
    bare = fn.func if isinstance(fn, functools.partial) else fn
    is_ours = user_code.is_built_in(bare) or any(map(user_code.is_built_in, type(bare).__mro__))
    if is_ours and all(bare is not registry.scorers[name] for name in SLOW_SCORERS):
        return fn
    return Isolated(fn, seconds)
