"""Threads and event loops for work that may hang. None of them keeps the process from exiting."""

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
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

# How long `StoppableThreads.stop` waits for its threads before it leaves them behind.
SECONDS_TO_STOP = 10

_loop_creation_lock = threading.Lock()
# On a thread of `StoppableThreads`, this holds the event that asks the thread to stop.
_stop_event: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "stop", default=None
)


def in_thread(
    work: Callable[[], Result], slots: threading.Semaphore | None = None
) -> Future[Result]:
    """Runs `work` on a new daemon thread. With `slots`, the work first waits for one of them."""
    future: Future[Result] = Future()

    def run() -> None:
        with slots or contextlib.nullcontext():
            _run_into_future(work, future)

    threading.Thread(target=run, daemon=True).start()
    return future


def _run_into_future(work: Callable[[], Result], future: Future[Result]) -> None:
    """Runs `work`, unless the future was cancelled, and stores its result or its exception."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except StopIteration as error:  # asyncio can't deliver this one, and would wait for ever
        future.set_exception(RuntimeError(repr(error)))
    except BaseException as error:
        future.set_exception(error)


class Stopped(BaseException):
    """Ends a thread whose result is no longer wanted."""


class StoppableThreads:
    """Runs each call on a new daemon thread, and can ask all of them to stop.

    Unlike an executor's threads, one in which the user's code never returns can be left behind.
    """

    def __init__(self) -> None:
        self._futures: list[Future[Any]] = []
        self._stop_event = threading.Event()

    def submit(self, function: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Starts `function(*arguments)` on a new thread."""

        def call() -> Result:
            _stop_event.set(self._stop_event)
            return function(*arguments)

        future = in_thread(call)
        unfinished = [earlier for earlier in self._futures if not earlier.done()]
        self._futures = [*unfinished, future]
        return future

    def stop(self) -> None:
        """Makes the calls end at their next `raise_if_stopped`, and waits a little for that."""
        self._stop_event.set()
        futures.wait(self._futures, timeout=SECONDS_TO_STOP)


def raise_if_stopped() -> None:
    """Raises `Stopped` if this is a thread of `StoppableThreads` that has been asked to stop.

    Call it where the thread can end without harm.
    """
    stop_event = _stop_event.get()
    if stop_event is not None and stop_event.is_set():
        raise Stopped


class _QueuedCall(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]


class OneThread:
    """Runs calls in turn on one daemon thread, which starts with the first of them.

    This is for objects that belong to the thread that made them, such as an SQLite connection.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[_QueuedCall | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Queues `work` behind the earlier calls."""
        future: Future[Result] = Future()
        self._calls.put(_QueuedCall(work, future))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        return future

    def close(self) -> None:
        """Lets the thread end after the queued calls. This does not wait for them."""
        self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            _run_into_future(call.work, call.future)


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Python's own executor would wait at exit for a hung call."""

    def __init__(self) -> None:
        super().__init__()
        max_threads = min(32, (os.cpu_count() or 1) + 4)  # as many as Python's own executor has
        self._slots = threading.Semaphore(max_threads)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return in_thread(functools.partial(fn, *args, **kwargs), self._slots)


@functools.cache
def _event_loop(name: str) -> asyncio.AbstractEventLoop:
    """Returns the loop of that name, which the first call starts on a daemon thread.

    A loop lives as long as the process, since clients and locks stay bound to the loop that first
    used them.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> None:
        while True:
            # A task that raises one of these stops the loop, so it is started again. Nothing is
            # lost, since whoever awaits that task gets the exception as well.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop


def start(awaitable: Awaitable[Result], loop_name: str = "async") -> Future[Result]:
    """Runs a coroutine on the background loop of that name.

    Unlike `asyncio.run`, this also works in a notebook, whose own loop is already running.
    """

    async def as_coroutine() -> Result:
        return await awaitable

    with _loop_creation_lock:
        loop = _event_loop(loop_name)
    return asyncio.run_coroutine_threadsafe(as_coroutine(), loop)
