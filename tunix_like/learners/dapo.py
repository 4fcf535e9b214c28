"""DAPO: GRPO with dynamic sampling and a penalty on overlong completions."""

import numpy as np

from tunix_like.config.rl import DAPOConfig
from tunix_like.learners.by_config import GRPOLearner
from tunix_like.objectives.advantages import overlong_penalty
from tunix_like.rl.graph import Graph
from tunix_like.rl.summary import rewards_differ
from tunix_like.runs.feed import PendingStep


class DAPOLearner(GRPOLearner):
    """Draws more prompts until the batch is full of groups whose rewards differ.

    `step(rows)` has no further rows to draw, so it trains on such groups among those given.
    """

    config_class = DAPOConfig

    def collect_rollouts(self, step: PendingStep) -> list[Graph]:
        wanted = len(step.rows)
        kept: list[Graph] = []
        rows = step.rows
        while rows:
            graphs = self.sample_rollouts(step, rows)
            kept += [graph for graph in graphs if any(map(rewards_differ, graph.groups()))]
            if len(kept) >= wanted or step.sampling_rounds == self.algo_config.max_sampling_rounds:
                break
            rows = step.draw_rows(wanted)
        kept = kept[:wanted]
        step.metrics.add("sampling_rounds", step.sampling_rounds)
        step.metrics.add("informative_groups", len(kept))
        self._penalize_length(kept, step)
        return kept

    def _penalize_length(self, graphs: list[Graph], step: PendingStep) -> None:
        config = self.algo_config
        limit = self.rollout_config.max_tokens_to_generate
        buffer = min(config.overlong_buffer or max(limit // 5, 1), limit)
        nodes = [
            node for graph in graphs for node in graph.steps() if node.total_reward is not None
        ]
        lengths = np.array([len(node.completion.tokens) for node in nodes])
        penalties = overlong_penalty(lengths, limit, buffer, config.overlong_penalty)
        step.metrics.add("overlong_penalty", penalties)
        for node, penalty in zip(nodes, penalties.tolist(), strict=True):
            node.reward = (node.reward or 0) + penalty
