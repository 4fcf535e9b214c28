"""Measures a model by its rewards, with an interval that says how far to trust the figure."""

import collections
import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from tunix_like import registry
from tunix_like.config.checks import listed
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat import default_template
from tunix_like.data.chat.labels import mask_bad_answers
from tunix_like.data.contents import trained_columns
from tunix_like.data.messages import Messages
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows, is_blank
from tunix_like.errors import require
from tunix_like.generate.protocol import derive_seed
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.rewards import functions
from tunix_like.rewards.functions import RewardFn
from tunix_like.rewards.golds import verbatim
from tunix_like.rl import results, summary
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph
from tunix_like.rl.results import Evaluation, Record, RowValues
from tunix_like.rl.rollouts import RolloutInputs, RolloutSource, SingleTurn

# A normal variable lies within this many standard deviations of its mean 95% of the time.
Z_95 = 1.959964
SAMPLES_AT_ONCE = 4096


def evaluate(
    model: nnx.Module,
    tokenizer: Tokenizer,
    rows: Rows | Iterable[Row],
    reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
    rollout_config: RolloutConfig | None = None,
    *,
    num_samples: int = 1,
    pass_at: Sequence[int] = (),
    seed: int = 0,
    rollouts: RolloutSource | None = None,
    algo_config: AlgorithmConfig | None = None,
) -> Metrics:
    """Returns the mean reward with its 95% interval, and for rewards of 0 or 1 also pass@k.

    These are the metrics of `evaluate_answers`, which takes the same arguments.
    """
    evaluation = evaluate_answers(
        model,
        tokenizer,
        rows,
        reward_fns,
        rollout_config,
        num_samples=num_samples,
        pass_at=pass_at,
        seed=seed,
        rollouts=rollouts,
        algo_config=algo_config,
    )
    return evaluation.metrics


def evaluate_answers(
    model: nnx.Module,
    tokenizer: Tokenizer,
    rows: Rows | Iterable[Row],
    reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
    rollout_config: RolloutConfig | None = None,
    *,
    num_samples: int = 1,
    pass_at: Sequence[int] = (),
    seed: int = 0,
    rollouts: RolloutSource | None = None,
    algo_config: AlgorithmConfig | None = None,
) -> Evaluation:
    """Samples and scores answers to the rows. Returns the metrics, and a record of each answer.

    If a reward function needs an `answer` and no row has one, the gold is what SFT would train on.

    Args:
        num_samples: The number of answers to each row.
        pass_at: The values of k for which pass@k is reported. The default is 1 and `num_samples`.
        rollouts: `Episodes` or a `TreeSampler`, for other rollouts than one answer to a prompt.
        algo_config: Its `reward_weights` and `reward_manager` combine the functions' scores, as
            they do in training. By default the reward is their sum.
    """
    ks = sorted(set(pass_at or (1, num_samples)))
    config = rollout_config or RolloutConfig()
    indexed = as_rows(rows)
    require(
        1 <= ks[0] <= ks[-1] <= num_samples,
        f"pass@k needs k between 1 and num_samples, which is {num_samples}.",
    )
    require(
        num_samples == 1 or config.temperature,
        "Greedy samples are all alike. Set num_samples to 1, or a temperature.",
    )
    algo_config = algo_config or AlgorithmConfig()
    if not tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)  # The caller's own stays without a template.
        default_template.set_if_needed(tokenizer, indexed)
    cluster = RLCluster(model, tokenizer)
    manager = registry.reward_managers[algo_config.reward_manager](listed(reward_fns), algo_config)
    source = (rollouts or SingleTurn()).attached(cluster, config, manager)

    located = [row_at(indexed, i) for i in range(len(indexed))]
    rows_digest = results.digest_of(located)
    if rollouts is None and _lacks_answers(located, manager.reward_fns):
        located = [with_gold_answer(row) for row in located]
    all_indices = range(len(located))
    size = max(SAMPLES_AT_ONCE // num_samples, 1)
    batches = [all_indices[start : start + size] for start in all_indices[::size]]
    for indices in batches:
        source.check([located[i] for i in indices])

    actor = cluster.rollout_model()
    metrics_buffer = MetricsBuffer()
    rewards_by_row = []
    records: list[Record] = []
    for indices in batches:
        batch = [located[i] for i in indices]
        seeds = [derive_seed(seed, i) for i in indices]
        graphs = source.collect(RolloutInputs(batch, seeds, num_samples, actor, 0, metrics_buffer))
        summary.describe(graphs, metrics_buffer)
        for index, graph in zip(indices, graphs, strict=True):
            rewards_by_row.append(summary.own_rewards(graph.steps()))
            records += _records_of(graph, index + 1, located[index].where)

    scored = [rewards for rewards in rewards_by_row if rewards]
    metrics = {"rows": float(len(located))} | metrics_buffer.reduce() | summarize(scored, ks)
    return Evaluation(metrics, records, _by_row(rewards_by_row, records), rows_digest)


def _lacks_answers(rows: Sequence[LocatedRow], reward_fns: Sequence[RewardFn]) -> bool:
    """Returns whether a function can't do without the column `answer`, and no row has that."""
    parameters = [functions.signature(fn).parameters.get("answer") for fn in reward_fns]
    is_needed = any(parameter and parameter.default is parameter.empty for parameter in parameters)
    return is_needed and not any("answer" in row for row in rows)


def _records_of(graph: Graph, row_number: int, where: str) -> list[Record]:
    gold = summary.gold_of(graph.row)
    return [
        {"row": row_number, "sample": number, "source": where} | summary.as_sample(step, gold)
        for number, step in enumerate(graph.steps(), start=1)
    ]


def _by_row(rewards_by_row: list[list[float]], records: list[Record]) -> dict[str, RowValues]:
    """Returns each row's mean reward, and its mean score from each function."""
    row_count = len(rewards_by_row)
    scores: dict[str, list[list[float]]] = collections.defaultdict(
        lambda: [[] for _ in range(row_count)]
    )
    for record in records:
        for name, score in record["scores"].items():
            if score is not None:
                scores[f"rewards/{name}"][record["row"] - 1].append(score)

    by_row = {}
    for name, lists in ({"reward": rewards_by_row} | scores).items():
        means = np.array([np.mean(values) if values else 0.0 for values in lists])
        counts = np.array([len(values) for values in lists], float)
        # The reward is a mean over rows, and a function's score is one over answers.
        by_row[name] = RowValues(means, counts.clip(max=1) if name == "reward" else counts)
    return by_row


def with_gold_answer(row: LocatedRow) -> LocatedRow:
    """Returns a row of SFT's with a `prompt` to sample from, and an `answer` to score against.

    The gold is the row's own `answer` if it has one. Otherwise it is what SFT trains on: the
    completion, or the assistant's last trained turn, whose prompt is then all that precedes it.
    A row with neither, such as a prompt alone, is returned as it is.
    """
    columns = trained_columns(row, "sft")
    if columns in ([], ["text"]):
        return row
    prompt: Any = row.get("prompt")
    trained = row[columns[-1]]
    if isinstance(prompt, str) and isinstance(trained, list):
        prompt = [{"role": "user", "content": prompt}]  # SFT puts it through the chat template.

    answer = row.get("answer")
    if is_blank(answer):
        if isinstance(trained, list):
            index = _last_trained_turn(trained)
            if index is None:
                return row
            opening = [] if columns == ["messages"] else prompt
            prompt = opening + trained[:index]
            trained = trained[index]["content"]
        answer = verbatim(trained) if isinstance(trained, str) else trained
    changes = {"prompt": prompt, "answer": answer}
    return LocatedRow(row | changes, row.where, row.derived, row.options)


def _last_trained_turn(messages: Messages) -> int | None:
    """Returns the index of the last message that SFT trains on, or None if there is none."""
    indices = [
        index
        for index, message in enumerate(mask_bad_answers(messages))
        if message["role"] == "assistant" and message.get("weight", 1)
    ]
    return max(indices, default=None)


def summarize(rewards_by_row: Sequence[Sequence[float]], ks: Sequence[int]) -> Metrics:
    """Returns the mean and its interval. Rows, and not samples, are the independent draws."""
    require(rewards_by_row, "No completion was scored.")
    means = np.array([np.mean(rewards) for rewards in rewards_by_row])
    mean = float(means.mean())
    count = len(means)
    if not all(reward in (0, 1) for rewards in rewards_by_row for reward in rewards):
        radius = Z_95 * float(means.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf
        return {"reward": mean, "reward_low": mean - radius, "reward_high": mean + radius}

    # This is Wilson's interval. With several samples a row, it errs on the wide side.
    denominator = 1 + Z_95**2 / count
    center = (mean + Z_95**2 / (2 * count)) / denominator
    radius = Z_95 * math.sqrt(mean * (1 - mean) / count + (Z_95 / (2 * count)) ** 2) / denominator
    metrics = {
        "reward": mean,
        "accuracy": mean,
        "reward_low": center - radius,
        "reward_high": center + radius,
    }
    for k in ks:
        metrics[f"pass@{k}"] = float(np.mean([_pass_at(k, rewards) for rewards in rewards_by_row]))
    return metrics


def _pass_at(k: int, rewards: Sequence[float]) -> float:
    """Returns the chance that k of the samples hold a right one (Chen et al., arXiv:2107.03374)."""
    k = min(k, len(rewards))
    wrong = len(rewards) - int(sum(rewards))
    return 1 - math.comb(wrong, k) / math.comb(len(rewards), k)
