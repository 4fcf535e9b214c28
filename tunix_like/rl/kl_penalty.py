"""The KL penalty's coefficient, which may adapt, and the penalty as a part of the rewards."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tunix_like.config.rl import AlgorithmConfig, ppo_setting
from tunix_like.rl.batch import RolloutBatch

# One batch counts as missing the KL target by at most this share.
LARGEST_ERROR = 0.2


class KLPenalty:
    """Holds `beta`. With a `kl_target`, it adapts as in Ziegler et al. 2019, section 2.2."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._configured_beta = config.beta
        self.beta = config.beta

    def subtract_from_rewards(self, batch: RolloutBatch) -> None:
        penalties = self.beta * batch.log_ratios()
        batch.token_rewards = batch.token_rewards - penalties
        batch.rewards = batch.rewards - penalties.sum(1)

    def adapt(self, batch: RolloutBatch) -> None:
        """Moves beta toward the value at which a completion's KL comes to the target."""
        target = ppo_setting(self._config, "kl_target")
        if target:
            kl = batch.log_ratios().sum(1).mean()
            error = np.clip(kl / target - 1, -LARGEST_ERROR, LARGEST_ERROR)
            share_of_horizon = min(len(batch.rewards) / ppo_setting(self._config, "kl_horizon"), 1)
            self.beta *= float(1 + error * share_of_horizon)

    def apply_config(self) -> None:
        """Starts again from the config's beta, if the user has changed that."""
        if self._config.beta != self._configured_beta:
            self._configured_beta = self._config.beta
            self.beta = self._config.beta

    def state(self) -> dict[str, float]:
        return {"beta": self.beta}

    def restore(self, state: Mapping[str, Any]) -> None:
        if ppo_setting(self._config, "kl_target") and state["job"]["beta"] == self._config.beta:
            self.beta = state["beta"]
