"""Metrics and samples of scored rollouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunix_like.metrics import MetricsBuffer
from tunix_like.rl.graph import Graph, Node

SAMPLES_LOGGED = 16

# The metrics that the RL learners and `evaluate` report themselves, which no metric of a user's may replace or join.
OWN_METRICS = frozenset(
    """
    accuracy beta clip_share completion_length completion_length_max entropy equal_reward_share expert_balance
    grad_norm informative_groups kl learning_rate loss loss_scale margin overlong_penalty prompt_length reward
    reward_high reward_low reward_std rows sampler_gap sampling_rounds skipped_steps staleness step tokens
    tokens_per_second truncated_share turns unfinished_share unscored
    """.split()
)
OWN_PREFIXES = ("critic/", "eval/", "log_probs/", "pass@", "seconds/")
MANAGER_PREFIXES = ("crashed/", "rewards/", "timed_out/", "unscored/")


def is_own_metric(name: str) -> bool:
    return name in OWN_METRICS or name.startswith(OWN_PREFIXES)


def manager_metric_name(name: str) -> str:
    """The name under which a reward manager's metric is logged."""
    return f"manager/{name}" if is_own_metric(name) else name


def environment_metric_name(name: str) -> str:
    """The name under which an environment's metric is logged."""
    return (
        f"environment/{name}" if is_own_metric(name) or name.startswith(MANAGER_PREFIXES) else name
    )


def describe(graphs: Sequence[Graph], metrics_buffer: MetricsBuffer) -> None:
    for graph in graphs:
        steps = graph.steps()
        rewards = [
            step.total_reward - step.future for step in steps if step.total_reward is not None
        ]
        lengths = [step.length for step in steps]
        metrics_buffer.add("reward", rewards)
        metrics_buffer.add("reward_std", rewards, np.std)
        metrics_buffer.add("unscored", len(steps) - len(rewards), np.sum)
        metrics_buffer.add("completion_length", lengths)
        metrics_buffer.add("completion_length_max", lengths, np.max)
        metrics_buffer.add("prompt_length", [len(node.context_ids) for node in graph.children[:1]])
        metrics_buffer.add(
            "truncated_share", [step.completion.finish_reason == "length" for step in steps]
        )
        metrics_buffer.add("tokens", lengths, np.sum)
        metrics_buffer.add(
            "equal_reward_share",
            [not informative(group) for group in graph.groups() if len(group) > 1],
        )
    metrics_buffer.samples += map(
        _record, _worth_logging(graphs)[: max(SAMPLES_LOGGED - len(metrics_buffer.samples), 0)]
    )


def _worth_logging(graphs: Sequence[Graph]) -> list[Node]:
    """The first steps, with the best and the worst of all among them."""
    steps = [step for graph in graphs for step in graph.steps()]
    rewards = {
        i: step.total_reward for i, step in enumerate(steps) if step.total_reward is not None
    }
    extremes = [pick(rewards, key=rewards.__getitem__) for pick in (min, max) if rewards]
    return [
        steps[i]
        for i in sorted(list(dict.fromkeys([*extremes, *range(len(steps))]))[:SAMPLES_LOGGED])
    ]


def informative(group: Sequence[Node]) -> bool:
    """Whether some steps of a group did better than others."""
    return len({step.total_reward for step in group} - {None}) > 1


def _record(step: Node) -> dict[str, Any]:
    record = {
        "prompt": step.turns[0].context,
        "completion": step.probe,
        "reward": step.total_reward,
        "finish_reason": step.completion.finish_reason,
    }
    if any(turn.response is not None for turn in step.turns):
        record["turns"] = [{"model": turn.probe, "response": turn.response} for turn in step.turns]
    return record
