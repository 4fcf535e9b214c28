"""Starts, talks to and stops one worker process, which runs `worker_main.py`.

A worker never outlives the run, and neither does any process that it starts.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tunix_like.errors import UserError, require

WORKER_MAIN = Path(__file__).with_name("worker_main.py")
# The watchdog leads the worker's process group. It waits for its standard input to close, which
# happens however the run ends, and then kills the group.
WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
# How much of a dead worker's last output an error message shows.
LOG_BYTES_SHOWN = 300

_watchdog_inputs: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_watchdog_inputs() -> None:
    """Keeps a fork of the run, such as a process of a user's pool, from keeping workers alive."""
    for pipe in _watchdog_inputs:
        pipe.close()


os.register_at_fork(after_in_child=_close_watchdog_inputs)


class WorkerLost(UserError):
    """The worker gave no answer."""


class WorkerTimedOut(WorkerLost):
    """The worker did not answer in time."""


class WorkerDied(WorkerLost):
    """The worker's process ended before it answered."""


class _Process:
    """A running worker process.

    It is killed, with whatever it started, when `stop` is called, when this object is dropped, and
    when the run is killed.
    """

    def __init__(self, python: str) -> None:
        with contextlib.ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            self._socket, worker_socket = socket.socketpair()
            resources.enter_context(self._socket)
            self._replies = resources.enter_context(self._socket.makefile("rb"))
            with worker_socket:
                watchdog = subprocess.Popen(WATCHDOG, stdin=subprocess.PIPE, process_group=0)
                resources.enter_context(watchdog)
                assert watchdog.stdin is not None
                _watchdog_inputs.add(watchdog.stdin)
                worker = subprocess.Popen(
                    # -P keeps the modules of this folder from hiding others of the same names.
                    [python, "-P", str(WORKER_MAIN)],
                    stdin=worker_socket.fileno(),
                    stdout=self._log,
                    stderr=self._log,
                    env=os.environ | {"JAX_PLATFORMS": "cpu"},  # the accelerator is the run's
                    process_group=watchdog.pid,
                )
            resources.callback(_kill, worker, process_group=watchdog.pid, parent_pid=os.getpid())
            # Everything has started, so the resources now stay open until `stop`.
            self.stop = weakref.finalize(self, resources.pop_all().close)

    def interrupt(self) -> None:
        """Makes an `ask` that another thread is waiting in fail at once."""
        with contextlib.suppress(OSError):  # the process has been stopped already
            self._socket.shutdown(socket.SHUT_RDWR)

    def ask(self, message: object, timeout: float | None) -> dict[str, Any]:
        """Sends a message and returns the worker's reply, or raises `WorkerLost`."""
        self._log.truncate(0)
        self._socket.settimeout(timeout)
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
            line = self._replies.readline()
            while line == b"\n":  # it is importing a module, which starts the clock again
                line = self._replies.readline()
        except TimeoutError:
            raise WorkerTimedOut(f"It took more than {timeout:g} s.") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            output = self._last_output()
            raise WorkerDied(f"It died after printing {output!r}." if output else "It died.")
        return json.loads(line)

    def _last_output(self) -> str:
        """Returns the end of what the worker printed during the latest request, on one line."""
        log_size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(log_size - LOG_BYTES_SHOWN, 0))
        output = self._log.read(LOG_BYTES_SHOWN).decode(errors="replace")
        return " ".join(output.split())


def _kill(worker: subprocess.Popen[bytes], process_group: int, parent_pid: int) -> None:
    if os.getpid() != parent_pid:
        return  # only a fork of the run is exiting, and the run still needs the worker
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process_group, signal.SIGKILL)
    worker.kill()  # in case it has left the group
    worker.wait()


class Worker:
    """Answers one request at a time, in a process that is started when needed and again if lost.

    Args:
        python: The interpreter to run.
        setup: The first message for each new process, which says how to handle the requests.
    """

    def __init__(self, python: str, setup: Mapping[str, object]) -> None:
        self._python = python
        self._setup = setup
        self._process: _Process | None = None
        self._lock = threading.RLock()
        self._is_retired = False

    def start(self) -> None:
        """Starts the process and sets it up, unless it is running."""
        with self._lock:
            if self._process is not None:
                return
            try:
                self._process = _Process(self._python)
                self._exchange(self._setup, timeout=None)
            except (UserError, OSError) as error:
                self._stop()
                raise UserError(
                    f"The reward worker under {self._python} could not start. {error}"
                ) from error

    def ask(self, message: object, timeout: float | None = None) -> Any:
        """Returns the worker's result for a message.

        Raises:
            WorkerLost: If the request takes more than `timeout` seconds, or kills a new process.
            UserError: If the scoring code raised an exception.
        """
        with self._lock:
            if self._process is not None:
                # An old process may have died while it was idle, or of something that an earlier
                # request left behind. The request then gets a second try in a new one.
                with contextlib.suppress(WorkerDied):
                    return self._exchange(message, timeout)
            self.start()
            return self._exchange(message, timeout)

    def retire(self) -> None:
        """Ends the request that another thread is waiting for, and refuses any more."""
        self._is_retired = True
        process = self._process  # read once, since the other thread may clear it
        if process is not None:
            process.interrupt()

    def _exchange(self, message: object, timeout: float | None) -> Any:
        assert self._process is not None
        try:
            require(not self._is_retired, "Its work was abandoned.")
            reply = self._process.ask(message, timeout)
        except BaseException:
            self._stop()  # a late answer would be taken for that of the next request
            raise
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["result"]

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            process.stop()
