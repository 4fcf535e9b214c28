"""Multi-turn episodes with an environment."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunix_like import background
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat import Message
from tunix_like.data.messages import conversation
from tunix_like.data.rows import Located, Row, blaming
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.generate.protocol import Request, Sample, derive_seed
from tunix_like.generate.server import Generate, serve
from tunix_like.rewards.functions import as_reward
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import SUPPLIED_COLUMNS, Draw, RolloutSource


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
        self, make_environment: Callable[[], Environment], max_turns: int = 8, max_total_tokens: int = 4096
    ) -> None:
        require(
            max_turns >= 1 and max_total_tokens >= 2, "max_turns must be at least 1, and max_total_tokens at least 2."
        )
        require(not hosts.several(), "Episodes run on one host only.")
        self.make_environment, self.max_turns, self.max_total_tokens = make_environment, max_turns, max_total_tokens

    @property
    def _limit(self) -> int:
        return min(self.max_total_tokens, self.prompter.spec.max_positions)

    def _columns(self, step: Node) -> dict[str, Any]:
        said = [[{"role": "assistant", "content": turn.probe}, *turn.response] for turn in step.turns]
        return super()._columns(step) | {
            "transcript": [*step.turns[0].context, *(one for turn in said for one in turn)]
        }

    def _sample(self, draw: Draw, config: RolloutConfig) -> list[Graph]:
        async def everything(generate: Generate) -> list[Graph]:
            return await _together(
                [self._group(row, seed, draw, generate) for row, seed in zip(draw.rows, draw.seeds, strict=True)]
            )

        # Each episode has a row of the cache, which it extends from turn to turn.
        demand = [(self._limit, 1)] * (len(draw.rows) * draw.count)
        return serve(self.cluster.rollout_engine, config, demand, everything)

    async def _group(self, row: Located, seed: int, draw: Draw, generate: Generate) -> Graph:
        with blaming(row.where):
            firsts = await _together([self._episode(row, seed, i, draw, generate) for i in range(draw.count)])
        return Graph(row=row, children=firsts)

    async def _episode(self, row: Located, seed: int, index: int, draw: Draw, generate: Generate) -> Node:
        codec, environment = self.prompter.codec, await _calling(self.make_environment)
        history = _messages(await _calling(environment.reset, row))
        ids = self.prompter.encode(history, getattr(environment, "tools", None))
        require(
            len(ids) < self._limit, f"The episode opens with {len(ids)} tokens, and max_total_tokens is {self._limit}."
        )
        turns: list[Node] = []
        totals: dict[str, float] = {}
        while True:
            (sample,) = await generate(Request(ids, [derive_seed(seed, index, len(turns))]))
            completion = self.prompter.complete(_within(sample, self._limit - len(ids)))
            reply = await _calling(
                environment.step, codec.decode(self.prompter.without_end(completion.tokens), keep_control=True)
            )
            require(isinstance(reply, Reply), f"An environment's step must return a Reply, not {reply!r:.80}.")
            node = Node(
                context=history, context_ids=ids, completion=completion, version=draw.version, group=seed, tree=seed
            )
            node.response, node.reward = _messages(reply.messages), as_reward(reply.reward, "The environment")
            if turns:
                node.previous, turns[-1].children = turns[-1], [node]
            turns.append(node)
            totals |= {name: totals.get(name, 0) + value for name, value in reply.metrics.items()}
            if reply.done or len(turns) == self.max_turns:
                break
            require(node.response, "An environment that is not done must reply with a message.")
            history = [*history, {"role": "assistant", "content": completion.text}, *node.response]
            ids = [*ids, *completion.tokens, *codec.encode_reply(completion.tokens, node.response)]
            if len(ids) >= self._limit:
                break
        draw.tally.add_all({"turns": len(turns), "unfinished_share": not reply.done, **totals})
        return turns[0]


def _within(sample: Sample, room: int) -> Sample:
    if len(sample.tokens) <= room:
        return sample
    return dataclasses.replace(
        sample, tokens=sample.tokens[:room], log_probs=sample.log_probs[:room], finish_reason="length"
    )


def _messages(given: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else conversation(given, "messages")


async def _calling(fn: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return await background.call(fn, *arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{getattr(fn, '__qualname__', 'The environment')} raised {type(error).__name__}: {error}"
        ) from error


async def _together(coroutines: list[Any]) -> list[Any]:
    """If one fails, the rest are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
