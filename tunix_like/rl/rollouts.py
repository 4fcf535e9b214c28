"""Where rollouts come from: what every source shares, and the source in which the model answers a prompt once."""

import abc
import dataclasses
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.rows import Located
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.protocol import Request, check_samples, derive_seed
from tunix_like.generate.sampler import Prompter
from tunix_like.models.snapshot import Snapshot
from tunix_like.rewards import functions
from tunix_like.rewards.manager import AbstractRewardManager, SequenceRewardManager
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.training.metrics import Tally

# Reward functions can ask for these as they do for the data's own columns.
SUPPLIED_COLUMNS = ("completion_ids", "finish_reason", "prefill")
OPENED_THOUGHT = re.compile(r"<think>\s*$")


@dataclass(frozen=True)
class Draw:
    """One call for rollouts."""

    rows: Sequence[Located]
    seeds: Sequence[int]  # one a row
    count: int  # samples for each row
    weights: Snapshot
    version: int
    tally: Tally
    greedy: bool = False


class RolloutSource(abc.ABC):
    """Makes scored graphs. Steps may be prepared on several threads, but one samples and one scores at a time."""

    supplied_columns: tuple[str, ...] = SUPPLIED_COLUMNS
    uses_reference = False  # if it does, the learner sets `reference`
    reference: Snapshot | None = None

    def attach(self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager) -> None:
        """Called once, by the learner."""
        self.cluster, self.rewards = cluster, rewards
        self.prompter = Prompter(cluster.actor, cluster.codec.using(config.chat_template_kwargs), config)
        self._sampling, self._scoring = threading.Lock(), threading.Lock()

    @abc.abstractmethod
    def _sample(self, draw: Draw, config: RolloutConfig) -> list[Graph]: ...

    def samples_per_state(self, num_generations: int) -> int:
        return num_generations

    def check(self, rows: Sequence[Located]) -> None:
        """Refuses rows that don't suit the model or the reward functions."""
        if isinstance(self.rewards, SequenceRewardManager):  # another manager may pass other arguments
            for fn in self.rewards.reward_fns:
                functions.check_columns(fn, {*self.supplied_columns, *(name for row in rows for name in row)})

    def collect(self, draw: Draw) -> list[Graph]:
        RolloutSource.check(self, draw.rows)
        config = dataclasses.replace(self.prompter.config, temperature=0.0) if draw.greedy else self.prompter.config
        with self._sampling, draw.tally.phase("rollout"):
            self.cluster.rollout_engine.update_weights(draw.weights)
            graphs = self._sample(draw, config)
        with self._scoring, draw.tally.phase("reward"):
            self._score(graphs, draw.tally)
        return graphs

    def _columns(self, step: Node) -> dict[str, Any]:
        opened = OPENED_THOUGHT.search(self.prompter.codec.decode(step.context_ids[-16:], keep_control=True))
        done = step.completion
        return {
            "completion_ids": list(done.tokens),
            "finish_reason": done.finish_reason,
            "prefill": opened[0] if opened else "",
        }

    def _score(self, graphs: Sequence[Graph], tally: Tally) -> None:
        """Adds the reward functions' scores to each step's last turn. Each host scores its share of the rows."""
        if not self.rewards.can_score:
            return
        names = [
            name
            for name in {name: None for graph in graphs for name in graph.row}
            if name not in ("prompts", "completions")
        ]
        for share, result in hosts.in_shares(graphs, lambda share: self._call_manager(share, names)):
            steps = [step for graph in share for step in graph.steps()]
            for i, (step, reward) in enumerate(zip(steps, result["rewards"].tolist(), strict=True)):
                if not np.isnan(reward):
                    step.reward = (step.reward or 0) + reward
                    step.token_rewards = result["token_rewards"][i] if result.get("token_rewards") else None
            for name, (values, reducer) in result.get("log_metrics", {}).items():
                tally.add(name, values, reducer)

    def _call_manager(self, graphs: Sequence[Graph], names: list[str]) -> dict[str, Any]:
        steps = [step for graph in graphs for step in graph.steps()]
        rows = [
            {name: graph.row.get(name) for name in names} | self._columns(step)
            for graph in graphs
            for step in graph.steps()
        ]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        result = self.rewards([step.turns[0].context for step in steps], [step.probe for step in steps], **columns)
        culprit = f"The reward manager {type(self.rewards).__name__}"
        require(isinstance(result, dict) and "rewards" in result, f"{culprit} must return a dict with 'rewards'.")
        rewards = np.asarray(result["rewards"], np.float64)
        require(
            rewards.shape == (len(steps),) and not np.isinf(rewards).any(),
            f"{culprit} must give {len(steps)} finite rewards, but gave shape {rewards.shape}, "
            f"with {np.isinf(rewards).sum()} infinite.",
        )
        return result | {"rewards": rewards}


class SingleTurn(RolloutSource):
    def attach(self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)

    def check(self, rows: Sequence[Located]) -> None:
        for row in rows:
            self.prompter.encode_row(row)
        super().check(rows)

    def _sample(self, draw: Draw, config: RolloutConfig) -> list[Graph]:
        prompts = [self.prompter.encode_row(row) for row in draw.rows]
        requests = [
            Request(ids, [derive_seed(seed, i) for i in range(draw.count)])
            for ids, seed in zip(prompts, draw.seeds, strict=True)
        ]
        samples = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))
        graphs = []
        for row, ids, seed, drawn in zip(draw.rows, prompts, draw.seeds, samples, strict=True):
            shared: dict[str, Any] = {
                "context": row["prompt"],
                "context_ids": ids,
                "version": draw.version,
                "group": seed,
                "tree": seed,
            }
            graphs.append(
                Graph(row=row, children=[Node(completion=self.prompter.complete(s), **shared) for s in drawn])
            )
        return graphs
