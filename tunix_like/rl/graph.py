"""Rollouts as trees: a GRPO group has depth 1, an episode is a path, and a search branches at every turn."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunix_like.generate.sampler import Completion


@dataclass(eq=False, kw_only=True)
class Node:
    """One turn of the trained model."""

    context: Any  # what the turn answers: a prompt, or a tree problem's own state
    context_ids: list[int]  # all that the model saw before this turn
    completion: Completion
    version: int  # the number of steps that the sampling weights had been trained for
    group: int  # shared by the steps that are compared with each other
    tree: int  # shared by all nodes of one graph, whose common history training computes once
    response: Any = None  # what an environment or a target answered
    reward: float | None = None
    token_rewards: np.ndarray | None = None  # the part of `reward` that single tokens earned
    future: float = 0.0  # the discounted worth of the children, where that is backed up
    previous: "Node | None" = None  # the turn before, if both are learned from as one sequence
    children: list["Node"] = field(default_factory=list)

    @property
    def probe(self) -> str:
        """The model's text."""
        return self.completion.text

    @property
    def turns(self) -> list["Node"]:
        """The turns of the sequence that ends with this one."""
        turns = [self]
        while turns[-1].previous:
            turns.append(turns[-1].previous)
        return turns[::-1]

    @property
    def length(self) -> int:
        """The model's own tokens in `turns`."""
        return sum(len(turn.completion.tokens) for turn in self.turns)

    @property
    def total_reward(self) -> float | None:
        """Of `turns`, and of what follows. None if nothing was scored."""
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) + self.future if rewards else None


@dataclass(eq=False, kw_only=True)
class Graph:
    """Everything that was sampled for one data row."""

    row: Mapping[str, Any]
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        """Every node, each before its descendants."""
        pending = self.children[::-1]
        while pending:
            yield (node := pending.pop())
            pending += node.children[::-1]

    def steps(self) -> list[Node]:
        """The nodes that end a sequence: the last turn of each episode, and every node of a search."""
        nodes = list(self.walk())
        continued = {node.previous for node in nodes}
        return [node for node in nodes if node not in continued]

    def groups(self) -> list[list[Node]]:
        """The steps, in sets of those that are compared with each other."""
        groups: dict[int, list[Node]] = {}
        for step in self.steps():
            groups.setdefault(step.group, []).append(step)
        return list(groups.values())
