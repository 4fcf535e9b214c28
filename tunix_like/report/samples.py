"""Chooses the few logged samples that a report shows."""

import heapq
import operator
from typing import NamedTuple

from tunix_like.report.logs import Logs, Record

SAMPLES_PER_GROUP = 2
HELD_OUT_PER_GROUP = 3
# A run's "early" and "late" periods are each this share of its steps.
PERIOD_SHARE = 0.1

Groups = dict[str, list[Record]]

_reward = operator.itemgetter("reward")


class Selection(NamedTuple):
    """Samples in groups, by title.

    Attributes:
        training: The best and the worst of each period, under titles such as "Best, early".
        held_out: The best and the worst of the latest evaluation. Under "before", each has the
            first evaluation's answer to the same prompt, if that was logged.
    """

    training: Groups
    held_out: Groups


def select(run: Logs) -> Selection:
    """Reads a run's samples once. The file may be large, so only the leaders so far are kept."""
    last_step = run.steps[-1]["step"] if run.steps else 0
    period_length = max(int(PERIOD_SHARE * last_step), 1)
    training: Groups = {}
    first_evaluation: list[Record] = []
    latest_evaluation: list[Record] = []
    for sample in run.samples():
        if sample.get("reward") is None:
            continue
        if sample.get("held_out"):
            if latest_evaluation and latest_evaluation[0]["step"] != sample["step"]:
                first_evaluation = first_evaluation or latest_evaluation
                latest_evaluation = []
            latest_evaluation.append(sample)
            continue
        if sample["step"] <= period_length:
            _keep_if_extreme(training, sample, "early")
        if sample["step"] > last_step - period_length:
            _keep_if_extreme(training, sample, "late")
    return Selection(training, _held_out_groups(first_evaluation, latest_evaluation))


def _keep_if_extreme(groups: Groups, sample: Record, period: str) -> None:
    """Adds a sample to the period's best or worst group, if its reward earns it a place there."""
    for label, leaders in (("Best", heapq.nlargest), ("Worst", heapq.nsmallest)):
        title = f"{label}, {period}"
        groups[title] = leaders(SAMPLES_PER_GROUP, [*groups.get(title, []), sample], key=_reward)


def _held_out_groups(first: list[Record], latest: list[Record]) -> Groups:
    ranked = []
    for sample in sorted(latest, key=_reward, reverse=True):
        same_prompt = (old for old in first if old.get("prompt") == sample.get("prompt"))
        ranked.append(sample | {"before": next(same_prompt, None)})
    best_count = min(HELD_OUT_PER_GROUP, (len(ranked) + 1) // 2)
    worst_first = ranked[best_count:][::-1]
    groups = {"Best": ranked[:best_count], "Worst": worst_first[:HELD_OUT_PER_GROUP]}
    return {title: group for title, group in groups.items() if group}
