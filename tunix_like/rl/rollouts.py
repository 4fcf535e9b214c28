"""Where rollouts come from: what every source shares, and the source in which the model answers a prompt once."""

import abc
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat import ChatCodec
from tunix_like.data.rows import Located
from tunix_like.devices import hosts, simulation
from tunix_like.errors import require
from tunix_like.generate.protocol import Request, Sample, check_samples, derive_seed
from tunix_like.generate.sampler import Completion, Prompter
from tunix_like.models.snapshot import Snapshot
from tunix_like.rewards import functions
from tunix_like.rewards.manager import AbstractRewardManager, SequenceRewardManager
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.training.metrics import Tally
from tunix_like.training.reward_model import RewardModel

# Reward functions can ask for these as they do for the data's own columns.
SUPPLIED_COLUMNS = ("completion_ids", "finish_reason", "prefill")
OPENED_THOUGHT = re.compile(r"<think>\s*$")


@functools.lru_cache(maxsize=1)  # a prompt's samples come one after another
def _opened_thought(codec: ChatCodec, last_ids: tuple[int, ...]) -> str:
    opened = OPENED_THOUGHT.search(codec.decode(last_ids, keep_control=True))
    return opened[0] if opened else ""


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
    # A source that can may call this with the samples, before it decodes and scores them.
    on_sampled: Callable[[Sequence[Request], Sequence[Sequence[Sample]]], None] = lambda requests, samples: None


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

    def preview(self, rows: Sequence[Located], seeds: Sequence[int], count: int) -> None:
        """Is told of this host's share of a coming draw, on another thread, during the update before it."""
        return None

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
        done = step.completion
        return {
            "completion_ids": list(done.tokens),
            "finish_reason": done.finish_reason,
            "prefill": _opened_thought(self.prompter.codec, tuple(step.context_ids[-16:])),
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
        prompts, completions = [step.turns[0].context for step in steps], [step.probe for step in steps]
        if simulation.current():
            return self._make_up_rewards(prompts, completions)
        result = self.rewards(prompts, completions, **columns)
        culprit = f"The reward manager {type(self.rewards).__name__}"
        require(isinstance(result, dict) and "rewards" in result, f"{culprit} must return a dict with 'rewards'.")
        rewards = np.asarray(result["rewards"], np.float64)
        require(
            rewards.shape == (len(steps),) and not np.isinf(rewards).any(),
            f"{culprit} must give {len(steps)} finite rewards, but gave shape {rewards.shape}, "
            f"with {np.isinf(rewards).sum()} infinite.",
        )
        return result | {"rewards": rewards}

    def _make_up_rewards(self, prompts: list[Any], completions: list[str]) -> dict[str, Any]:
        """A dry run's completions are noise, so the user's functions are not called. A reward model takes memory."""
        for fn in self.rewards.reward_fns:
            if isinstance(fn, RewardModel):
                fn(prompts, completions)
        return {"rewards": np.random.default_rng(0).random(len(completions))}


class SingleTurn(RolloutSource):
    _latest_requests: tuple[Any, list[Request]] = (None, [])  # with what they were made from

    def attach(self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)

    def check(self, rows: Sequence[Located]) -> None:
        self.prompter.encode_rows(rows)
        super().check(rows)

    def preview(self, rows: Sequence[Located], seeds: Sequence[int], count: int) -> None:
        self._requests(rows, seeds, count)

    def _requests(self, rows: Sequence[Located], seeds: Sequence[int], count: int) -> list[Request]:
        """The result is kept, so that a draw finds what its preview made."""
        inputs = [(row.get("prompt"), row.get("tools")) for row in rows], seeds, count
        made_from, requests = self._latest_requests
        if made_from != inputs:
            sample_seeds = [[derive_seed(seed, sample) for sample in range(count)] for seed in seeds]
            requests = list(map(Request, self.prompter.encode_rows(rows), sample_seeds))
            self._latest_requests = inputs, requests
        return requests

    def _sample(self, draw: Draw, config: RolloutConfig) -> list[Graph]:
        """Each host encodes its share of the prompts, and decodes its share of the samples."""

        def requests_for(indices: Sequence[int]) -> list[Request]:
            return self._requests([draw.rows[i] for i in indices], [draw.seeds[i] for i in indices], draw.count)

        requests = hosts.map_batches(requests_for, range(len(draw.rows)))
        groups = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))
        draw.on_sampled(requests, groups)
        texts = iter(hosts.map_batches(self.prompter.texts, [sample for group in groups for sample in group]))
        graphs = []
        for row, request, seed, group in zip(draw.rows, requests, draw.seeds, groups, strict=True):
            shared: dict[str, Any] = {
                "context": row["prompt"],
                "context_ids": request.prompt,
                "version": draw.version,
                "group": seed,
                "tree": seed,
            }
            children = [Node(completion=Completion.of(sample, next(texts)), **shared) for sample in group]
            graphs.append(Graph(row=row, children=children))
        return graphs
