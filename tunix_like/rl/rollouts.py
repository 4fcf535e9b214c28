"""Samples completions for data rows, and scores them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.rows import Located
from tunix_like.errors import require
from tunix_like.generate.protocol import Request, Sample, derive_seed
from tunix_like.generate.sampler import Prompter
from tunix_like.rewards import functions
from tunix_like.rewards.manager import AbstractRewardManager, SequenceRewardManager
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.training.metrics import Tally

# Reward functions can ask for these as they do for the data's own columns.
SUPPLIED_COLUMNS = ("completion_ids", "finish_reason")


class SingleTurn:
    """Rollouts in which the model answers each row's `prompt` once."""

    def __init__(self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager) -> None:
        self.cluster, self.rewards = cluster, rewards
        self.prompter = Prompter(cluster.actor, cluster.codec.using(config.chat_template_kwargs), config)

    def check(self, rows: Sequence[Located]) -> list[list[int]]:
        """The ids of each prompt, once it is known that the rows suit the model and the reward functions."""
        prompts = [self.prompter.encode_row(row) for row in rows]
        if isinstance(self.rewards, SequenceRewardManager):  # another manager may pass other arguments
            for fn in self.rewards.reward_fns:
                functions.check_columns(fn, {*SUPPLIED_COLUMNS, *(name for row in rows for name in row)})
        return prompts

    def sample(
        self, rows: Sequence[Located], count: int, seeds: Sequence[int], version: int, **overrides: Any
    ) -> list[Graph]:
        """`count` completions for each row. `seeds` has one a row; `overrides` are fields of the rollout config."""
        prompts = self.check(rows)
        requests = [
            Request(ids, [derive_seed(seed, i) for i in range(count)]) for ids, seed in zip(prompts, seeds, strict=True)
        ]
        samples = self.cluster.rollout_engine.generate(requests, dataclasses.replace(self.prompter.config, **overrides))
        _check_samples(samples, len(rows), count)
        return [
            Graph(
                row=row,
                prompt=row["prompt"],
                children=[
                    Node(context_ids=ids, completion=self.prompter.complete(sample), version=version, group=seed)
                    for sample in drawn
                ],
            )
            for row, ids, seed, drawn in zip(rows, prompts, seeds, samples, strict=True)
        ]

    def score(self, graphs: Sequence[Graph], tally: Tally) -> None:
        """Sets each node's reward."""
        pairs = [(graph, node) for graph in graphs for node in graph.children]
        names = {name: None for graph in graphs for name in graph.row if name not in ("prompts", "completions")}
        columns = {name: [graph.row.get(name) for graph, _ in pairs] for name in names}
        columns["completion_ids"] = [list(node.completion.tokens) for _, node in pairs]
        columns["finish_reason"] = [node.completion.finish_reason for _, node in pairs]
        result = self.rewards(
            [graph.prompt for graph, _ in pairs], [node.completion.text for _, node in pairs], **columns
        )
        rewards = np.asarray(result["rewards"], np.float64)
        require(
            rewards.shape == (len(pairs),) and not np.isinf(rewards).any(),
            f"The reward manager {type(self.rewards).__name__} must give {len(pairs)} finite rewards, "
            f"but gave shape {rewards.shape}, with {np.isinf(rewards).sum()} infinite.",
        )
        for (_, node), reward in zip(pairs, rewards.tolist(), strict=True):
            node.reward = None if np.isnan(reward) else reward
        for name, (values, reducer) in result.get("log_metrics", {}).items():
            tally.add(name, values, reducer)


def _check_samples(samples: Sequence[Sequence[Sample]], rows: int, count: int) -> None:
    require(
        [len(drawn) for drawn in samples] == [count] * rows
        and all(len(s.tokens) == len(s.log_probs) for drawn in samples for s in drawn),
        f"The rollout engine must return {count} samples for each of {rows} requests, with a log-prob for each token.",
    )


def describe(graphs: Sequence[Graph], tally: Tally) -> None:
    """Adds the rewards and lengths of some rollouts to `tally`."""
    for graph in graphs:
        nodes = list(graph.walk())
        rewards = [node.reward for node in nodes if node.reward is not None]
        lengths = [len(node.completion.tokens) for node in nodes]
        tally.add("reward", rewards)
        tally.add("reward_std", rewards, np.std)
        tally.add("unscored", len(nodes) - len(rewards), np.sum)
        tally.add("completion_length", lengths)
        tally.add("completion_length_max", lengths, np.max)
        tally.add("prompt_length", [len(node.context_ids) for node in graph.children[:1]])
        tally.add("truncated_share", [node.completion.finish_reason == "length" for node in nodes])
        tally.add("tokens", lengths, np.sum)
        if len(nodes) > 1:
            tally.add("equal_reward_share", len(set(rewards)) <= 1)


def records(graph: Graph) -> list[dict[str, Any]]:
    """A graph's nodes, as lines for samples.jsonl."""
    return [
        {
            "prompt": graph.prompt,
            "completion": node.completion.text,
            "reward": node.reward,
            "finish_reason": node.completion.finish_reason,
        }
        for node in graph.walk()
    ]
