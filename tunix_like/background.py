"""One event loop on a thread of its own, for the user's async code. It works in a notebook, whose loop is busy."""

import asyncio
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """It lives as long as the process, since clients and locks stay bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async", daemon=True).start()
    return loop


def start(awaitable: Awaitable[Result]) -> concurrent.futures.Future[Result]:
    async def wait() -> Result:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _loop())


async def call(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Awaits an async function. A plain one gets a thread of its own, so that one which blocks holds up nothing."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*arguments)
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(fn(*arguments))
        except BaseException as error:  # on the loop, a SystemExit or StopIteration would stop or hang everything
            usual = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.set_exception(error if usual else RuntimeError(repr(error)))

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result
