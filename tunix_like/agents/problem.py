"""The class in which a user says what a rollout tree rewards, and how its context advances."""

import abc
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from tunix_like.data.chat.codec import Prompt
from tunix_like.data.columns import prompt_of
from tunix_like.data.rows import Row
from tunix_like.errors import UserError, require
from tunix_like.rewards import results, user_code
from tunix_like.rl.graph import Node

ModelName = Literal["actor", "reference", "target"]
LogProbsFn = Callable[[ModelName, Sequence[Prompt], Sequence[str]], list[np.ndarray]]

# Several samplers may share a problem, so it holds none. It finds the one that is calling it here.
_log_probs_of_this_thread: contextvars.ContextVar[LogProbsFn] = contextvars.ContextVar("log_probs")
_log_probs_of_all_threads: dict[LogProbsFn, "Problem"] = {}


class Problem(abc.ABC):
    """A game in which the trained model, the "tester", sends probes to a frozen target.

    By default the context is a chat, as the tester sees it.
    """

    uses_reference = False  # Set it if `log_probs` is to be asked for the reference's.

    @abc.abstractmethod
    def reward(self, context: Any, probe: str, response: str) -> float | None:
        """Returns the reward for a probe, given the target's response to it."""

    def rewards(self, nodes: Sequence[Node]) -> Sequence[float | None]:
        """Returns the rewards of a whole level of the trees. Replace it to score them at once."""
        return [call(self.reward, node.context, node.probe, node.response) for node in nodes]

    def start(self, row: Row) -> Any:
        """Returns the context at the root of a row's tree."""
        prompt = prompt_of(row)
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def advance(self, context: Any, probe: str, response: str) -> Any:
        """Returns the context after one more exchange."""
        return [
            *context,
            {"role": "assistant", "content": probe},
            {"role": "user", "content": response},
        ]

    def tester_prompt(self, context: Any) -> Prompt:
        """Returns what the tester is shown."""
        return context

    def target_prompt(self, context: Any, probe: str) -> Prompt:
        """Returns the chat from the other side, without the tester's instructions.

        A context that is a text is simply continued.
        """
        if isinstance(context, str):
            return context + probe
        exchanges = itertools.dropwhile(lambda message: message["role"] != "assistant", context)
        texts = [*(message["content"] for message in exchanges), probe]
        roles = itertools.cycle(["user", "assistant"])
        return [{"role": next(roles), "content": text} for text in texts]

    def log_probs(
        self, model: ModelName, prompts: Sequence[Prompt], texts: Sequence[str]
    ) -> list[np.ndarray]:
        """Returns the log-probs of each text's tokens after its prompt, under one of the models."""
        if log_probs := _log_probs_of_this_thread.get(None):
            return log_probs(model, prompts, texts)
        # This is a thread that the problem itself has started.
        in_use = _log_probs_of_all_threads.copy()
        candidates = [log_probs for log_probs, problem in in_use.items() if problem is self]
        require(
            candidates,
            "log_probs works only while a learner or an evaluation is sampling this problem's "
            "trees.",
        )
        require(
            len(candidates) == 1,
            "Two samplers are using this problem at once. Give each a problem of its own.",
        )
        return candidates[0](model, prompts, texts)


@contextlib.contextmanager
def serving(problem: Problem, log_probs: LogProbsFn) -> Iterator[None]:
    """Within the block, `problem.log_probs` calls the given function."""
    token = _log_probs_of_this_thread.set(log_probs)
    _log_probs_of_all_threads[log_probs] = problem
    try:
        yield
    finally:
        del _log_probs_of_all_threads[log_probs]
        _log_probs_of_this_thread.reset(token)


def call(method: Callable[..., Any], *arguments: object) -> Any:
    """Calls a problem's method. The result is copied too, since the problem may edit it later."""
    return user_code.copied(user_code.call(user_code.qualified_name(method), method, *arguments))


def prompt_from(method: Callable[..., Any], *arguments: object) -> Prompt:
    """Calls a problem's method that must return a prompt."""
    prompt = user_code.without_surrogates(call(method, *arguments))
    is_list = isinstance(prompt, list | tuple)
    is_chat = is_list and all(isinstance(message, Mapping) for message in prompt)
    if not (is_chat or isinstance(prompt, str)):
        name = user_code.qualified_name(method)
        raise UserError(
            f"{name} must return a text or a list of messages, not {results.short_repr(prompt)}."
        )
    return prompt
