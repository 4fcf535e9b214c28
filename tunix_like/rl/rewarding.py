"""Calls the reward manager on sampled graphs, and writes its results to their nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tunix_like import interrupts
from tunix_like.devices import hosts, simulation
from tunix_like.metrics import MetricsBuffer
from tunix_like.rewards.functions import name_of
from tunix_like.rewards.manager import AbstractRewardManager, BatchRewards, call_manager
from tunix_like.rl import summary
from tunix_like.rl.graph import Graph, Node
from tunix_like.training.reward_model import RewardModel


def add_rewards(
    graphs: Sequence[Graph],
    manager: AbstractRewardManager,
    supplied_columns: Callable[[Node], dict[str, Any]],
    metrics_buffer: MetricsBuffer,
) -> None:
    """Adds the reward functions' scores to each step, on top of any that an environment gave."""
    if not manager.can_score:
        return
    column_names = list(dict.fromkeys(name for graph in graphs for name in graph.row))

    def score(share: Sequence[Graph]) -> BatchRewards:
        records = [
            {name: graph.row.get(name) for name in column_names}
            | supplied_columns(step)
            | {"prompts": step.turns[0].context, "completions": step.completion.text}
            for graph in share
            for step in graph.steps()
        ]
        columns: dict[str, list[Any]] = {
            name: [record[name] for record in records] for name in records[0]
        }
        if simulation.current():
            return _made_up_rewards(manager, columns["prompts"], columns["completions"])
        return call_manager(manager, columns)

    # Each host scores its share of the rows, but a reward model needs the same ones on all hosts.
    if any(isinstance(fn, RewardModel) for fn in manager.reward_fns):
        results = [(graphs, hosts.gather(lambda: score(graphs))[0])]
    else:
        results = interrupts.in_shares(graphs, score)
    for share, result in results:
        _write_to_steps(share, result)
        for name, (values, reducer) in result.log_metrics.items():
            metrics_buffer.add(summary.manager_metric_name(name), values, reducer)


def _write_to_steps(graphs: Sequence[Graph], result: BatchRewards) -> None:
    steps = [step for graph in graphs for step in graph.steps()]
    for i, step in enumerate(steps):
        step.scores = {name: scores[i] for name, scores in result.scores.items()}
        reward = result.rewards[i]
        if reward is not None:
            step.reward = (step.reward or 0) + reward
            step.token_rewards = result.token_rewards[i]
    if result.rank_last:
        failed = {steps[i] for i in result.rank_last}
        for graph in graphs:
            for group in graph.groups():
                _rank_last(failed, group)


def _rank_last(failed: set[Node], group: list[Node]) -> None:
    """Gives each step whose scoring hung or crashed the rewards of its worst sibling, if lower."""
    totals = {step: total for step in group if (total := step.total_reward) is not None}
    sound = [step for step in totals if step not in failed]
    if not sound:
        return
    worst = min(sound, key=lambda step: totals[step])
    for step, total in totals.items():
        if step in failed and total > totals[worst]:
            for turn in step.turns:
                turn.reward = None
                turn.token_rewards = None
            step.reward = totals[worst]
            step.scores = dict(worst.scores)


def _made_up_rewards(
    manager: AbstractRewardManager, prompts: list[Any], completions: list[str]
) -> BatchRewards:
    """A dry run's completions are noise, so only a reward model is called, for its memory."""
    for fn in manager.reward_fns:
        if isinstance(fn, RewardModel):
            fn(prompts, completions)
    count = len(completions)
    rewards = np.random.default_rng(0).random(count).tolist()
    scores = {f"{name_of(fn)}_{i}": rewards for i, fn in enumerate(manager.reward_fns)}
    return BatchRewards(rewards, [None] * count, scores=scores)
