"""Calls users' functions safely: on copies of their arguments, and with every failure named.

In this module, `culprit` names the user's code at the start of an error message, as in "The reward
function polite".
"""

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar, TypeVar

from tunix_like import background
from tunix_like.errors import UserError, require
from tunix_like.registry import is_built_in

Value = TypeVar("Value")

IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, complex, range, object, type(None)})
# An object with one of these methods is a resource, such as a client, a file or a lock, not data.
RESOURCE_METHODS = ("__enter__", "__aenter__", "__del__")
# The event loop of users' coroutines counts as blocked once no call has been able to start for the
# waiting call's timeout, or for this long if that is longer.
LEAST_SECONDS_BLOCKED = 10.0


class UserCodeError(UserError):
    """A user's function failed. The message names it, and `__cause__` is what it raised."""


def qualified_name(fn: Callable[..., object]) -> str:
    """Returns a function's name for an error message, such as "Wordle.step" for a method.

    A method is named after the class of its object, which may be a user's subclass of one of ours.
    """
    if isinstance(fn, functools.partial):
        return qualified_name(fn.func)
    if inspect.ismethod(fn):
        return f"{type(fn.__self__).__name__}.{fn.__name__}"
    return getattr(fn, "__name__", type(fn).__name__)


@contextlib.contextmanager
def naming_failures(culprit: str) -> Iterator[None]:
    """Turns whatever the block raises, even `exit()`, into a `UserCodeError` that names `culprit`.

    Only the exception of a signal, such as Ctrl-C, passes through.
    """
    try:
        yield
    except UserCodeError:
        raise
    except BaseException as error:
        if _comes_from_a_signal(error):
            raise
        raise UserCodeError(f"{culprit} {_describe_failure(error)}") from error


def _comes_from_a_signal(error: BaseException) -> bool:
    """Returns whether a signal handler raised the error.

    Handlers run only on the main thread. They raise `KeyboardInterrupt`, or one of this package's
    exceptions that is not an `Exception`.
    """
    if isinstance(error, Exception) or threading.current_thread() is not threading.main_thread():
        return False
    return isinstance(error, KeyboardInterrupt) or is_built_in(error)


def _describe_failure(error: BaseException) -> str:
    """Returns the end of a sentence whose subject is the code that failed."""
    if isinstance(error, SystemExit):
        code = "" if error.code is None else repr(error.code)
        return f"called exit({code})."
    kind = "an error" if isinstance(error, UserError) else type(error).__name__
    message = " ".join(str(error).split())
    return f"raised {kind}: {message}" if message else f"raised {kind}."


class AsyncCall:
    """Starts a user's coroutine, and gives its result later.

    All users' coroutines share one event loop. It is not the library's own loop, whose tasks they
    could block or cancel.
    """

    # When any call last started, which shows that the loop was not blocked then.
    _latest_start_time: ClassVar[float] = 0.0

    def __init__(self, culprit: str, awaitable: Awaitable[object]) -> None:
        self.culprit = culprit
        self._start_time: float | None = None  # None until the loop gets to this call
        self._future = background.start(self._run(awaitable), "async user code")

    async def _run(self, awaitable: Awaitable[object]) -> tuple[object, UserCodeError | None]:
        """Returns the result and None, or None and the error.

        The error is not raised, since asyncio would log it if the caller had stopped waiting.
        """
        self._start_time = time.monotonic()
        AsyncCall._latest_start_time = self._start_time
        try:
            with naming_failures(self.culprit):
                return await awaitable, None
        except UserCodeError as error:
            return None, error

    def result(self) -> Any:
        """Waits for the coroutine, and returns its result."""
        with naming_failures(self.culprit):
            result, error = self._future.result()
        if error is not None:
            raise error
        return result

    async def result_within(self, timeout: float | None) -> Any:
        """Waits for the coroutine without blocking the caller's loop, and returns its result.

        Raises:
            TimeoutError: If it has run for `timeout` seconds. Its wait to start does not count.
            UserError: If it can't start, because another coroutine blocks the loop.
        """
        future = asyncio.wrap_future(self._future)
        waiting_since = time.monotonic()
        await asyncio.wait([future], timeout=timeout)
        while timeout is not None and not self._future.done():
            if self._start_time is None:
                self._check_loop_is_running(waiting_since, timeout)
                remaining = timeout
            else:
                remaining = self._start_time + timeout - time.monotonic()
            if remaining <= 0:
                raise TimeoutError
            await asyncio.wait([future], timeout=remaining)
        return self.result()

    def _check_loop_is_running(self, waiting_since: float, timeout: float) -> None:
        seconds_blocked = time.monotonic() - max(AsyncCall._latest_start_time, waiting_since)
        require(
            seconds_blocked < max(timeout, LEAST_SECONDS_BLOCKED),
            f"{self.culprit} can't start, because an async function has blocked the event loop for "
            f"{seconds_blocked:.0f} seconds. Make a function that blocks a plain one, without "
            "`async`.",
        )

    def cancel(self) -> None:
        """Cancels the coroutine if it still runs. This does not wait, since it may ignore that."""
        self._future.cancel()


def call(culprit: str, fn: Callable[..., object], *arguments: object) -> Any:
    """Calls a function on this thread, on copies of the arguments. An async one is waited for."""
    copied_arguments = copied(arguments)
    with naming_failures(culprit):
        result = fn(*copied_arguments)
    if not inspect.isawaitable(result):
        return result
    pending = AsyncCall(culprit, result)
    try:
        return pending.result()
    finally:
        pending.cancel()


async def call_async(
    culprit: str,
    fn: Callable[..., object],
    *arguments: object,
    timeout: float | None = None,
    thread: background.OneThread | None = None,
) -> Any:
    """Calls a function as `call` does, but without blocking the caller's event loop.

    Args:
        culprit: The function's name in an error message.
        fn: A plain or an async function.
        *arguments: The function gets copies of these.
        timeout: Seconds until `TimeoutError` is raised. An async function is then cancelled, and a
            plain one is left to finish.
        thread: The thread for a user's plain function. By default it gets a new one.
    """
    copied_arguments = copied(arguments)

    def invoke() -> Any:
        with naming_failures(culprit):
            return fn(*copied_arguments)

    if inspect.iscoroutinefunction(fn):
        result = invoke()  # this only makes the coroutine
        if is_built_in(fn):
            return await result  # our own coroutines can be trusted with the caller's loop
    else:
        submit = background.in_thread if thread is None or is_built_in(fn) else thread.submit
        async with asyncio.timeout(timeout):
            result = await asyncio.wrap_future(submit(invoke))
    if not inspect.isawaitable(result):
        return result
    pending = AsyncCall(culprit, result)
    try:
        return await pending.result_within(timeout)
    finally:
        pending.cancel()


def copied(value: Value) -> Value:
    """Returns a deep copy that keeps functions, resources and whatever can't be copied as is."""
    return _copied(value, memo={})


def _copied(value: Any, memo: dict[int, object]) -> Any:
    """Copies `value`. `memo` holds the copies so far by their originals' ids, to keep cycles."""
    value_type = type(value)
    if value_type in IMMUTABLE_TYPES:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if value_type is tuple:
        return tuple(_copied(item, memo) for item in value)
    if value_type is dict or value_type is list:
        return _with_copied_items(value, value.copy(), memo)
    if callable(value) or any(hasattr(value_type, method) for method in RESOURCE_METHODS):
        return value
    try:
        # `deepcopy` would give up on a whole container for one item that it can't copy.
        if isinstance(value, dict | list | collections.deque):
            return _with_copied_items(value, copy.copy(value), memo)
        memo[id(value)] = copy.deepcopy(value)
    except Exception:
        memo[id(value)] = value
    return memo[id(value)]


def _with_copied_items(original: Any, shallow_copy: Any, memo: dict[int, object]) -> Any:
    """Replaces the items in the shallow copy of a dict, list or deque with copies of them."""
    memo[id(original)] = shallow_copy
    is_mapping = isinstance(original, dict)
    values = original.values() if is_mapping else original
    if IMMUTABLE_TYPES.issuperset(map(type, values)):
        return shallow_copy
    keyed_items = original.items() if is_mapping else enumerate(original)
    for key, item in keyed_items:
        shallow_copy[key] = _copied(item, memo)
    return shallow_copy


def without_surrogates(value: Any) -> Any:
    """Replaces lone surrogates, which no tokenizer takes, in a text or in lists and dicts."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_surrogates(item) for item in value]
    return value
