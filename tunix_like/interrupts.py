"""Defers SIGTERM and Ctrl-C until the run can be saved.

A signal during a weight update is only recorded, and the loop saves and stops after the step. A
signal during work that leaves the weights alone, such as a rollout or an evaluation, cuts that work
short, so that a preempted machine saves in time.
"""

import contextlib
import contextvars
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NoReturn, Self, TypeVar

from tunix_like.devices import hosts

Item = TypeVar("Item")
Result = TypeVar("Result")
SignalHandler = Callable[[int, FrameType | None], object] | int | None

# Work that is still running this long after it was interrupted is taken to be stuck.
SECONDS_TO_LEAVE = 10
HELD_SIGNALS = (
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGINT,
)

# It is set while `Interrupts.abandon_on_signal` runs its work.
_active: contextvars.ContextVar["Interrupts | None"] = contextvars.ContextVar(
    "active interrupts", default=None
)


class Interrupted(BaseException):
    """A signal cut some work short.

    It is not an `Exception`, so that `except Exception` in a reward function lets it through.
    """

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Interrupts:
    """A context manager that records signals in place of stopping the process at once.

    A second Ctrl-C is not deferred. The earlier signal handlers are put back on exit.

    Args:
        save: Saves the run. The signal handler calls it if interrupted work does not end.

    Attributes:
        received: The number of the first signal that arrived, or 0.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.received = 0
        self._save = save
        self._previous_handlers: dict[signal.Signals, SignalHandler] = {}
        self._raise_at_once = False
        # The watchdog starts when work is interrupted, and fires if that work goes on regardless.
        self._watchdog: threading.Timer | None = None
        self._watchdog_fired = False

    def __enter__(self) -> Self:
        if not _on_main_thread():
            return self
        numbers = [signal.SIGINT, signal.SIGTERM]
        # SIGHUP means that the terminal was closed. Under nohup it stays ignored.
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and not error_type:  # the signal came after the last step
            stop(self.received)

    def abandon_on_signal(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which must not change the weights.

        A single host leaves the work as soon as a signal arrives. Several hosts must all leave at
        the same place, or some would wait forever in a collective. So they leave at the start of
        the work, or where it calls `poll`.

        Raises:
            Interrupted: A signal arrived before or during the work.
        """
        context = contextvars.copy_context()
        context.run(_active.set, self)
        try:
            self._raise_at_once = not hosts.is_multi_host()
            context.run(poll)
            result = context.run(work)
        finally:
            self._raise_at_once = False
            watchdog = self._watchdog
            if watchdog:
                self._watchdog = None
                watchdog.cancel()
        if watchdog:
            # A bare `except` in the work swallowed the interruption, so its result may be made up.
            raise Interrupted(self.received)
        return result

    def leave_on_signal(self, work: Callable[[], Result]) -> Result | None:
        """Runs work that involves no other host. Returns None if a signal came before its end."""
        try:
            self._raise_at_once = True
            if self.received:
                return None
            result = work()
            return None if self.received else result
        except Interrupted:
            return None
        finally:
            self._raise_at_once = False

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._watchdog_fired:
            self._watchdog_fired = False
            self._end_stuck_work(number)
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received:
            self.received = number
        if self._raise_at_once:
            self._raise_at_once = False
            if not hosts.is_multi_host():
                self._start_watchdog()
            raise Interrupted(self.received)

    def _start_watchdog(self) -> None:
        self._watchdog = threading.Timer(SECONDS_TO_LEAVE, self._signal_again)
        self._watchdog.daemon = True
        self._watchdog.start()

    def _signal_again(self) -> None:
        """Sends the signal once more, which brings the main thread back into the handler."""
        self._watchdog_fired = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.received)

    def _end_stuck_work(self, number: int) -> None:
        """Saves and exits from the handler, since no exception leaves a loop that catches them all.

        After Ctrl-C the process is not ended, because it may be the user's notebook.
        """
        if not self._watchdog:  # the work has ended since the watchdog fired
            return
        self._save()
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        os._exit(_exit_status(number))


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delays all signal handlers until the end of the block.

    Use it where old arrays are deleted before new ones take their place. An exception from a
    handler in between would leave the model without weights.
    """
    if not _on_main_thread():
        yield
        return
    pending: list[int] = []
    try:
        with contextlib.ExitStack() as restore_handlers:
            for number in HELD_SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler):
                    restore_handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda received, frame: pending.append(received))
            yield
    finally:
        for pending_number in pending:
            signal.raise_signal(pending_number)


def poll() -> None:
    """Raises `Interrupted` if any host has had a signal. All hosts must call it together.

    It does nothing outside `Interrupts.abandon_on_signal`.
    """
    active = _active.get()
    if active is None:
        return
    number = max(hosts.gather(lambda: active.received))
    if number:
        raise Interrupted(number)


def in_shares(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
) -> list[tuple[Sequence[Item], Result]]:
    """Does what `hosts.in_shares` does, for work that may hang, such as a reward function.

    A host that gets a signal leaves its share at once, and then all hosts raise `Interrupted`.
    """
    active = _active.get()
    if active is None or not hosts.is_multi_host():
        return hosts.in_shares(items, work)
    results = hosts.in_shares(items, lambda share: active.leave_on_signal(lambda: work(share)))
    finished = [(share, result) for share, result in results if result is not None]
    if len(finished) < len(results):
        poll()
    return finished


def stop(number: int) -> NoReturn:
    """Raises the exception that ends the program as the signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(_exit_status(number))


def _exit_status(number: int) -> int:
    """Returns the status that a shell reports for a process that this signal killed."""
    return 128 + number


def _on_main_thread() -> bool:
    """Python installs and runs signal handlers on the main thread only."""
    return threading.current_thread() is threading.main_thread()
