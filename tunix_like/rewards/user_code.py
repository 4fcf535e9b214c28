"""The one way in which users' functions are called: on copies of their arguments, and with every failure named."""

import asyncio
import collections
import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from tunix_like import background
from tunix_like.errors import UserError

Value = TypeVar("Value")

IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, complex, range, object, type(None)})
# What has one of these stands for something outside the data: a function, a model, a client, a file or a lock.
SIGNS_OF_A_RESOURCE = ("__call__", "__enter__", "__aenter__", "__del__", "close", "aclose")


class UserCodeError(UserError):
    """A user's function failed. The message names the function, and `__cause__` is what it raised."""


def is_built_in(thing: Any) -> bool:
    """Whether this package defines the function, the class, or the class of the object."""
    if isinstance(thing, functools.partial):
        return is_built_in(thing.func)
    if inspect.isroutine(thing):  # not its `__module__`, which `functools.wraps` takes from another function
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


def call(culprit: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function on this thread, on copies of the arguments. If it is async, this waits for its result."""
    own_arguments = copied(arguments)
    with blaming(culprit):
        result = fn(*own_arguments)
        if not inspect.isawaitable(result):
            return result
        pending = background.start(finish(culprit, result))
        try:
            return pending.result()
        finally:
            pending.cancel()


async def call_async(culprit: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Like `call`, for the background loop. A plain function gets a thread of its own, so that it may block."""
    own_arguments = copied(arguments)

    def begin() -> Any:
        with blaming(culprit):
            return fn(*own_arguments)

    if inspect.iscoroutinefunction(fn):
        result = begin()
    else:
        result = await asyncio.wrap_future(background.in_thread(begin))
    return await finish(culprit, result) if inspect.isawaitable(result) else result


async def finish(culprit: str, awaitable: Awaitable[Value]) -> Value:
    """Awaits a user's coroutine in a task of its own.

    That tells a CancelledError of the user's from the caller's, and lets the caller leave a coroutine that ignores one.
    """

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except BaseException as error:
            return None, error

    task = asyncio.create_task(outcome())
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
    with blaming(culprit):
        result, error = task.result()
        if error is not None:
            raise error
    return result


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
    if any(hasattr(kind, name) for name in SIGNS_OF_A_RESOURCE):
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
