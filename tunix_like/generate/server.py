"""Lets many coroutines share one engine. Each gets its samples as soon as they end, whatever the others are doing."""

import asyncio
import contextlib
import queue
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from tunix_like import background
from tunix_like.config.rollout import RolloutConfig
from tunix_like.generate.capacity import Demand
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, RolloutEngine, Sample, check_samples
from tunix_like.generate.scheduler import Draft

Result = TypeVar("Result")
Generate = Callable[[Request], Awaitable[Sequence[Sample]]]
Asked = tuple[Request, Future[Sequence[Sample]]]

# Requests that come within this time of each other are prefilled together.
GATHER_SECONDS = 0.003


def serve(
    engine: RolloutEngine,
    config: RolloutConfig,
    demand: Demand,
    client: Callable[[Generate], Awaitable[Result]],
) -> Result:
    """Runs `client` on the background loop, and the engine on this thread, until the client returns."""
    inbox: queue.SimpleQueue[Asked | None] = queue.SimpleQueue()

    def generate(request: Request) -> Awaitable[Sequence[Sample]]:
        inbox.put((request, answer := Future[Sequence[Sample]]()))
        answer.set_running_or_notify_cancel()
        return asyncio.wrap_future(answer)

    scheduler = engine.open(demand, config, continuing=True) if isinstance(engine, Engine) else None
    running: list[tuple[list[Draft], Future[Sequence[Sample]]]] = []
    outcome = background.start(client(generate))
    outcome.add_done_callback(lambda _: inbox.put(None))
    try:
        while not outcome.done():
            asked = _drain(inbox, wait=not running)
            if scheduler and isinstance(engine, Engine):
                running += [(scheduler.submit(request), answer) for request, answer in asked]
                engine.advance(scheduler, demand)
                for drafts, answer in running:
                    if all(draft.finish_reason for draft in drafts):
                        answer.set_result([draft.sample() for draft in drafts])
                running = [entry for entry in running if not entry[1].done()]
            elif requests := [request for request, _ in asked]:
                for (_, answer), samples in zip(
                    asked, check_samples(requests, engine.generate(requests, config)), strict=True
                ):
                    answer.set_result(samples)
        return outcome.result()
    finally:
        outcome.cancel()


def _drain(inbox: queue.SimpleQueue[Asked | None], wait: bool) -> list[Asked]:
    items = [inbox.get()] if wait else []
    with contextlib.suppress(queue.Empty):
        while True:
            items.append(inbox.get(timeout=GATHER_SECONDS if wait else 0))
    return [item for item in items if item]
