"""The critic: a value model with weights and an optimizer of its own, as PPO has."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import numpy as np

from tunix_like import registry
from tunix_like.config.rl import AlgorithmConfig, PPOConfig, ppo_setting
from tunix_like.data.rows import blaming
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.language_model import LanguageModel
from tunix_like.objectives.advantages import gae
from tunix_like.objectives.results import checked_loss
from tunix_like.rewards.functions import name_of
from tunix_like.rl.batch import BatchArray, BatchTree, RolloutBatch
from tunix_like.rl.losses import LossAveraging, LossInputs
from tunix_like.training.objective import LossBatch, LossResult, Objective
from tunix_like.training.readouts import Outputs, Scores
from tunix_like.training.trainer import Trainer


def needs_critic(config: AlgorithmConfig, estimator: Callable[..., object]) -> bool:
    """Returns whether the config is PPO's, or its estimator takes `values` or `returns`."""
    parameters = inspect.signature(estimator).parameters
    return isinstance(config, PPOConfig) or "values" in parameters or "returns" in parameters


class Critic:
    """Estimates the return that follows each token, and learns from the returns that GAE gives."""

    def __init__(self, model: LanguageModel, actor: Trainer, averaging: LossAveraging) -> None:
        self._config = averaging.config
        self._averaging = averaging
        training_config = actor.config
        if rate := ppo_setting(self._config, "critic_learning_rate"):
            optimizer = None if actor.config.has_own_optimizer else actor.config.optimizer
            training_config = dataclasses.replace(
                actor.config, optimizer=optimizer, learning_rate=rate
            )
        with blaming("The critic"):
            self.trainer = Trainer(model, training_config, actor.default_rate)
        self.trainer.default_rate = actor.default_rate  # It does not go by the critic's own LoRA.
        self.loss_fn = registry.value_losses[ppo_setting(self._config, "value_loss_fn")]
        self._has_updated_ahead = False
        self.apply_config()

    def apply_config(self) -> None:
        """Compiles the loss afresh, with the settings as they are now."""
        is_built_in = registry.is_built_in(self.loss_fn)
        self._objective = Objective(
            Scores(),
            self._loss,
            self._averaging.weights,
            known_separable=is_built_in,
            exact_width=not is_built_in,
        )

    def begin_batch(
        self, batch: RolloutBatch, learning_rate: float, metrics: MetricsBuffer
    ) -> None:
        """Sets the batch's `values` and `returns`, and may make the critic's first update on it.

        If that update covers the whole batch, its forward pass gives the values, which saves a
        pass. The next call of `update` then has nothing left to do.
        """
        mask = batch.response_mask
        self._has_updated_ahead = False
        if self._config.num_mini_batches == 1 and mask.any():
            self.update(batch, learning_rate, metrics)
            self._has_updated_ahead = True
        with metrics.phase("critic"):
            if self._has_updated_ahead:
                batch.values = self.trainer.latest_outputs()["scores"]
            else:
                batch.values = self.trainer.score(batch.sequences(), Scores())["scores"]
        batch.returns = np.float32(self._returns(batch, batch.values))

        if mask.any():
            # It is judged on the rewards that really followed. GAE's returns would flatter it.
            gamma = ppo_setting(self._config, "gamma")
            errors = gae(batch.token_rewards, batch.values, mask, gamma, lam=1.0)[mask]
            real_returns = errors + batch.values[mask]
            explained = 1 - errors.var() / max(real_returns.var(), 1e-12)
            metrics.add("critic/explained_variance", explained)

    def update(self, batch: RolloutBatch, learning_rate: float, metrics: MetricsBuffer) -> None:
        """Makes one update, unless `begin_batch` has made this one already."""
        if self._has_updated_ahead:
            self._has_updated_ahead = False
            return
        with metrics.phase("critic"):
            loss_batch = LossBatch(batch.sequences(), LossInputs(BatchTree.of(batch)))
            results = self.trainer.step(loss_batch, self._objective, learning_rate)
            metrics.add_means(results, prefix="critic/")

    def _returns(self, batch: RolloutBatch, values: BatchArray) -> BatchArray:
        gamma = ppo_setting(self._config, "gamma")
        lam = ppo_setting(self._config, "gae_lambda")
        return values + gae(batch.token_rewards, values, batch.response_mask, gamma, lam)

    def _loss(self, outputs: Outputs, inputs: LossInputs) -> LossResult:
        batch = inputs.batch.unflatten()
        values = outputs["scores"]
        old_values = jax.lax.stop_gradient(values) if batch.values is None else batch.values
        returns = self._returns(batch, old_values) if batch.returns is None else batch.returns
        arguments = batch.fields() | {
            "values": values,
            "old_values": old_values,
            "returns": returns,
        }
        result = self.loss_fn(**arguments, config=self._config)
        return checked_loss(result, values.shape, name_of(self.loss_fn))
