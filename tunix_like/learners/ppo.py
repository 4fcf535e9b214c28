"""PPO, with its critic."""

import dataclasses
from typing import Any

import jax
import numpy as np

from tunix_like import registry
from tunix_like.config.rl import PPOConfig
from tunix_like.data.rows import Rows
from tunix_like.learners.rl import RLLearner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.fingerprint import fingerprint
from tunix_like.objectives import advantages as estimators
from tunix_like.rewards.functions import name_of
from tunix_like.rewards.user_code import is_built_in
from tunix_like.rl import losses
from tunix_like.rl.batch import Array, RolloutBatch
from tunix_like.training.objective import Objective
from tunix_like.training.readouts import Outputs, Scores
from tunix_like.training.trainer import Trainer


class PPOLearner(RLLearner):
    """Credit goes to single tokens, by GAE on the values of a critic that has weights and an optimizer of its own."""

    config_class = PPOConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, rate = self.training_config, self.algo_config.critic_learning_rate
        self.value_loss_fn = registry.value_losses[self.algo_config.value_loss_fn]
        if rate:
            config = dataclasses.replace(config, optimizer=None, learning_rate=rate)
        self.critic = self.trainers["critic"] = Trainer(
            self.rl_cluster.critic_binding(), config, self.trainer.default_rate
        )
        if self.algo_config.max_staleness:
            self.rl_cluster.share_memory(self.critic)
        saves = self._fingerprint is not None
        self._critic_fingerprint = fingerprint(self.critic.binding.snapshot()) if saves else None
        self._value_objective = self._make_value_objective()

    def _make_value_objective(self) -> Objective:
        return Objective(self._value_loss, exact_width=not is_built_in(self.value_loss_fn))

    def _apply_algo_config(self) -> None:
        super()._apply_algo_config()
        self._value_objective = self._make_value_objective()

    def _job(self, rows: Rows) -> dict[str, Any]:
        return super()._job(rows) | {"critic": self._critic_fingerprint}

    def _code(self) -> dict[str, Any]:
        return super()._code() | {"value loss": self.value_loss_fn}

    def _assess(self, batch: RolloutBatch, metrics_buffer: MetricsBuffer) -> None:
        config = self.algo_config
        super()._assess(batch, metrics_buffer)
        # A completion without a score has no return to learn from.
        mask = batch.response_mask = batch.response_mask & ~np.isnan(batch.rewards)[:, None]
        # Where the critic's first update covers the batch, its forward pass gives the values.
        self._critic_is_ahead = config.num_mini_batches == 1 and mask.any()
        if self._critic_is_ahead:
            self._update_critic(batch, metrics_buffer)
        with metrics_buffer.phase("critic"):
            found = (
                self.critic.outputs()
                if self._critic_is_ahead
                else self.critic.score(batch.sequences(), Scores())
            )
        batch.values = found["scores"]
        batch.returns = np.float32(self._returns(batch, batch.values))
        if not mask.any():
            return
        # Judged on the rewards that really followed. GAE's returns lean on the values, and would flatter them.
        errors = estimators.gae(batch.token_rewards, batch.values, mask, config.gamma, 1.0)[mask]
        metrics_buffer.add(
            "critic/explained_variance",
            1 - errors.var() / max((errors + batch.values[mask]).var(), 1e-12),
        )
        metrics_buffer.add("beta", self.beta)
        if config.kl_target:  # Ziegler et al. 2019, section 2.2
            excess = np.clip(batch.log_ratios().sum(1).mean() / config.kl_target - 1, -0.2, 0.2)
            self.beta *= float(1 + excess * min(len(mask) / config.kl_horizon, 1))

    def _returns(self, batch: RolloutBatch, values: Array) -> Array:
        config = self.algo_config
        return values + estimators.gae(
            batch.token_rewards, values, batch.response_mask, config.gamma, config.gae_lambda
        )

    def _update(
        self,
        batch: RolloutBatch,
        advantages: np.ndarray,
        rate: float,
        metrics_buffer: MetricsBuffer,
    ) -> None:
        super()._update(batch, advantages, rate, metrics_buffer)
        if not self._critic_is_ahead:
            self._update_critic(batch, metrics_buffer)
        self._critic_is_ahead = False

    def _update_critic(self, batch: RolloutBatch, metrics_buffer: MetricsBuffer) -> None:
        with metrics_buffer.phase("critic"):
            rate, plan = (
                self.critic.optimizer.rate(self.steps_done, self.total_steps),
                self.critic.plan(batch.sequences()),
            )
            metrics_buffer.add_all(
                self.critic.step(plan, Scores(), self._value_objective, batch, rate),
                prefix="critic/",
            )

    def _value_loss(self, outputs: Outputs, batch: RolloutBatch) -> losses.Result:
        old = jax.lax.stop_gradient(outputs["scores"]) if batch.values is None else batch.values
        returns = self._returns(batch, old) if batch.returns is None else batch.returns
        arguments = batch.fields() | {
            "values": outputs["scores"],
            "old_values": old,
            "returns": returns,
        }
        result = self.value_loss_fn(**arguments, config=self.algo_config)
        values, metrics = losses.checked_loss(
            result, batch.response_mask, name_of(self.value_loss_fn)
        )
        return self._reduce(values, batch.response_mask), metrics
