"""Rollouts as trees. A GRPO group is a root with a child for each completion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunix_like.data.chat import Prompt
from tunix_like.generate.sampler import Completion


@dataclass(eq=False, kw_only=True)
class Node:
    """One turn of the trained model."""

    context_ids: list[int]  # all that the model saw before this turn
    completion: Completion
    version: int  # the number of steps that the sampling weights had been trained for
    group: int  # shared by the nodes that were sampled from one context
    reward: float | None = None
    children: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(eq=False, kw_only=True)
class Graph:
    """Everything that was sampled for one data row."""

    row: Mapping[str, Any]
    prompt: Prompt
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        """Every node, each before its descendants."""
        for child in self.children:
            yield from child.walk()
