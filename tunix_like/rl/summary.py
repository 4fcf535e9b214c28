"""Metrics and logged samples of scored rollouts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunix_like.metrics import MetricsBuffer
from tunix_like.rewards.results import as_plain
from tunix_like.rl.graph import Graph, Node

SAMPLES_LOGGED = 16
# A longer gold, such as the tests of a programming task, is cut short in the log of samples.
LONGEST_LOGGED_GOLD = 4000
# Scorers read the first of these columns. The others are what users' own functions often read.
GOLD_COLUMNS = ("answer", "solution", "ground_truth", "gold", "target", "label")

# The RL learners and `evaluate` report these themselves. A user's metric can't take their names.
OWN_METRICS = frozenset(
    """
    accuracy beta clip_share completion_length completion_length_max entropy equal_reward_share
    expert_balance grad_norm informative_groups kl learning_rate loss loss_scale margin
    overlong_penalty prompt_length reward reward_high reward_low reward_std rows sampler_gap
    sampling_rounds skipped_steps staleness step tokens tokens_per_second truncated_share turns
    unfinished_share unscored
    """.split()
)
OWN_PREFIXES = ("critic/", "eval/", "log_probs/", "pass@", "seconds/")
MANAGER_PREFIXES = ("crashed/", "rewards/", "timed_out/", "unscored/")


def is_own_metric(name: str) -> bool:
    return name in OWN_METRICS or name.startswith(OWN_PREFIXES)


def manager_metric_name(name: str) -> str:
    """Returns the name under which a reward manager's metric is logged."""
    return f"manager/{name}" if is_own_metric(name) else name


def environment_metric_name(name: str) -> str:
    """Returns the name under which an environment's metric is logged."""
    is_taken = is_own_metric(name) or name.startswith(MANAGER_PREFIXES)
    return f"environment/{name}" if is_taken else name


def own_rewards(steps: Sequence[Node]) -> list[float]:
    """Returns what each scored step earned itself, without what is backed up from its children."""
    return [step.total_reward - step.future for step in steps if step.total_reward is not None]


def describe(graphs: Sequence[Graph], metrics: MetricsBuffer) -> None:
    """Adds the rollouts' rewards and lengths to the metrics, and some of them to the samples."""
    for graph in graphs:
        steps = graph.steps()
        rewards = own_rewards(steps)
        lengths = [step.length for step in steps]
        groups = [group for group in graph.groups() if len(group) > 1]
        metrics.add("reward", rewards)
        metrics.add("reward_std", rewards, np.std)
        metrics.add("unscored", len(steps) - len(rewards), np.sum)
        metrics.add("completion_length", lengths)
        metrics.add("completion_length_max", lengths, np.max)
        metrics.add("prompt_length", [len(node.context_ids) for node in graph.children[:1]])
        metrics.add(
            "truncated_share", [step.completion.finish_reason == "length" for step in steps]
        )
        metrics.add("tokens", lengths, np.sum)
        metrics.add("equal_reward_share", [not rewards_differ(group) for group in groups])
    room = max(SAMPLES_LOGGED - len(metrics.samples), 0)
    for step, graph in _worth_logging(graphs)[:room]:
        metrics.samples.append(as_sample(step, _shortened(gold_of(graph.row))))


def rewards_differ(group: Sequence[Node]) -> bool:
    """Returns whether some steps of a group did better than others."""
    return len({step.total_reward for step in group} - {None}) > 1


def _worth_logging(graphs: Sequence[Graph]) -> list[tuple[Node, Graph]]:
    """Returns the first steps, with the best and the worst of all among them."""
    steps = [(step, graph) for graph in graphs for step in graph.steps()]
    totals = [step.total_reward for step, _ in steps]
    rewards = {i: total for i, total in enumerate(totals) if total is not None}
    extremes = []
    if rewards:
        extremes = [min(rewards, key=lambda i: rewards[i]), max(rewards, key=lambda i: rewards[i])]
    by_priority = list(dict.fromkeys([*extremes, *range(len(steps))]))
    return [steps[i] for i in sorted(by_priority[:SAMPLES_LOGGED])]


def gold_of(row: Mapping[str, Any]) -> Any:
    """Returns the row's gold answer as JSON would hold it, or None if it has none."""
    return next((as_json_value(row[name]) for name in GOLD_COLUMNS if name in row), None)


def as_json_value(value: object) -> Any:
    """Returns a copy that JSON can hold: NaN is None, and an unknown object is its text."""

    def stand_in(unknown: object) -> object:
        return as_plain(unknown) if hasattr(unknown, "tolist") else str(unknown)

    try:
        text = json.dumps(value, skipkeys=True, default=stand_in)
    except ValueError:  # It holds itself, or an integer of thousands of digits.
        return f"<{type(value).__name__}>"
    return json.loads(text, parse_constant=lambda _: None)


def _shortened(gold: Any) -> Any:
    """Keeps both ends of a long gold, since a worked solution has its result at the end."""
    text = gold if isinstance(gold, str) else json.dumps(gold, ensure_ascii=False)
    if len(text) <= LONGEST_LOGGED_GOLD:
        return gold
    half = LONGEST_LOGGED_GOLD // 2
    return f"{text[:half]} [...] {text[-half:]}"


def as_sample(step: Node, gold: Any) -> dict[str, Any]:
    """Returns what a person needs to see why a step got its reward."""
    sample = {
        "prompt": step.turns[0].context,
        "completion": step.completion.text,
        "gold": gold,
        "reward": step.total_reward,
        "scores": dict(step.scores),
        "finish_reason": step.completion.finish_reason,
    }
    if any(turn.response is not None for turn in step.turns):
        sample["turns"] = [
            {"model": turn.completion.text, "response": turn.response} for turn in step.turns
        ]
    return sample
