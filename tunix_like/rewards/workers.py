"""Runs a reward function in worker processes, where it can be timed out and can't end the run."""

import base64
import collections
import contextlib
import copy
import functools
import os
import queue
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from typing import Any, Literal, Self

import cloudpickle
import numpy as np

from tunix_like import background, registry
from tunix_like.errors import UserError, require
from tunix_like.registry import is_built_in
from tunix_like.rewards import functions, results
from tunix_like.rewards.worker_process import Worker, WorkerDied, WorkerLost, WorkerTimedOut

MAX_DEFAULT_WORKERS = 16
# The built-in scorers that can take very long on some completions.
SLOW_SCORERS = ("format", "ter")

# The keyword arguments of a call that scores one completion, so each list has one value.
Request = Mapping[str, list[object]]


class Isolated:
    """A reward function that runs in worker processes, one completion a call. It is not a sandbox.

    Args:
        fn: A reward function, or a name that `scorer` takes.
        timeout: Seconds for each completion. Time spent on importing modules is not counted.
        on_failure: The score of a completion that runs out of time or kills its worker. "worst" is
            0 or the lowest score of the batch, whichever is lower, and ranks the completion last
            among its siblings. None leaves it unscored.
        workers: The number of processes. The default is one a core, up to 16.
    """

    def __init__(
        self,
        fn: functions.RewardFn | str,
        timeout: float = 10.0,
        on_failure: float | Literal["worst"] | None = "worst",
        workers: int | None = None,
    ) -> None:
        require(workers is None or workers >= 1, f"workers must be at least 1, but is {workers}.")
        self.fn = functions.scorer(fn)
        # To a reward manager, this object looks like the function that it runs.
        self.__name__ = functions.name_of(self.fn)
        self.__signature__ = functions.signature(self.fn)
        self.options = functions.options_of(self.fn)
        check_row = functions.row_check_of(self.fn)
        if check_row is not None:
            self.check_row = check_row

        _check_timeout(timeout)
        self.timeout = timeout
        if on_failure != "worst":
            on_failure = results.as_reward(on_failure, "on_failure")
        self.on_failure = on_failure

        packed_fn = _pack(
            self.fn,
            description=f"The reward {self.__name__}",
            remedy="Make such an object inside the function.",
        )
        self._setup = {"kind": "function", "fn": packed_fn, "paths": list(map(str, sys.path))}
        if workers is None:
            workers = min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
        # Last in, first out, so that a small batch reuses the workers that have already started.
        self._idle_workers: queue.LifoQueue[Worker] = queue.LifoQueue()
        for _ in range(workers):
            self._idle_workers.put(self._new_worker())

    def _new_worker(self) -> Worker:
        return Worker(sys.executable, self._setup)

    def with_timeout(self, seconds: float) -> Self:
        """Returns the same function on the same workers, with another time limit."""
        _check_timeout(seconds)
        changed = copy.copy(self)
        changed.timeout = seconds
        return changed

    def __call__(self, **columns: Sequence[object]) -> list[Any]:
        """Returns each completion's score, with `on_failure` in place of any that was lost."""
        requests = []
        for values in zip(*columns.values(), strict=True):
            requests.append({name: [value] for name, value in zip(columns, values, strict=True)})
        outcomes = self._score_all(requests)

        failures = results.Failures(rank_last=self.on_failure == "worst")
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, WorkerTimedOut):
                failures.timed_out.append(index)
            elif isinstance(outcome, WorkerDied):
                failures.crashed.append(index)

        if failures.indices:
            first_failure = outcomes[failures.indices[0]]
            message = f"{self.__name__} timed out or died on a completion. {first_failure}"
            warnings.warn(message, stacklevel=1)
            stand_in = _lowest_score(outcomes) if failures.rank_last else self.on_failure
            for index in failures.indices:
                outcomes[index] = stand_in
        return results.ScoresWithFailures(outcomes, failures)

    def _score_all(self, requests: Sequence[Request]) -> list[object]:
        """Returns the score of each request, or the `WorkerLost` that it ended in."""
        outcomes: list[object] = [None] * len(requests)
        waiting = collections.deque(range(len(requests)))

        def score_waiting_requests(worker: Worker) -> None:
            while True:
                try:
                    index = waiting.popleft()
                except IndexError:
                    return
                outcomes[index] = self._score(worker, requests[index])

        # Wait for one worker, since other callers may hold them all. Then take any that are idle.
        workers = [self._idle_workers.get()]
        try:
            with contextlib.suppress(queue.Empty):
                while len(workers) < len(requests):
                    workers.append(self._idle_workers.get_nowait())
            futures = [
                background.in_thread(functools.partial(score_waiting_requests, worker))
                for worker in workers
            ]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            # A signal, or an error on one completion, does not wait for the other completions.
            waiting.clear()
            for worker in workers:
                worker.retire()
            workers = [self._new_worker() for _ in workers]
            raise
        finally:
            for worker in workers:
                self._idle_workers.put(worker)
        return outcomes

    def _score(self, worker: Worker, request: Request) -> object:
        """Returns the score of one completion, or the `WorkerLost` that it ended in."""
        packed_request = _pack(
            request,
            description=f"One of its columns ({', '.join(request)})",
            remedy="Take only the others, by name.",
        )
        try:
            scores = worker.ask(packed_request, self.timeout)
        except WorkerLost as error:
            return error
        require(
            isinstance(scores, list) and len(scores) == 1,
            f"For one completion it returned {scores!r:.80}.",
        )
        return scores[0]


def _pack(value: object, description: str, remedy: str) -> str:
    """Pickles a value into a text for a worker. The other arguments are for the error message."""
    try:
        return base64.b64encode(cloudpickle.dumps(value)).decode()
    except Exception as error:
        raise UserError(
            f"{description} can't be sent to a worker process: {error}. {remedy}"
        ) from error


def _check_timeout(seconds: float) -> None:
    require(
        0 < seconds <= threading.TIMEOUT_MAX,
        f"The timeout must be above 0 and finite, but is {seconds}.",
    )


def _lowest_score(outcomes: Sequence[object]) -> float:
    """Returns the lowest of 0 and the finished scores. Rewards for tokens count as their sum."""
    totals = [0.0]
    for outcome in outcomes:
        values = outcome if isinstance(outcome, list) else [outcome]
        numbers = [results.as_number(value) for value in values]
        totals.append(sum(number for number in numbers if number is not None))
    return float(np.nanmin(totals))


def with_timeout(fn: functions.RewardFn, seconds: float) -> functions.RewardFn:
    """Gives a reward function `seconds` for each completion, by running it in worker processes.

    Built-in scorers that are quick on any text, and those that run a model, are left as they are.
    """
    if isinstance(fn, Isolated):
        return fn.with_timeout(seconds)
    _check_timeout(seconds)
    return Isolated(fn, seconds) if _may_hang(fn) else fn


def _may_hang(fn: functions.RewardFn) -> bool:
    """Returns whether a function is the user's own, or one of the `SLOW_SCORERS`."""
    if isinstance(fn, functools.partial):
        fn = fn.func
    if any(fn is registry.scorers[name] for name in SLOW_SCORERS):
        return True
    # An object of a user's subclass of a built-in scorer, such as a reward model, counts as ours.
    has_built_in_base = any(is_built_in(base) for base in type(fn).__mro__)
    return not (is_built_in(fn) or has_built_in_base)
