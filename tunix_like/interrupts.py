"""Holds SIGTERM and Ctrl-C back until the run can be saved, and cuts short the work that a save need not wait for."""

import contextlib
import contextvars
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, TypeVar

from tunix_like.devices import hosts

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_TO_LEAVE = 10
HELD_SIGNALS = (
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGINT,
)

# Set while `Interrupts.abandon_on_signal` runs its work.
_watching: contextvars.ContextVar["Interrupts | None"] = contextvars.ContextVar(
    "watching", default=None
)


class Interrupted(BaseException):
    """A signal cut some work short. It is no `Exception`, so that a reward function's own handlers let it through."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Interrupts:
    """`received` is the first signal, or 0. A second Ctrl-C is not held back.

    Args:
        save: Saves the run from within the signal handler, if the work catches `Interrupted` and goes on.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.received = 0
        self._save = save
        self._reminder: threading.Timer | None = None
        self._is_overdue = False
        self._previous: dict[signal.Signals, Any] = {}
        self._raise_at_once = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if (
                signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
            ):  # a closed terminal, unless nohup says to ignore it
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and not failure:  # it came after the last step
            stop(self.received)

    def abandon_on_signal(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which must leave the weights alone. A signal before or during it raises `Interrupted`.

        One host leaves the work at once. Several must leave it at the same place, or the others would wait in a
        collective, so they do at its start or where it calls `poll`.
        """
        context = contextvars.copy_context()
        context.run(_watching.set, self)
        try:
            self._raise_at_once = not hosts.several()
            context.run(poll)
            result = context.run(work)
        finally:
            self._raise_at_once = False
            if reminder := self._reminder:
                self._reminder = None
                reminder.cancel()
        if reminder:  # a bare `except` caught the signal, and so may have made up a result
            raise Interrupted(self.received)
        return result

    def leave_on_signal(self, work: Callable[[], Result]) -> Result | None:
        """Runs work that involves no other host, and returns None if a signal came before its end."""
        try:
            self._raise_at_once = True
            result = None if self.received else work()
            return None if self.received else result
        except Interrupted:
            return None
        finally:
            self._raise_at_once = False

    def _note(self, number: int, _: Any) -> None:
        if self._is_overdue:
            self._is_overdue = False
            self._end_stuck_work(number)
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        if self._raise_at_once:
            self._raise_at_once = False
            if not hosts.several():
                self._reminder = threading.Timer(SECONDS_TO_LEAVE, self._remind)
                self._reminder.daemon = True
                self._reminder.start()
            raise Interrupted(self.received)

    def _remind(self) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, self.received)

    def _end_stuck_work(self, number: int) -> None:
        """No exception leaves a loop that retries on any, so the process ends here. Ctrl-C leaves that to the user."""
        if not self._reminder:  # the work has ended since the reminder was sent
            return
        self._save()
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        os._exit(128 + number)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Runs signal handlers only after the block, in which old arrays are deleted before new ones take their place."""
    if (
        threading.current_thread() is not threading.main_thread()
    ):  # no handler runs on other threads
        yield
        return
    received: list[int] = []
    try:
        with contextlib.ExitStack() as handlers:
            for number in HELD_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: received.append(number))
            yield
    finally:
        for waiting in received:
            signal.raise_signal(waiting)


def poll() -> None:
    """Within `abandon_on_signal`, raises `Interrupted` if any host has had a signal. All hosts call it together."""
    watching = _watching.get()
    if watching is None:
        return
    if number := max(hosts.gather(lambda: watching.received)):
        raise Interrupted(number)


def in_shares(
    items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
) -> list[tuple[Sequence[Item], Result]]:
    """As `hosts.in_shares`, for work that may hang. Once a host has left its share on a signal, all are interrupted."""
    watching = _watching.get()
    if watching is None or not hosts.several():
        return hosts.in_shares(items, work)
    results = hosts.in_shares(items, lambda share: watching.leave_on_signal(lambda: work(share)))
    finished = [(share, result) for share, result in results if result is not None]
    if len(finished) < len(results):
        poll()
    return finished


def stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
