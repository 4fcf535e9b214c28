"""DAPO."""

import numpy as np

from tunix_like.config.rl import DAPOConfig
from tunix_like.learners.grpo import GRPOLearner
from tunix_like.objectives.advantages import overlong_penalty
from tunix_like.rl import summary
from tunix_like.rl.graph import Graph
from tunix_like.runs.feed import Work


class DAPOLearner(GRPOLearner):
    """GRPO that draws more prompts until the batch is full of groups whose rewards differ, and penalises length.

    `step(rows)` has no further rows to draw, so it trains on the informative ones among those given.
    """

    config_class = DAPOConfig

    def _collect(self, work: Work) -> list[Graph]:
        kept: list[Graph] = []
        rows, rounds = work.rows, 0
        while rows:
            kept += [
                graph
                for graph in self._sample(work, rows, rounds)
                if any(map(summary.informative, graph.groups()))
            ]
            rounds += 1
            enough = len(kept) >= len(work.rows) or rounds == self.algo_config.max_sampling_rounds
            rows = [] if enough else work.draw(len(work.rows))
        kept = kept[: len(work.rows)]
        work.metrics_buffer.add_all({"sampling_rounds": rounds, "informative_groups": len(kept)})
        self._penalize_length(kept, work)
        return kept

    def _penalize_length(self, graphs: list[Graph], work: Work) -> None:
        config, limit = self.algo_config, self.rollout_config.max_tokens_to_generate
        buffer = min(config.overlong_buffer or max(limit // 5, 1), limit)
        nodes = [
            node for graph in graphs for node in graph.steps() if node.total_reward is not None
        ]
        lengths = np.array([len(node.completion.tokens) for node in nodes])
        penalties = overlong_penalty(lengths, limit, buffer, config.overlong_penalty)
        work.metrics_buffer.add("overlong_penalty", penalties)
        for node, penalty in zip(nodes, penalties.tolist(), strict=True):
            node.reward = (node.reward or 0) + penalty
