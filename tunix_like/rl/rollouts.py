"""Rollout sources, which sample a graph for each row and score it.

`SingleTurn` is the default one. `agents` has those for episodes and trees.
"""

import abc
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tunix_like import background
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.reasoning import opened_reasoning
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.protocol import Request, Sample, check_samples, derive_seed
from tunix_like.generate.sampler import Completion, Prompter
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.language_model import LanguageModel
from tunix_like.rewards import functions
from tunix_like.rewards.manager import AbstractRewardManager, SequenceRewardManager
from tunix_like.rl import rewarding
from tunix_like.rl.cluster import RLCluster, Role
from tunix_like.rl.graph import Graph, Node

# Reward functions can ask for these as they do for the data's own columns.
SUPPLIED_COLUMNS = ("completion_ids", "finish_reason", "prefill")
# This many tokens at the end of a prompt are searched for the opening of a thought.
PROMPT_TAIL_TOKENS = 32

OnSampled = Callable[[Sequence[Request], Sequence[Sequence[Sample]]], None]


@dataclass(frozen=True)
class RolloutInputs:
    """What a source needs to make the rollouts of some rows."""

    rows: Sequence[LocatedRow]
    seeds: Sequence[int]  # There is one for each row.
    count: int  # The number of samples for each row.
    model: LanguageModel  # The actor, on the rollout mesh.
    version: int  # The number of steps that it has been trained for.
    metrics_buffer: MetricsBuffer
    greedy: bool = False
    # A source may call this with the samples, before it decodes and scores them.
    on_sampled: OnSampled | None = None


class RolloutSource(abc.ABC):
    """Makes scored graphs.

    Steps may be prepared on several threads, but only one samples and one scores at a time.
    """

    supplied_columns: tuple[str, ...] = SUPPLIED_COLUMNS
    uses_reference = False  # If a source does, the learner sets `reference`.
    reference: LanguageModel | None = None

    def attached(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> Self:
        """Returns a copy that samples from this cluster, so that a source can serve many."""
        source = copy.copy(self)
        source.attach(cluster, config, rewards)
        return source

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        """Sets up the copy that `attached` made. A subclass makes here what copies can't share."""
        self.cluster = cluster
        self.rewards = rewards
        codec = cluster.codec.with_template_kwargs(config.chat_template_kwargs)
        self.prompter = Prompter(cluster.models[Role.ACTOR], codec, config)
        self._sampling = threading.Lock()
        self._scoring = threading.Lock()

    def collect(self, inputs: RolloutInputs) -> list[Graph]:
        """Returns a scored graph for each row."""
        self._check_columns(inputs.rows)
        config = self.prompter.config
        if inputs.greedy:
            config = dataclasses.replace(config, temperature=0.0)
        metrics_buffer = inputs.metrics_buffer
        with self._sampling, metrics_buffer.phase("rollout"):
            background.raise_if_stopped()
            self.cluster.rollout_engine.update_weights(inputs.model)
            graphs = self._sample(inputs, config)
        with self._scoring, metrics_buffer.phase("reward"):
            background.raise_if_stopped()
            rewarding.add_rewards(graphs, self.rewards, self._columns, metrics_buffer)
        return graphs

    @abc.abstractmethod
    def _sample(self, inputs: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        """Returns a graph for each row, which the reward functions have not yet scored."""

    @property
    def is_busy(self) -> bool:
        """Whether a thread is sampling or scoring with this source."""
        return self._sampling.locked() or self._scoring.locked()

    def samples_per_state(self, num_generations: int) -> int:
        """Returns the number of siblings that are sampled from one context."""
        return num_generations

    def settings(self) -> dict[str, Any]:
        """Returns each setting that changes what is learned, with users' code as it is."""
        return {}

    def check(self, rows: Sequence[LocatedRow]) -> None:
        """Refuses, before they are used, rows that don't suit the model or the reward functions."""
        self._check_columns(rows)
        for fn in self._known_reward_fns:
            functions.check_rows(fn, rows)

    def prefetch(self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int) -> None:
        """Gets this host's rows of the next step, on another thread, during the current update."""
        return None

    def _check_columns(self, rows: Sequence[LocatedRow]) -> None:
        columns = {*self.supplied_columns, *(name for row in rows for name in row)}
        for fn in self._known_reward_fns:
            functions.check_columns(fn, columns)

    @property
    def _known_reward_fns(self) -> list[functions.RewardFn]:
        """The functions that surely get the rows' columns. Another manager may pass others."""
        return self.rewards.reward_fns if isinstance(self.rewards, SequenceRewardManager) else []

    def _prefill(self, context_ids: Sequence[int]) -> str:
        """Returns the opening of a thought that the prompt ends in, or an empty text."""
        return _opened_reasoning(self.prompter.codec, tuple(context_ids[-PROMPT_TAIL_TOKENS:]))

    def _columns(self, step: Node) -> dict[str, Any]:
        """Returns the values of `supplied_columns` for a step."""
        return {
            "completion_ids": step.completion.tokens,
            "finish_reason": step.completion.finish_reason,
            "prefill": self._prefill(step.context_ids),
        }


@functools.lru_cache(maxsize=1)  # A prompt's samples come one after another.
def _opened_reasoning(codec: ChatCodec, last_ids: tuple[int, ...]) -> str:
    return opened_reasoning(codec.decode(last_ids, keep_control=True))


class SingleTurn(RolloutSource):
    """The model answers each row's `prompt` once."""

    def attach(
        self, cluster: RLCluster, config: RolloutConfig, rewards: AbstractRewardManager
    ) -> None:
        require(rewards.can_score, "Give at least one reward.")
        super().attach(cluster, config, rewards)
        # The latest requests, after what they were made from.
        self._latest_requests: tuple[object, list[Request]] = (None, [])

    def check(self, rows: Sequence[LocatedRow]) -> None:
        self.prompter.encode_rows(rows)
        super().check(rows)

    def prefetch(self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int) -> None:
        self._requests(rows, seeds, count)

    def _sample(self, inputs: RolloutInputs, config: RolloutConfig) -> list[Graph]:
        """Each host encodes its share of the prompts, and decodes its share of the samples."""

        def requests_for(indices: Sequence[int]) -> list[Request]:
            rows = [inputs.rows[i] for i in indices]
            return self._requests(rows, [inputs.seeds[i] for i in indices], inputs.count)

        requests = hosts.map_batches(requests_for, range(len(inputs.rows)))
        groups = check_samples(requests, self.cluster.rollout_engine.generate(requests, config))
        if inputs.on_sampled:
            inputs.on_sampled(requests, groups)
        samples = [sample for group in groups for sample in group]
        texts = iter(hosts.map_batches(self.prompter.texts, samples))

        graphs = []
        for row, request, seed, group in zip(
            inputs.rows, requests, inputs.seeds, groups, strict=True
        ):
            prompt_ids = list(request.prompt)
            children = [
                Node(
                    context=row["prompt"],
                    context_ids=prompt_ids,
                    completion=Completion.of(sample, next(texts)),
                    version=inputs.version,
                    group=seed,
                    tree=seed,
                )
                for sample in group
            ]
            graphs.append(Graph(row=row, children=children))
        return graphs

    def _requests(
        self, rows: Sequence[LocatedRow], seeds: Sequence[int], count: int
    ) -> list[Request]:
        """Encodes the prompts. The result is kept, so that a step finds what `prefetch` made."""
        key = ([(row.get("prompt"), row.get("tools")) for row in rows], seeds, count)
        latest_key, requests = self._latest_requests
        if key != latest_key:
            sample_seeds = [[derive_seed(seed, i) for i in range(count)] for seed in seeds]
            requests = list(map(Request, self.prompter.encode_rows(rows), sample_seeds))
            self._latest_requests = (key, requests)
        return requests
