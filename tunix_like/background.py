"""One event loop on a thread of its own, for the user's async code. It works in a notebook, whose loop is busy."""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Awaitable
from typing import TypeVar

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
