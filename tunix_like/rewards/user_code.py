"""The one way in which users' functions are called: on copies of their arguments, and with every failure named."""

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

Value = TypeVar("Value")

IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, complex, range, object, type(None)})
# An object with one of these methods stands for something outside the data, such as a client, a file or a lock.
SIGNS_OF_A_RESOURCE = ("__enter__", "__aenter__", "__del__")
# The loop of users' coroutines counts as blocked once a call has been unable to start for its timeout, and this long.
LEAST_SECONDS_BLOCKED = 10.0


class UserCodeError(UserError):
    """A user's function failed. The message names the function, and `__cause__` is what it raised."""


def is_built_in(thing: Any) -> bool:
    """Whether this package defines the function, the class, or the class of the object."""
    if isinstance(thing, functools.partial):
        return is_built_in(thing.func)
    if inspect.isroutine(
        thing
    ):  # not its `__module__`, which `functools.wraps` takes from another function
        module = getattr(thing, "__globals__", {}).get("__name__", "")
    else:
        module = (thing if inspect.isclass(thing) else type(thing)).__module__
    return module.startswith("tunix_like.")


def qualified_name(fn: Callable[..., Any]) -> str:
    """A method is named after the class of its object, which may be a user's subclass of one of ours."""
    if isinstance(fn, functools.partial):
        return qualified_name(fn.func)
    if inspect.ismethod(fn):
        return f"{type(fn.__self__).__name__}.{fn.__name__}"
    return getattr(fn, "__name__", type(fn).__name__)


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns whatever the code inside raises, `exit()` included, into a `UserCodeError` that names `culprit`."""
    try:
        yield
    except UserCodeError:
        raise
    except BaseException as error:
        if _comes_from_a_signal(error):
            raise
        raise UserCodeError(f"{culprit} {_what_happened(error)}") from error


def _comes_from_a_signal(error: BaseException) -> bool:
    """Signals reach only the main thread, as a KeyboardInterrupt or as our own exception that is no `Exception`."""
    if isinstance(error, Exception) or threading.current_thread() is not threading.main_thread():
        return False
    return isinstance(error, KeyboardInterrupt) or is_built_in(error)


def _what_happened(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called exit({'' if error.code is None else repr(error.code)})."
    kind = "an error" if isinstance(error, UserError) else type(error).__name__
    message = " ".join(str(error).split())
    return f"raised {kind}: {message}" if message else f"raised {kind}."


class AsyncCall:
    """A user's coroutine, under way. All of them share one loop, apart from ours, which they could block or cancel."""

    _latest_start: ClassVar[float] = 0.0  # of any call, as a sign that the loop is not blocked

    def __init__(self, culprit: str, awaitable: Awaitable[Any]) -> None:
        self._culprit = culprit
        self._start: float | None = None
        self._outcome = background.start(self._run(awaitable), "async user code")

    async def _run(self, awaitable: Awaitable[Any]) -> tuple[Any, UserCodeError | None]:
        """An error is returned, since asyncio would log one that was raised after the caller had left."""
        self._start = AsyncCall._latest_start = time.monotonic()
        try:
            with blaming(self._culprit):
                return await awaitable, None
        except UserCodeError as error:
            return None, error

    def result(self) -> Any:
        """Waits for the coroutine's result."""
        with blaming(self._culprit):
            result, error = self._outcome.result()
        if error:
            raise error
        return result

    async def result_within(self, timeout: float | None) -> Any:
        """Raises TimeoutError once the coroutine has run for `timeout` seconds, not counting its wait for the loop."""
        done = asyncio.wrap_future(self._outcome)
        made = time.monotonic()
        await asyncio.wait([done], timeout=timeout)
        while timeout is not None and not self._outcome.done():
            if self._start is None:
                blocked = time.monotonic() - max(AsyncCall._latest_start, made)
                require(
                    blocked < max(timeout, LEAST_SECONDS_BLOCKED),
                    f"{self._culprit} can't start, because an async function has blocked the event loop for "
                    f"{blocked:.0f} seconds. Make a function that blocks a plain one, without `async`.",
                )
            remaining = timeout if self._start is None else self._start + timeout - time.monotonic()
            if remaining <= 0:
                raise TimeoutError
            await asyncio.wait([done], timeout=remaining)
        return self.result()

    def cancel(self) -> None:
        """Does not wait, since the coroutine may ignore it."""
        self._outcome.cancel()


def call(culprit: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function on this thread, on copies of the arguments. If it is async, this waits for its result."""
    own_arguments = copied(arguments)
    with blaming(culprit):
        result = fn(*own_arguments)
    if not inspect.isawaitable(result):
        return result
    pending = AsyncCall(culprit, result)
    try:
        return pending.result()
    finally:
        pending.cancel()


async def call_async(
    culprit: str,
    fn: Callable[..., Any],
    *arguments: Any,
    timeout: float | None = None,
    thread: background.OneThread | None = None,
) -> Any:
    """Like `call`, but a plain function runs on `thread`, or on one of its own, so that it may block.

    After `timeout` seconds this raises TimeoutError. An async function is then cancelled, and a plain one is left.
    """
    own_arguments = copied(arguments)

    def begin() -> Any:
        with blaming(culprit):
            return fn(*own_arguments)

    if inspect.iscoroutinefunction(fn):
        result = begin()
        if is_built_in(fn):
            return await result
    else:
        async with asyncio.timeout(timeout):
            submit = thread.submit if thread and not is_built_in(fn) else background.in_thread
            result = await asyncio.wrap_future(submit(begin))
    if not inspect.isawaitable(result):
        return result
    pending = AsyncCall(culprit, result)
    try:
        return await pending.result_within(timeout)
    finally:
        pending.cancel()


def copied(value: Value) -> Value:
    """A deep copy, in which functions, clients, locks and whatever else can't be copied are the originals."""
    return _copied(value, {})


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` holds what has been copied so far, by the original's id, so that a cycle stays a cycle."""
    kind = type(value)
    if kind in IMMUTABLE_TYPES:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if kind is tuple:
        return tuple(_copied(item, copies) for item in value)
    if kind is dict or kind is list:
        return _with_copied_items(value, value.copy(), copies)
    if callable(value) or any(hasattr(kind, name) for name in SIGNS_OF_A_RESOURCE):
        return value
    try:
        if isinstance(value, dict | list | collections.deque):
            return _with_copied_items(value, copy.copy(value), copies)
        copies[id(value)] = copy.deepcopy(value)
    except Exception:
        copies[id(value)] = value
    return copies[id(value)]


def _with_copied_items(original: Any, shallow_copy: Any, copies: dict[int, Any]) -> Any:
    copies[id(original)] = shallow_copy
    is_mapping = isinstance(original, dict)
    if not IMMUTABLE_TYPES.issuperset(map(type, original.values() if is_mapping else original)):
        for key, item in original.items() if is_mapping else enumerate(original):
            shallow_copy[key] = _copied(item, copies)
    return shallow_copy


def well_formed(value: Any) -> Any:
    """Replaces each lone surrogate, which no tokenizer takes, in a text or in lists and dicts of texts."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [well_formed(item) for item in value]
    return value
