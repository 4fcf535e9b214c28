"""Rollouts as trees of turns.

A GRPO group is a tree of depth 1, an episode is a path, and a search branches at every turn.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunix_like.generate.sampler import Completion


@dataclass(eq=False, kw_only=True)
class Node:
    """One turn of the trained model.

    Attributes:
        context: What the turn answers: a prompt, or a tree problem's own state.
        context_ids: All the tokens that the model saw before this turn.
        version: The number of steps that the sampling weights had been trained for.
        group: An id that the nodes which are compared with each other share.
        tree: An id that all nodes of one graph share. Training computes their common history once.
        response: What an environment or a target answered.
        scores: Each reward function's unweighted score, by its name.
        token_rewards: The part of `reward` that single tokens earned.
        future: The discounted mean of the children's total rewards, if that is backed up.
        previous: The turn before, if both are learned from as one sequence.
    """

    context: Any
    context_ids: list[int]
    completion: Completion
    version: int
    group: int
    tree: int
    response: Any = None
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    token_rewards: np.ndarray | None = None
    future: float = 0.0
    previous: "Node | None" = None
    children: list["Node"] = field(default_factory=list)

    @property
    def probe(self) -> str:
        """The name that trees have for `completion.text`: what the tester sent to the target."""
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
        """The number of the model's own tokens in `turns`."""
        return sum(len(turn.completion.tokens) for turn in self.turns)

    @property
    def total_reward(self) -> float | None:
        """The rewards of `turns`, plus `future`. It is None if no turn was scored."""
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) + self.future if rewards else None


@dataclass(eq=False, kw_only=True)
class Graph:
    """Everything that was sampled for one data row."""

    row: Mapping[str, Any]
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        """Yields every node, each before its descendants."""
        pending = self.children[::-1]
        while pending:
            node = pending.pop()
            yield node
            pending += node.children[::-1]

    def steps(self) -> list[Node]:
        """Returns the nodes that end a sequence to learn from.

        Those are each single answer, the last turn of each episode, and every node of a search.
        """
        nodes = list(self.walk())
        continued = {node.previous for node in nodes}
        return [node for node in nodes if node not in continued]

    def groups(self) -> list[list[Node]]:
        """Returns the steps, in sets of those that are compared with each other."""
        groups: dict[int, list[Node]] = {}
        for step in self.steps():
            groups.setdefault(step.group, []).append(step)
        return list(groups.values())
