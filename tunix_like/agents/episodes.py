"""Multi-turn episodes with an environment."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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


@dataclass(kw_only=True)
class Reply:
    """What an environment gives back for a turn. `messages` are the user's or a tool's; a string is the user's."""

    messages: Sequence[Message] | str = ()
    reward: float | None = None
    done: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)  # each is summed over an episode


class Environment(Protocol):
    """One episode's world. Either method may be async. An attribute `tools`, if there is one, holds schemas."""

    def reset(self, row: Row) -> Sequence[Message] | str | Awaitable[Sequence[Message] | str]:
        """The messages that the episode opens with."""

    def step(self, text: str) -> Reply | Awaitable[Reply]:
        """Takes the model's turn: its text with any control tokens, but without the one that ends it."""


class Episodes(RolloutSource):
    """Runs `num_generations` episodes for each row, all at once. An episode is learned from as one sequence.

    Its reward is the sum of the environment's and of the reward functions', which see the last turn as the completion
    and the whole conversation as `transcript`.

    Args:
        make_environment: Called once for each episode. A class will do.
        max_turns: Of the model.
        max_total_tokens: Of the whole sequence. A turn that passes it is cut there.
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
        require(not hosts.several(), "Episodes run on one host only.")
        self.make_environment, self.max_turns, self.max_total_tokens = (
            make_environment,
            max_turns,
            max_total_tokens,
        )

    def settings(self) -> dict[str, Any]:
        return {
            "make_environment": self.make_environment,
            "max_turns": self.max_turns,
            "max_total_tokens": self.max_total_tokens,
        }

    @property
    def _limit(self) -> int:
        return min(self.max_total_tokens, self.prompter.spec.max_positions)

    def _columns(self, step: Node) -> dict[str, Any]:
        said = [
            [{"role": "assistant", "content": turn.probe}, *turn.response] for turn in step.turns
        ]
        return super()._columns(step) | {
            "transcript": [*step.turns[0].context, *(one for turn in said for one in turn)]
        }

    def _sample(self, draw: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        async def everything(generate: Generate) -> list[Graph]:
            return await _together(
                [
                    self._group(row, seed, draw, generate)
                    for row, seed in zip(draw.rows, draw.seeds, strict=True)
                ]
            )

        # Each episode has a row of the cache, which it extends from turn to turn.
        demand = [(self._limit, 1)] * (len(draw.rows) * draw.count)
        return serve(self.cluster.rollout_engine, config, demand, everything)

    async def _group(
        self, row: LocatedRow, seed: int, draw: RolloutInputs, generate: Generate
    ) -> Graph:
        async def episode(index: int) -> Node:
            with contextlib.closing(OneThread()) as thread:
                return await self._episode(row, seed, index, draw, generate, thread)

        with blaming(row.where):
            firsts = await _together([episode(index) for index in range(draw.count)])
        return Graph(row=row, children=firsts)

    async def _new_environment(self, thread: OneThread) -> Any:
        environment = await _call(thread, self.make_environment)
        if not all(callable(getattr(environment, method, None)) for method in ("reset", "step")):
            raise UserError(
                f"An environment needs reset and step, but make_environment gave {results.brief(environment)}."
            )
        return environment

    def _text_for_environment(self, context_ids: Sequence[int], tokens: list[int]) -> str:
        return self.prompter.codec.decode(self.prompter.without_end(tokens), keep_control=True)

    async def _episode(
        self,
        row: LocatedRow,
        seed: int,
        index: int,
        draw: RolloutInputs,
        generate: Generate,
        thread: OneThread,
    ) -> Node:
        environment = await self._new_environment(thread)
        name = type(environment).__name__
        history = _messages(await _call(thread, environment.reset, row), f"{name}.reset")
        with user_code.blaming(f"{name}.tools"):
            tools = user_code.well_formed(getattr(environment, "tools", None))
        ids = self.prompter.encode(history, tools)
        require(
            len(ids) < self._limit,
            f"The episode opens with {len(ids)} tokens, and max_total_tokens is {self._limit}.",
        )
        turns: list[Node] = []
        metrics: dict[str, float] = {}
        while True:
            (sample,) = await generate(Request(ids, [derive_seed(seed, index, len(turns))]))
            completion = self.prompter.complete(_within(sample, self._limit - len(ids)))
            text = self._text_for_environment(ids, completion.tokens)
            reply = _checked_reply(await _call(thread, environment.step, text), f"{name}.step")
            node = Node(
                context=history,
                context_ids=ids,
                completion=completion,
                version=draw.version,
                group=seed,
                tree=seed,
                response=reply.messages,
                reward=reply.reward,
            )
            if turns:
                node.previous = turns[-1]
                turns[-1].children = [node]
            turns.append(node)
            for metric, value in reply.metrics.items():
                metrics[metric] = metrics.get(metric, 0) + value
            if reply.done or len(turns) == self.max_turns:
                break
            require(
                node.response, f"{name}.step must reply with a message, unless the episode is done."
            )
            history = [*history, {"role": "assistant", "content": completion.text}, *node.response]
            ids = [
                *ids,
                *completion.tokens,
                *self.prompter.codec.encode_reply(completion.tokens, node.response),
            ]
            if len(ids) >= self._limit:
                break
        draw.metrics_buffer.add_all(
            {"turns": len(turns), "unfinished_share": not reply.done, **metrics}
        )
        return turns[0]


def _within(sample: Sample, room: int) -> Sample:
    if len(sample.tokens) <= room:
        return sample
    return dataclasses.replace(
        sample,
        tokens=sample.tokens[:room],
        log_probs=sample.log_probs[:room],
        finish_reason="length",
    )


def _messages(given: Any, culprit: str) -> list[dict[str, Any]]:
    """The result shares nothing with what was given, which the environment may go on to edit."""
    with blaming(culprit):
        messages = (
            [{"role": "user", "content": given}]
            if isinstance(given, str)
            else conversation(given, "messages")
        )
    return user_code.well_formed(messages)


def _checked_reply(reply: Any, culprit: str) -> Reply:
    if not isinstance(reply, Reply):
        raise UserError(f"{culprit} must return a Reply, not {results.brief(reply)}.")
    with user_code.blaming(f"The `done` that {culprit} gave"):
        done = bool(reply.done)
    return Reply(
        messages=[] if reply.messages is None else _messages(reply.messages, culprit),
        reward=results.as_reward(reply.reward, culprit),
        done=done,
        metrics={} if reply.metrics is None else _checked_metrics(reply.metrics, culprit),
    )


def _checked_metrics(metrics: Any, culprit: str) -> dict[str, float]:
    """A metric whose value is None is left out."""
    if not isinstance(metrics, Mapping):
        raise UserError(f"{culprit} must give a dict as its metrics, not {results.brief(metrics)}.")
    checked = {}
    for name, value in metrics.items():
        if value is None:
            continue
        number = results.as_number(value)
        if number is None or not isinstance(name, str):
            raise UserError(
                f"{culprit} gave the metric {results.brief(name)}: {results.brief(value)}. Give a name and a number."
            )
        checked[summary.environment_metric_name(user_code.well_formed(name))] = number
    return checked


async def _call(thread: OneThread, fn: Callable[..., Any], *arguments: Any) -> Any:
    return await user_code.call_async(user_code.qualified_name(fn), fn, *arguments, thread=thread)


async def _together(coroutines: list[Any]) -> list[Any]:
    """If one fails, the rest are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
