"""Event loops and threads for work that may hang. None of them keeps the process from exiting."""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

SECONDS_TO_STOP = 10

_making_loop = threading.Lock()
_stop_of_this_thread: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "stop", default=None
)


def in_thread(
    work: Callable[[], Result], slots: threading.Semaphore | None = None
) -> Future[Result]:
    """Runs `work` on a daemon thread of its own. With `slots`, the work first waits for one of them."""
    outcome: Future[Result] = Future()

    def run() -> None:
        with slots or contextlib.nullcontext():
            _fulfil(outcome, work)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _fulfil(outcome: Future[Result], work: Callable[[], Result]) -> None:
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        outcome.set_result(work())
    except StopIteration as error:  # asyncio can't deliver this one, and would wait for ever
        outcome.set_exception(RuntimeError(repr(error)))
    except BaseException as error:
        outcome.set_exception(error)


class Stopped(BaseException):
    """Ends a thread whose result is no longer wanted."""


class StoppableThreads:
    """Gives each call a daemon thread, which a run can leave behind if the user's code in it never returns."""

    def __init__(self) -> None:
        self._futures: list[Future[Any]] = []
        self._stop = threading.Event()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        def call() -> Result:
            _stop_of_this_thread.set(self._stop)
            return function(*arguments)

        future = in_thread(call)
        self._futures = [*(earlier for earlier in self._futures if not earlier.done()), future]
        return future

    def stop(self) -> None:
        """Has the calls end at their next `raise_if_stopped`, and waits a little for that."""
        self._stop.set()
        futures.wait(self._futures, SECONDS_TO_STOP)


def raise_if_stopped() -> None:
    """Marks a place where a thread of `StoppableThreads` can end without harm."""
    stop = _stop_of_this_thread.get()
    if stop and stop.is_set():
        raise Stopped


class OneThread:
    """Runs calls in turn on one daemon thread, for objects that belong to a thread, such as an SQLite connection."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        outcome: Future[Result] = Future()
        self._calls.put((outcome, work))
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        return outcome

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _fulfil(*call)


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Python's own executor would wait at exit for a call that hangs."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = threading.Semaphore(
            min(32, (os.cpu_count() or 1) + 4)
        )  # as many as Python's own has

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return in_thread(functools.partial(fn, *args, **kwargs), self._slots)


@functools.cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    """A loop lives as long as the process, since clients and locks stay bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> None:
        while True:
            # A task that raises one of these stops the loop. Whoever awaits that task gets the exception as well.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop


def start(awaitable: Awaitable[Result], loop_name: str = "async") -> Future[Result]:
    """Runs a coroutine on the background loop of that name. This works in a notebook too, whose own loop is busy."""

    async def wait() -> Result:
        return await awaitable

    with _making_loop:
        loop = _loop(loop_name)
    return asyncio.run_coroutine_threadsafe(wait(), loop)
