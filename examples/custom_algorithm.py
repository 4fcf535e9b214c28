"""An algorithm of your own: advantages from ranks, and a loss with a squared penalty on drift."""

from dataclasses import dataclass

import jsonargparse
import numpy as np

import tunix_like as tl


@tl.registry.register_advantage_estimator("rank")
def rank(rewards, group_ids, group_size, **_):
    """The siblings that a completion beats, less those that beat it, as a share of the group."""
    siblings = group_ids[:, None] == group_ids
    return np.nansum(siblings * np.sign(rewards[:, None] - rewards), 1) / group_size


@tl.registry.register_policy_loss_fn("tethered")
def tethered(log_probs, old_log_probs, advantages, config, **_):
    drift = log_probs - old_log_probs
    return -advantages * log_probs + config.tether * drift**2, {"drift": abs(drift)}


@dataclass(slots=True, kw_only=True)
class RankConfig(tl.AlgorithmConfig):
    algo_variant: str = "rank"
    advantage_estimator: str = "rank"
    policy_loss_fn: str = "tethered"
    num_iterations: int = 2
    tether: float = 1.0


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 20, batch_size: int = 4):
    training = tl.TrainingConfig(max_steps=steps, batch_size=batch_size, learning_rate=4e-6)
    short = tl.RolloutConfig(max_tokens_to_generate=16)
    learner = tl.RLLearner(
        tl.RLCluster(*tl.load(model)), RankConfig(), ["last_number"], training, short
    )
    learner.train(tl.data.sums(), tl.data.sums("test"))


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
