"""Where rollouts come from: what every source shares, and the source in which the model answers a prompt once."""

import abc
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tunix_like import background, interrupts
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.reasoning import opened_reasoning
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import hosts, simulation
from tunix_like.errors import require
from tunix_like.generate.protocol import Request, Sample, check_samples, derive_seed
from tunix_like.generate.sampler import Completion, Prompter
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.snapshot import Snapshot
from tunix_like.rewards import functions
from tunix_like.rewards.manager import (
    AbstractRewardManager,
    BatchRewards,
    SequenceRewardManager,
    call_manager,
)
from tunix_like.rl import summary
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.training.reward_model import RewardModel

# Reward functions can ask for these as they do for the data's own columns.
SUPPLIED_COLUMNS = ("completion_ids", "finish_reason", "prefill")
# The tokens at the end of a prompt that are searched for the opening of a thought.
PROMPT_TAIL_TOKENS = 32


@functools.lru_cache(maxsize=1)  # a prompt's samples come one after another
def _opened_reasoning(codec: ChatCodec, last_ids: tuple[int, ...]) -> str:
    return opened_reasoning(codec.decode(last_ids, keep_control=True))


@dataclass(frozen=True)
class RolloutInputs:
    """One call for rollouts."""

    rows: Sequence[LocatedRow]
    seeds: Sequence[int]  # one a row
    count: int  # samples for each row
    weights: Snapshot
    version: int
    metrics_buffer: MetricsBuffer
    greedy: bool = False
    # A source that can may call this with the samples, before it decodes and scores them.
    on_sampled: Callable[[Sequence[Request], Sequence[Sequence[Sample]]], None] = (
        lambda requests, samples: None
    )


class RolloutSource(abc.ABC):
    """Makes scored graphs. Steps may be prepared on several threads, but one samples and one scores at a time."""

    supplied_columns: tuple[str, ...] = SUPPLIED_COLUMNS
    uses_reference = False  # if it does, the learner sets `reference`
    reference: Snapshot | None = None

    def attached(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> Self:
        """Returns a copy that samples from this cluster, so that one source can serve many learners and evaluations."""
        source = copy.copy(self)
        source.attach(cluster, config, rewards)
        return source

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        """Sets up the copy that `attached` has made. A subclass makes here whatever its copies must not share."""
        self.cluster, self.rewards = cluster, rewards
        self.prompter = Prompter(
            cluster.actor, cluster.codec.using(config.chat_template_kwargs), config
        )
        self._sampling, self._scoring = threading.Lock(), threading.Lock()

    @property
    def is_busy(self) -> bool:
        """Whether a thread is sampling or scoring with this source."""
        return self._sampling.locked() or self._scoring.locked()

    @abc.abstractmethod
    def _sample(self, draw: RolloutInputs, config: RolloutConfig) -> list[Graph]: ...

    def samples_per_state(self, num_generations: int) -> int:
        return num_generations

    def settings(self) -> dict[str, Any]:
        """Each setting that changes what is learned. Users' functions and classes are given as they are."""
        return {}

    def check(self, rows: Sequence[LocatedRow]) -> None:
        """Refuses, before they are used, rows that don't suit the model or the reward functions."""
        self._check_columns(rows)
        for fn in self._known_reward_fns:
            functions.check_rows(fn, rows)

    def _check_columns(self, rows: Sequence[LocatedRow]) -> None:
        columns = {*self.supplied_columns, *(name for row in rows for name in row)}
        for fn in self._known_reward_fns:
            functions.check_columns(fn, columns)

    @property
    def _known_reward_fns(self) -> list[functions.RewardFn]:
        """The functions that are known to get the rows' columns. Another manager may pass other arguments."""
        return self.rewards.reward_fns if isinstance(self.rewards, SequenceRewardManager) else []

    def preview(self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int) -> None:
        """Is told of this host's share of a coming draw, on another thread, during the update before it."""
        return None

    def collect(self, draw: RolloutInputs) -> list[Graph]:
        self._check_columns(draw.rows)
        config = (
            dataclasses.replace(self.prompter.config, temperature=0.0)
            if draw.greedy
            else self.prompter.config
        )
        with self._sampling, draw.metrics_buffer.phase("rollout"):
            background.raise_if_stopped()
            self.cluster.rollout_engine.update_weights(draw.weights)
            graphs = self._sample(draw, config)
        with self._scoring, draw.metrics_buffer.phase("reward"):
            background.raise_if_stopped()
            self._score(graphs, draw.metrics_buffer)
        return graphs

    def _prefill(self, context_ids: Sequence[int]) -> str:
        """The opening of a thought that the prompt ends in, or an empty text."""
        return _opened_reasoning(self.prompter.codec, tuple(context_ids[-PROMPT_TAIL_TOKENS:]))

    def _columns(self, step: Node) -> dict[str, Any]:
        return {
            "completion_ids": step.completion.tokens,
            "finish_reason": step.completion.finish_reason,
            "prefill": self._prefill(step.context_ids),
        }

    def _score(self, graphs: Sequence[Graph], metrics_buffer: MetricsBuffer) -> None:
        """Adds the reward functions' scores to each step's last turn."""
        if not self.rewards.can_score:
            return
        for share, result in self._scores_by_share(graphs):
            steps = [step for graph in share for step in graph.steps()]
            for step, reward, token_rewards in zip(
                steps, result.rewards, result.token_rewards, strict=True
            ):
                if reward is not None:
                    step.reward = (step.reward or 0) + reward
                    step.token_rewards = token_rewards
            if result.rank_last:
                _rank_last({steps[i] for i in result.rank_last}, share)
            for name, (values, reducer) in result.log_metrics.items():
                metrics_buffer.add(summary.manager_metric_name(name), values, reducer)

    def _scores_by_share(
        self, graphs: Sequence[Graph]
    ) -> list[tuple[Sequence[Graph], BatchRewards]]:
        """Each host scores its share of the rows, unless a reward model needs all hosts to give it the same ones."""
        names = list(dict.fromkeys(name for graph in graphs for name in graph.row))
        if any(isinstance(fn, RewardModel) for fn in self.rewards.reward_fns):
            return [(graphs, hosts.gather(lambda: self._call_manager(graphs, names))[0])]
        return interrupts.in_shares(graphs, lambda share: self._call_manager(share, names))

    def _call_manager(self, graphs: Sequence[Graph], names: list[str]) -> BatchRewards:
        rows = [
            {name: graph.row.get(name) for name in names}
            | self._columns(step)
            | {"prompts": step.turns[0].context, "completions": step.probe}
            for graph in graphs
            for step in graph.steps()
        ]
        columns: dict[str, list[Any]] = {name: [row[name] for row in rows] for name in rows[0]}
        if simulation.current():
            return self._make_up_rewards(columns["prompts"], columns["completions"])
        return call_manager(self.rewards, columns)

    def _make_up_rewards(self, prompts: list[Any], completions: list[str]) -> BatchRewards:
        """A dry run's completions are noise, so the user's functions are not called. A reward model takes memory."""
        for fn in self.rewards.reward_fns:
            if isinstance(fn, RewardModel):
                fn(prompts, completions)
        count = len(completions)
        return BatchRewards(np.random.default_rng(0).random(count).tolist(), [None] * count)


def _rank_last(failed: set[Node], graphs: Sequence[Graph]) -> None:
    """Lowers the reward of each step whose scoring hung or crashed to that of its worst sibling, if it is higher."""
    for group in (group for graph in graphs for group in graph.groups()):
        totals = {step: total for step in group if (total := step.total_reward) is not None}
        worst = min((total for step, total in totals.items() if step not in failed), default=None)
        for step, total in totals.items():
            if step in failed and worst is not None and total > worst:
                for turn in step.turns:
                    turn.reward = turn.token_rewards = None
                step.reward = worst


class SingleTurn(RolloutSource):
    """The model answers each row's `prompt` once."""

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)
        self._latest_requests: tuple[Any, list[Request]] = (
            None,
            [],
        )  # with what they were made from

    def check(self, rows: Sequence[LocatedRow]) -> None:
        self.prompter.encode_rows(rows)
        super().check(rows)

    def preview(self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int) -> None:
        self._requests(rows, seeds, count)

    def _requests(
        self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int
    ) -> list[Request]:
        """The result is kept, so that a draw finds what its preview made."""
        inputs = [(row.get("prompt"), row.get("tools")) for row in rows], seeds, count
        made_from, requests = self._latest_requests
        if made_from != inputs:
            sample_seeds = [
                [derive_seed(seed, sample) for sample in range(count)] for seed in seeds
            ]
            requests = list(map(Request, self.prompter.encode_rows(rows), sample_seeds))
            self._latest_requests = inputs, requests
        return requests

    def _sample(self, draw: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        """Each host encodes its share of the prompts, and decodes its share of the samples."""

        def requests_for(indices: Sequence[int]) -> list[Request]:
            return self._requests(
                [draw.rows[i] for i in indices], [draw.seeds[i] for i in indices], draw.count
            )

        requests = hosts.map_batches(requests_for, range(len(draw.rows)))
        groups = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))
        draw.on_sampled(requests, groups)
        texts = iter(
            hosts.map_batches(self.prompter.texts, [sample for group in groups for sample in group])
        )
        graphs = []
        for row, request, seed, group in zip(draw.rows, requests, draw.seeds, groups, strict=True):
            shared: dict[str, Any] = {
                "context": row["prompt"],
                "context_ids": request.prompt,
                "version": draw.version,
                "group": seed,
                "tree": seed,
            }
            children = [
                Node(completion=Completion.of(sample, next(texts)), **shared) for sample in group
            ]
            graphs.append(Graph(row=row, children=children))
        return graphs
