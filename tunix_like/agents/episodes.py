"""Multi-turn rollouts, in which the model and an environment take turns."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tunix_like.background import OneThread
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import Message
from tunix_like.data.messages import conversation
from tunix_like.data.rows import LocatedRow, Row, blaming
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.generate.protocol import Request, Sample, derive_seed
from tunix_like.generate.server import Generate, serve
from tunix_like.rewards import results, user_code
from tunix_like.rl import summary
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import SUPPLIED_COLUMNS, RolloutInputs, RolloutSource

Result = TypeVar("Result")


@dataclass(kw_only=True)
class Reply:
    """What an environment gives back for one of the model's turns.

    Attributes:
        messages: What the user or a tool says next. A string is one message from the user.
        reward: The reward for this turn, or None for none.
        done: Whether the episode is over.
        metrics: Numbers to log, each of which is summed over the episode.
    """

    messages: Sequence[Message] | str = ()
    reward: float | None = None
    done: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


class Environment(Protocol):
    """What the model talks to during one episode. Either method may be async.

    An environment may also have an attribute `tools`, with JSON schemas for the chat template.
    """

    def reset(self, row: Row) -> Sequence[Message] | str | Awaitable[Sequence[Message] | str]:
        """Returns the messages that the episode opens with."""

    def step(self, text: str) -> Reply | Awaitable[Reply]:
        """Replies to the model's turn. `text` keeps its control tokens, but for the closing one."""


class _CheckedEnvironment:
    """Calls a user's environment, checks what it returns, and names it in any error.

    Its plain methods all run on the thread that made it, so they may block, and may use objects
    that belong to a thread.
    """

    def __init__(self, environment: Environment, thread: OneThread) -> None:
        has_reset = callable(getattr(environment, "reset", None))
        if not (has_reset and callable(getattr(environment, "step", None))):
            raise UserError(
                "An environment needs reset and step, "
                f"but make_environment gave {results.short_repr(environment)}."
            )
        self.name = type(environment).__name__
        self._environment = environment
        self._thread = thread

    async def reset(self, row: Row) -> list[dict[str, Any]]:
        messages = await _call_on(self._thread, self._environment.reset, row)
        return _checked_messages(messages, f"{self.name}.reset")

    async def step(self, text: str) -> Reply:
        reply = await _call_on(self._thread, self._environment.step, text)
        return _checked_reply(reply, f"{self.name}.step")

    def tool_schemas(self) -> Sequence[Mapping[str, Any]] | None:
        with user_code.naming_failures(f"{self.name}.tools"):
            return user_code.without_surrogates(getattr(self._environment, "tools", None))


class Episodes(RolloutSource):
    """Runs `num_generations` episodes for each row, all at once.

    An episode is learned from as one sequence. Its reward is the sum of the environment's rewards
    and of the reward functions'. Those see the last turn as the completion, and the whole
    conversation as `transcript`.

    Args:
        make_environment: Makes the environment of one episode. A class will do.
        max_turns: The most turns that the model takes in an episode.
        max_total_tokens: The most tokens of a whole episode. A turn that passes it is cut there.
    """

    supplied_columns = (*SUPPLIED_COLUMNS, "transcript")

    def __init__(
        self,
        make_environment: Callable[[], Environment],
        max_turns: int = 8,
        max_total_tokens: int = 4096,
    ) -> None:
        require(
            max_turns >= 1 and max_total_tokens >= 2,
            "max_turns must be at least 1, and max_total_tokens at least 2.",
        )
        require(not hosts.is_multi_host(), "Episodes run on one host only.")
        self.make_environment = make_environment
        self.max_turns = max_turns
        self.max_total_tokens = max_total_tokens

    def settings(self) -> dict[str, Any]:
        return {
            "make_environment": self.make_environment,
            "max_turns": self.max_turns,
            "max_total_tokens": self.max_total_tokens,
        }

    @property
    def _token_limit(self) -> int:
        return min(self.max_total_tokens, self.prompter.max_positions)

    def _columns(self, step: Node) -> dict[str, Any]:
        transcript = list(step.turns[0].context)
        for turn in step.turns:
            transcript.append({"role": "assistant", "content": turn.probe})
            transcript.extend(turn.response)
        return super()._columns(step) | {"transcript": transcript}

    def _text_for_environment(self, context_ids: Sequence[int], tokens: list[int]) -> str:
        """Returns the text of a turn, as the environment's `step` gets it."""
        return self.prompter.codec.decode(self.prompter.without_end(tokens), keep_control=True)

    def _sample(self, inputs: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        async def run_all_groups(generate: Generate) -> list[Graph]:
            groups = [
                self._run_group(row, seed, inputs, generate)
                for row, seed in zip(inputs.rows, inputs.seeds, strict=True)
            ]
            return await _gather_or_cancel(groups)

        # Each episode takes one sequence of the KV cache, which it extends from turn to turn.
        num_episodes = len(inputs.rows) * inputs.count
        demand = [(self._token_limit, 1)] * num_episodes
        return serve(self.cluster.rollout_engine, config, demand, run_all_groups)

    async def _run_group(
        self, row: LocatedRow, seed: int, inputs: RolloutInputs, generate: Generate
    ) -> Graph:
        """Runs all the episodes of one row side by side, each with a thread for its environment."""

        async def run_in_new_environment(index: int) -> Node:
            with contextlib.closing(OneThread()) as thread:
                users_environment = await _call_on(thread, self.make_environment)
                environment = _CheckedEnvironment(users_environment, thread)
                return await self._run_episode(environment, row, seed, index, inputs, generate)

        with blaming(row.where):
            episodes = [run_in_new_environment(index) for index in range(inputs.count)]
            first_turns = await _gather_or_cancel(episodes)
        return Graph(row=row, children=first_turns)

    async def _run_episode(
        self,
        environment: _CheckedEnvironment,
        row: LocatedRow,
        seed: int,
        index: int,
        inputs: RolloutInputs,
        generate: Generate,
    ) -> Node:
        """Runs the row's episode number `index`, and returns its first turn.

        Each later turn is the only child of the turn before it.
        """
        history = await environment.reset(row)
        context_ids = self.prompter.encode(history, environment.tool_schemas())
        require(
            len(context_ids) < self._token_limit,
            f"The episode opens with {len(context_ids)} tokens, "
            f"and max_total_tokens is {self._token_limit}.",
        )

        turns: list[Node] = []
        metrics: dict[str, float] = {}
        while len(context_ids) < self._token_limit:
            turn_seed = derive_seed(seed, index, len(turns))
            (sample,) = await generate(Request(context_ids, [turn_seed]))
            sample = _truncated(sample, self._token_limit - len(context_ids))
            completion = self.prompter.complete(sample)
            text = self._text_for_environment(context_ids, completion.tokens)
            reply = await environment.step(text)

            turn = Node(
                context=history,
                context_ids=context_ids,
                completion=completion,
                version=inputs.version,
                group=seed,
                tree=seed,
                response=reply.messages,
                reward=reply.reward,
            )
            if turns:
                turn.previous = turns[-1]
                turns[-1].children = [turn]
            turns.append(turn)
            for name, value in reply.metrics.items():
                metrics[name] = metrics.get(name, 0) + value
            if reply.done or len(turns) == self.max_turns:
                break

            require(
                turn.response,
                f"{environment.name}.step must reply with a message, unless the episode is done.",
            )
            history = [*history, {"role": "assistant", "content": completion.text}, *turn.response]
            # The ids are extended, and not encoded anew, so that training sees what was sampled.
            reply_ids = self.prompter.codec.encode_reply(completion.tokens, turn.response)
            context_ids = [*context_ids, *completion.tokens, *reply_ids]

        inputs.metrics_buffer.add_means(
            {"turns": len(turns), "unfinished_share": not reply.done, **metrics}
        )
        return turns[0]


def _truncated(sample: Sample, max_tokens: int) -> Sample:
    if len(sample.tokens) <= max_tokens:
        return sample
    return dataclasses.replace(
        sample,
        tokens=sample.tokens[:max_tokens],
        log_probs=sample.log_probs[:max_tokens],
        finish_reason="length",
    )


def _checked_messages(messages: object, culprit: str) -> list[dict[str, Any]]:
    """Returns an environment's text or messages as new messages, which it can't go on to edit."""
    if isinstance(messages, str):
        return user_code.without_surrogates([{"role": "user", "content": messages}])
    with blaming(culprit):
        checked = conversation(messages, "messages")
    return user_code.without_surrogates(checked)


def _checked_reply(reply: object, culprit: str) -> Reply:
    if not isinstance(reply, Reply):
        raise UserError(f"{culprit} must return a Reply, not {results.short_repr(reply)}.")
    with user_code.naming_failures(f"The `done` that {culprit} gave"):
        done = bool(reply.done)
    return Reply(
        messages=[] if reply.messages is None else _checked_messages(reply.messages, culprit),
        reward=results.as_reward(reply.reward, culprit),
        done=done,
        metrics={} if reply.metrics is None else _checked_metrics(reply.metrics, culprit),
    )


def _checked_metrics(metrics: object, culprit: str) -> dict[str, float]:
    """Returns an environment's metrics by their logged names, without those that are None."""
    if not isinstance(metrics, Mapping):
        raise UserError(
            f"{culprit} must give a dict as its metrics, not {results.short_repr(metrics)}."
        )
    checked = {}
    for name, value in metrics.items():
        if value is None:
            continue
        number = results.as_number(value)
        if number is None or not isinstance(name, str):
            raise UserError(
                f"{culprit} gave the metric {results.short_repr(name)}: "
                f"{results.short_repr(value)}. "
                "Give a name and a number."
            )
        logged_name = summary.environment_metric_name(user_code.without_surrogates(name))
        checked[logged_name] = number
    return checked


async def _call_on(thread: OneThread, fn: Callable[..., object], *arguments: object) -> Any:
    """Calls a user's function. If it is not async, it runs on `thread`."""
    return await user_code.call_async(user_code.qualified_name(fn), fn, *arguments, thread=thread)


async def _gather_or_cancel(coroutines: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs the coroutines side by side, and returns their results. A failure cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
