"""Threads that a run can leave behind, because the users' code that they call may never return."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from tunix_like import background

Result = TypeVar("Result")

# A thread that is in a compilation, on the device or in a system call notices only afterwards that it should stop.
SECONDS_TO_STOP = 10


class Stopped(BaseException):
    """Is raised in a thread whose result is no longer wanted."""


class StoppableThreads:
    def __init__(self) -> None:
        self._futures: list[Future[Any]] = []
        self._running: set[int] = set()  # the ids of the threads that are in a call
        self._is_stopped = False

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        def call() -> Result:
            self._running.add(threading.get_ident())
            try:
                if self._is_stopped:
                    raise Stopped
                return function(*arguments)
            finally:
                self._running.discard(threading.get_ident())

        future = background.in_thread(call)
        self._futures = [*(earlier for earlier in self._futures if not earlier.done()), future]
        return future

    def stop(self) -> None:
        """Interrupts the calls that are under way, as Ctrl-C interrupts the main thread, and waits a little."""
        self._is_stopped = True
        for thread_id in list(self._running):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(Stopped))
        wait(self._futures, SECONDS_TO_STOP)
