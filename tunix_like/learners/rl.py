"""The one RL loop: sample, score, assign credit, update. A subclass may replace any public stage."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like import registry
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import Located
from tunix_like.errors import require
from tunix_like.generate.protocol import derive_seed
from tunix_like.objectives import policy, reduce
from tunix_like.rewards.functions import RewardFn, name_of
from tunix_like.rl import rollouts
from tunix_like.rl.batch import Array, RolloutBatch
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.graph import Graph, Node
from tunix_like.training import scoring
from tunix_like.training.feed import Work
from tunix_like.training.loop import Learner
from tunix_like.training.metrics import Tally
from tunix_like.training.objective import Objective
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy, Outputs
from tunix_like.training.reference import Reference, reference_weights
from tunix_like.training.trie import Sequences

LOGGED_GRAPHS = 2
TRAINING, EVALUATION = range(2)


class RLLearner(Learner):
    """Trains `rl_cluster.actor` on rows that have a `prompt`. Their other columns go to the reward functions."""

    config_class: type[AlgorithmConfig] = AlgorithmConfig
    default_learning_rate = 1e-6

    def __init__(
        self,
        rl_cluster: RLCluster,
        algo_config: AlgorithmConfig | None = None,
        reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
        training_config: TrainingConfig | None = None,
        rollout_config: RolloutConfig | None = None,
    ) -> None:
        self.rl_cluster = rl_cluster
        self.algo_config: Any = algo_config or self.config_class()
        self.algo_config.check()
        self.rollout_config = rollout_config or RolloutConfig()
        require(self.rollout_config.temperature > 0, "RL needs a temperature above 0: greedy samples are all alike.")
        self.name = self.algo_config.algo_variant
        self.advantage_estimator = registry.advantage_estimators[self.algo_config.advantage_estimator]
        self.policy_loss_fn = registry.policy_losses[self.algo_config.policy_loss_fn]
        listed = [reward_fns] if callable(reward_fns) or isinstance(reward_fns, str) else list(reward_fns)
        listed += [rl_cluster.reward] if rl_cluster.reward else []
        self.reward_manager = registry.reward_managers[self.algo_config.reward_manager](listed, self.algo_config)
        self.rollouts = rollouts.SingleTurn(rl_cluster, self.rollout_config, self.reward_manager)
        super().__init__(rl_cluster.binding, rl_cluster.tokenizer, training_config)
        if self.algo_config.beta:
            self.reference = Reference(
                reference_weights(rl_cluster.binding, rl_cluster.reference), self.training_config
            )
        self._objective: Objective | None = None

    def flatten(self, graph: Graph) -> list[Node]:
        """The steps of one row's rollouts to learn from."""
        return list(graph.walk())

    def collate_fn(self, steps: Sequence[Node]) -> RolloutBatch:
        return RolloutBatch.from_steps(steps, self.algo_config.mask_truncated)

    def compute_advantages(self, batch: RolloutBatch) -> Array:
        """`[B]` or `[B, T]`. It runs on the host, once for each batch of rollouts."""
        return self.advantage_estimator(**_fields(batch), config=self.algo_config)

    def compute_loss(
        self, new_log_probs: Array, batch: RolloutBatch, advantages: Array
    ) -> tuple[Array, Mapping[str, Any]]:
        """Returns the loss and its metrics. It is compiled, and every array in it is zero outside the response mask.

        `advantages` is `[B, T]`. The loss may be a scalar, a value a row (averaged), or a value a token (averaged by
        `loss_agg_mode`). The importance weight and the KL penalty are added here.
        """
        config, mask = self.algo_config, batch.response_mask
        if config.importance_cap:
            advantages = advantages * policy.importance_weights(
                batch.old_log_probs, batch.sampler_log_probs, config.importance_cap
            )
        result = self.policy_loss_fn(log_probs=new_log_probs, advantages=advantages, **_fields(batch), config=config)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        _check_loss(loss, mask, name_of(self.policy_loss_fn))
        if config.beta:
            penalty = config.beta * policy.kl_k3(new_log_probs, batch.ref_log_probs)
            loss = loss + (penalty if jnp.ndim(loss) == 2 else self._reduce(penalty, mask))
        return loss, metrics

    def _check(self, rows: Sequence[Located]) -> None:
        self.rollouts.check(rows)

    @property
    def _lookahead(self) -> int:
        return 0

    def _prepare(self, work: Work) -> RolloutBatch:
        seeds = [derive_seed(self.training_config.seed, TRAINING, work.step, i) for i in range(len(work.rows))]
        graphs = self._collect(work.rows, self.algo_config.num_generations, seeds, work.tally)
        batch = self.collate_fn([step for graph in graphs for step in self.flatten(graph)])
        if self.reference is not None:
            with work.tally.phase("reference"):
                batch.ref_log_probs = self.reference.log_probs(_sequences(batch), self._temperature)
        return batch

    def _learn(self, batch: RolloutBatch, rate: float, tally: Tally) -> None:
        with tally.phase("update"):
            self._update(batch, rate, tally)

    def _evaluate(self, rows: Sequence[Located], start: int, tally: Tally) -> None:
        """One greedy completion a row."""
        seeds = [derive_seed(self.training_config.seed, EVALUATION, start + i) for i in range(len(rows))]
        self._collect(rows, 1, seeds, tally, temperature=0.0)

    @property
    def _eval_batch_size(self) -> int:
        return max(self.training_config.batch_size * self.algo_config.num_generations, 1024)

    @property
    def _temperature(self) -> float:
        return float(self.rollout_config.temperature)

    def _collect(
        self, rows: Sequence[Located], count: int, seeds: list[int], tally: Tally, **overrides: Any
    ) -> list[Graph]:
        with tally.phase("weight_sync"):
            self.rl_cluster.sync_weights()
        with tally.phase("rollout"):
            graphs = self.rollouts.sample(rows, count, seeds, self.steps_done, **overrides)
        with tally.phase("reward"):
            self.rollouts.score(graphs, tally)
        rollouts.describe(graphs, tally)
        if not tally.samples:
            shown = graphs[: max(LOGGED_GRAPHS, 16 // count)]
            tally.samples = [record for graph in shown for record in rollouts.records(graph)]
        return graphs

    def _update(self, batch: RolloutBatch, rate: float, tally: Tally) -> None:
        if not batch.response_mask.any():
            tally.add("loss", 0.0)
            return
        advantages = self._advantages(batch)
        plan = self.trainer.plan(_sequences(batch, self._rows_that_count(batch, advantages)))
        if self.algo_config.num_iterations > 1:
            actor = self.trainer.binding.for_inference()
            batch.old_log_probs = scoring.score(actor, plan, LogProbs(self._temperature))["log_probs"]
        objective = self._objective = self._objective or self._make_objective(batch, advantages)
        for _ in range(self.algo_config.num_iterations):
            metrics = self.trainer.step(
                plan, LogProbsAndEntropy(self._temperature), objective, (batch, advantages), rate
            )
            for name, value in metrics.items():
                tally.add(name, value, np.max if name == "skipped_steps" else np.mean)

    def _advantages(self, batch: RolloutBatch) -> np.ndarray:
        advantages, mask = np.asarray(self.compute_advantages(batch), np.float32), batch.response_mask
        culprit = (
            f"{type(self).__name__}.compute_advantages"
            if self._replaces("compute_advantages")
            else name_of(self.advantage_estimator)
        )
        require(
            advantages.shape in (mask.shape, mask.shape[:1], (len(mask), 1)),
            f"{culprit} must return advantages of shape {mask.shape[:1]} or {mask.shape}, not {advantages.shape}.",
        )
        advantages = np.where(mask, advantages.reshape(len(mask), -1), 0)
        require(
            np.isfinite(advantages).all(),
            f"{culprit} returned advantages that are not finite. An unscored reward is NaN.",
        )
        return advantages

    def _rows_that_count(self, batch: RolloutBatch, advantages: np.ndarray) -> np.ndarray | None:
        """Rows without advantage add nothing to a built-in loss without KL, so the model need not see them."""
        if (
            self.algo_config.beta
            or self._replaces("compute_loss")
            or self.policy_loss_fn not in policy.PROPORTIONAL_TO_ADVANTAGE
        ):
            return None
        counting = np.count_nonzero(advantages, 1) > 0
        if not counting.any():  # one row still gives the metrics, and the optimizer still takes its step
            counting[batch.response_mask.any(1).argmax()] = True
        return counting

    def _replaces(self, stage: str) -> bool:
        return getattr(getattr(self, stage), "__func__", None) is not getattr(RLLearner, stage)

    def _make_objective(self, batch: RolloutBatch, advantages: np.ndarray) -> Objective:
        """A scalar loss may have averaged over padding, so it gets arrays that are no wider than the batch."""
        outputs = dict.fromkeys(("log_probs", "entropy"), advantages)
        unreduced = jax.eval_shape(lambda *args: self._unreduced_loss(*args)[0], outputs, (batch, advantages))

        def loss(outputs: Outputs, inputs: tuple[RolloutBatch, Array]) -> tuple[Array, Mapping[str, Any]]:
            values, metrics = self._unreduced_loss(outputs, inputs)
            return self._reduce(values, inputs[0].response_mask), metrics

        return Objective(loss, exact_width=unreduced.ndim < 2)

    def _unreduced_loss(self, outputs: Outputs, inputs: tuple[RolloutBatch, Array]) -> tuple[Array, Mapping[str, Any]]:
        batch, advantages, new = copy.copy(inputs[0]), inputs[1], outputs["log_probs"]
        batch.entropy = outputs["entropy"]
        if batch.old_log_probs is None:
            batch.old_log_probs = jax.lax.stop_gradient(new)
        result = self.compute_loss(new, batch, advantages)
        culprit = f"{type(self).__name__}.compute_loss"
        require(isinstance(result, tuple) and len(result) == 2, f"{culprit} must return (loss, metrics).")
        _check_loss(result[0], batch.response_mask, culprit)
        metrics = {"entropy": batch.entropy, "sampler_gap": jnp.abs(batch.old_log_probs - batch.sampler_log_probs)}
        if batch.ref_log_probs is not None:
            metrics["kl"] = policy.kl_k3(new, batch.ref_log_probs)
        return result[0], metrics | dict(result[1])

    def _reduce(self, values: Array, mask: Array) -> Array:
        if jnp.ndim(values) < 2:
            return jnp.mean(values)
        return reduce.aggregate(
            values, mask, self.algo_config.loss_agg_mode, self.rollout_config.max_tokens_to_generate
        )


def _fields(batch: RolloutBatch) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


def _sequences(batch: RolloutBatch, rows: np.ndarray | None = None) -> Sequences:
    mask = batch.response_mask if rows is None else batch.response_mask & rows[:, None]
    return Sequences(batch.token_ids, mask, batch.group_ids)


def _check_loss(loss: Any, mask: Array, culprit: str) -> None:
    require(
        hasattr(loss, "shape") and loss.shape in ((), mask.shape[:1], mask.shape),
        f"{culprit} must give a loss that is a scalar or has shape [B] or [B, T], here {mask.shape}. "
        f"It gave {getattr(loss, 'shape', type(loss).__name__)}.",
    )
