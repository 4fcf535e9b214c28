"""Measures a model by its rewards, with an interval that says how far to trust the figure."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tunix_like.config.checks import listed
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.order import row_at
from tunix_like.data.rows import Row, Rows, as_rows
from tunix_like.errors import require
from tunix_like.generate.protocol import derive_seed
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.rewards.functions import RewardFn
from tunix_like.rewards.manager import SequenceRewardManager
from tunix_like.rl import summary
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.rollouts import RolloutInputs, RolloutSource, SingleTurn

Z_95 = 1.959964
SAMPLES_AT_ONCE = 4096


def evaluate(
    model: Decoder,
    tokenizer: Tokenizer,
    rows: Rows | Iterable[Row],
    reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
    rollout_config: RolloutConfig | None = None,
    *,
    num_samples: int = 1,
    pass_at: Sequence[int] = (),
    seed: int = 0,
    rollouts: RolloutSource | None = None,
) -> Metrics:
    """The mean reward with its 95% interval. If every reward is 0 or 1, also accuracy and pass@k."""
    ks, config, indexed = (
        sorted(set(pass_at or (1, num_samples))),
        rollout_config or RolloutConfig(),
        as_rows(rows),
    )
    require(
        1 <= ks[0] <= ks[-1] <= num_samples,
        f"pass@k needs k between 1 and num_samples, which is {num_samples}.",
    )
    require(
        num_samples == 1 or config.temperature,
        "Greedy samples are all alike. Set num_samples to 1, or a temperature.",
    )
    cluster = RLCluster(model, tokenizer)
    manager = SequenceRewardManager(listed(reward_fns), AlgorithmConfig())
    source = (rollouts or SingleTurn()).attached(cluster, config, manager)
    size = max(SAMPLES_AT_ONCE // num_samples, 1)
    batches = [
        range(start, min(start + size, len(indexed))) for start in range(0, len(indexed), size)
    ]
    for places in batches:
        source.check([row_at(indexed, i) for i in places])

    metrics_buffer = MetricsBuffer()
    scored = []
    for places in batches:
        some = [row_at(indexed, i) for i in places]
        seeds = [derive_seed(seed, i) for i in places]
        graphs = source.collect(
            RolloutInputs(some, seeds, num_samples, cluster.rollout_weights(), 0, metrics_buffer)
        )
        summary.describe(graphs, metrics_buffer)
        scored += [
            [
                step.total_reward - step.future
                for step in graph.steps()
                if step.total_reward is not None
            ]
            for graph in graphs
        ]
    return (
        {"rows": float(len(indexed))}
        | metrics_buffer.reduce()
        | summarize([rewards for rewards in scored if rewards], ks)
    )


def summarize(groups: Sequence[Sequence[float]], ks: Sequence[int]) -> Metrics:
    """`groups` holds each row's rewards. Rows, not samples, are the independent units of the interval."""
    require(groups, "No completion was scored.")
    means = np.array([np.mean(rewards) for rewards in groups])
    mean, count = float(means.mean()), len(means)
    if not all(reward in (0, 1) for rewards in groups for reward in rewards):
        reach = Z_95 * float(means.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf
        return {"reward": mean, "reward_low": mean - reach, "reward_high": mean + reach}
    # Wilson's interval. With several samples a row it errs on the wide side.
    center = (mean + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    reach = (
        Z_95
        * math.sqrt(mean * (1 - mean) / count + (Z_95 / (2 * count)) ** 2)
        / (1 + Z_95**2 / count)
    )
    metrics = {
        "reward": mean,
        "accuracy": mean,
        "reward_low": center - reach,
        "reward_high": center + reach,
    }
    return metrics | {
        f"pass@{k}": float(np.mean([_passes(rewards, k) for rewards in groups])) for k in ks
    }


def _passes(rewards: Sequence[float], k: int) -> float:
    """The chance that k of the samples hold a right one (Chen et al. 2021, arXiv:2107.03374)."""
    k = min(k, len(rewards))
    return 1 - math.comb(len(rewards) - int(sum(rewards)), k) / math.comb(len(rewards), k)
