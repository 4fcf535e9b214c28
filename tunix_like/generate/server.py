"""Lets many coroutines share one engine. Each gets its samples as soon as they have ended."""

import asyncio
import contextlib
import queue
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from tunix_like import background
from tunix_like.config.rollout import RolloutConfig
from tunix_like.generate.capacity import Demand
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, RolloutEngine, Sample, check_samples
from tunix_like.generate.slots import PendingSample

Result = TypeVar("Result")
Generate = Callable[[Request], Awaitable[Sequence[Sample]]]

# Requests that come within this time of each other are prefilled together.
GATHER_SECONDS = 0.003


class _Call(NamedTuple):
    request: Request
    answer: Future[Sequence[Sample]]


def serve(
    engine: RolloutEngine,
    config: RolloutConfig,
    demand: Demand,
    client: Callable[[Generate], Awaitable[Result]],
) -> Result:
    """Runs `client` on the background loop, and the engine on this thread, until it returns."""
    inbox: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()

    def generate(request: Request) -> Awaitable[Sequence[Sample]]:
        answer: Future[Sequence[Sample]] = Future()
        answer.set_running_or_notify_cancel()
        inbox.put(_Call(request, answer))
        return asyncio.wrap_future(answer)

    worker: _Continuous | _InBatches = _InBatches(engine, config)
    if isinstance(engine, Engine) and engine.has_scheduler:
        worker = _Continuous(engine, config, demand)
    outcome = background.start(client(generate))
    outcome.add_done_callback(lambda _: inbox.put(None))  # This ends a wait on the inbox.
    try:
        while not outcome.done():
            worker.work(_drain(inbox, wait=not worker.is_busy))
        return outcome.result()
    finally:
        outcome.cancel()


class _Continuous:
    """Adds calls to a running batch of the built-in engine."""

    def __init__(self, engine: Engine, config: RolloutConfig, demand: Demand) -> None:
        self._engine = engine
        self._demand = demand
        self._scheduler = engine.open(demand, config, continuing=True)
        self._running: dict[Future[Sequence[Sample]], list[PendingSample]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def work(self, calls: list[_Call]) -> None:
        for call in calls:
            self._running[call.answer] = self._scheduler.submit(call.request)
        self._engine.advance(self._scheduler, self._demand)
        for answer, samples in list(self._running.items()):
            if all(sample.finish_reason for sample in samples):
                del self._running[answer]
                answer.set_result([sample.result() for sample in samples])


class _InBatches:
    """Gives any other engine all waiting calls at once."""

    is_busy = False

    def __init__(self, engine: RolloutEngine, config: RolloutConfig) -> None:
        self._engine = engine
        self._config = config

    def work(self, calls: list[_Call]) -> None:
        if not calls:
            return
        requests = [call.request for call in calls]
        groups = check_samples(requests, self._engine.generate(requests, self._config))
        for call, samples in zip(calls, groups, strict=True):
            call.answer.set_result(samples)


def _drain(inbox: queue.SimpleQueue[_Call | None], wait: bool) -> list[_Call]:
    """Returns all calls in the inbox. With `wait`, it waits for one, and briefly for more."""
    items = [inbox.get()] if wait else []
    with contextlib.suppress(queue.Empty):
        while True:
            items.append(inbox.get(timeout=GATHER_SECONDS if wait else 0))
    return [item for item in items if item]
