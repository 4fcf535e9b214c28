"""The one RL loop: sample, score, assign credit, update. A subclass may replace any public stage."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tunix_like import digests, registry
from tunix_like.batching.trie import Sequences
from tunix_like.config.checks import listed
from tunix_like.config.rl import AlgorithmConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.data.unused_columns import ANY_COLUMN
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import derive_seed
from tunix_like.learners.base import Learner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.fingerprint import fingerprint
from tunix_like.objectives import policy, reduce
from tunix_like.rewards import functions, user_code
from tunix_like.rewards.functions import RewardFn, name_of
from tunix_like.rewards.workers import Isolated
from tunix_like.rl import losses, summary
from tunix_like.rl.batch import Array, RolloutBatch
from tunix_like.rl.cluster import RLCluster
from tunix_like.rl.early_reference import EarlyReference
from tunix_like.rl.graph import Graph, Node
from tunix_like.rl.rollouts import RolloutInputs, RolloutSource, SingleTurn
from tunix_like.rl.unread_settings import refuse_unread_settings
from tunix_like.runs.feed import Feed, Work
from tunix_like.runs.job import crc
from tunix_like.runs.row_stream import RowStream
from tunix_like.training.objective import Objective
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy
from tunix_like.training.reference import Reference
from tunix_like.training.reward_model import RewardModel

TRAINING, EVALUATION, MINI_BATCHES = range(3)


class RLLearner(Learner):
    """Trains `rl_cluster.actor` on rows that have a `prompt`. Their other columns go to the reward functions.

    `rollouts` makes the rollouts other than one answer to each prompt: `Episodes` or a `TreeSampler`.
    """

    config_class: type[AlgorithmConfig] = AlgorithmConfig
    config_base: type[AlgorithmConfig] | None = (
        None  # if more than `config_class` and its subclasses will do
    )
    default_learning_rate = 1e-6
    method = "rl"

    def __init__(
        self,
        rl_cluster: RLCluster,
        algo_config: AlgorithmConfig | None = None,
        reward_fns: Sequence[RewardFn | str] | RewardFn | str = (),
        training_config: TrainingConfig | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        rollouts: RolloutSource | None = None,
    ) -> None:
        self.rl_cluster, self.rollout_config = rl_cluster, rollout_config or RolloutConfig()
        self.algo_config = algo_config or self.config_class()
        config = self.algo_config
        require(
            isinstance(config, self.config_base or self.config_class),
            f"{type(self).__name__} needs a {self.config_class.__name__}, not a {type(config).__name__}.",
        )
        require(
            any(base.__name__ == config.learner for base in type(self).__mro__),
            f"{type(self).__name__} would leave out a part of {config.algo_variant}. "
            f"A {type(config).__name__} needs {config.learner}.",
        )
        config.check()
        require(
            self.rollout_config.temperature > 0,
            "RL needs a temperature above 0: greedy samples are all alike.",
        )
        require(
            not (config.max_staleness and hosts.several()),
            "On several hosts, max_staleness must be 0.",
        )
        self.name = config.algo_variant
        self.beta = self._configured_beta = config.beta  # PPO may adapt the first
        self._temperature = float(self.rollout_config.temperature)
        self.advantage_estimator = registry.advantage_estimators[config.advantage_estimator]
        self.policy_loss_fn = registry.policy_losses[config.policy_loss_fn]
        self.reward_manager = registry.reward_managers[config.reward_manager](
            listed(reward_fns) + rl_cluster.reward_fns, config
        )
        self.rollouts = (rollouts or SingleTurn()).attached(
            rl_cluster, self.rollout_config, self.reward_manager
        )
        self._refuse_unread_settings()
        self._count = self.rollouts.samples_per_state(config.num_generations)
        require(
            self._count > 1 or not config.compares_samples,
            f"{self.name} compares siblings, so it needs a width of 2.",
        )
        super().__init__(rl_cluster.binding, rl_cluster.tokenizer, training_config)
        if self._needs_reference:
            self.reference = Reference(rl_cluster.reference_weights(), self.training_config)
        if self.rollouts.uses_reference:
            self.rollouts.reference = (
                self.reference.weights if self.reference else rl_cluster.reference_weights()
            )
        self._objective: Objective | None = None
        if config.max_staleness:
            rl_cluster.share_memory(self.trainer)

    def flatten(self, graph: Graph) -> list[Node]:
        """The steps of one row's rollouts to learn from."""
        return graph.steps()

    def collate_fn(self, steps: Sequence[Node]) -> RolloutBatch:
        return RolloutBatch.from_steps(steps, self.algo_config.mask_truncated)

    def compute_advantages(self, batch: RolloutBatch) -> Array:
        """`[B]` or `[B, T]`. It runs on the host, once for each batch of rollouts."""
        return self.advantage_estimator(**batch.fields(), config=self.algo_config)

    def compute_loss(
        self, new_log_probs: Array, batch: RolloutBatch, advantages: Array
    ) -> losses.Result:
        """Returns the loss and its metrics. It is compiled, and `[B, T]` floats in it are zero outside the mask.

        `advantages` is `[B, T]`. The loss may be a scalar, a value a row (averaged), or a value a token (averaged by
        `loss_agg_mode`). The importance weight, the KL penalty and the entropy bonus are applied here.
        """
        config, mask = self.algo_config, batch.response_mask
        if config.importance_cap:
            advantages = advantages * policy.importance_weights(
                batch.old_log_probs, batch.sampler_log_probs, config.importance_cap
            )
        result = self.policy_loss_fn(
            log_probs=new_log_probs, advantages=advantages, **batch.fields(), config=config
        )
        loss, metrics = losses.checked_loss(result, mask, name_of(self.policy_loss_fn))
        terms = [-config.entropy_coef * batch.entropy] if config.entropy_coef else []
        if config.beta and not config.kl_in_reward:
            terms.append(config.beta * policy.kl_k3(new_log_probs, batch.ref_log_probs))
        return loss + sum(
            term if jnp.ndim(loss) == 2 else self._reduce(term, mask) for term in terms
        ), metrics

    def _refuse_unread_settings(self) -> None:
        config, cluster = self.algo_config, self.rl_cluster
        require(
            cluster.reference is None or self._needs_reference or self.rollouts.uses_reference,
            f"The reference would have no effect: {self.name} does not read one with these settings. "
            "Give a beta above 0 where there is a KL penalty, or leave the reference out (--reference null).",
        )
        require(
            not cluster.was_given_critic or config.learner == "PPOLearner",
            f"Only PPO has a critic, not {self.name}.",
        )
        refuse_unread_settings(
            config,
            None if self._replaces("compute_loss") else self.policy_loss_fn,
            None if self._replaces("compute_advantages") else self.advantage_estimator,
        )

    def _apply_algo_config(self) -> None:
        config = self.algo_config
        require(
            self.reference or not self._needs_reference,
            "beta was 0 when the learner was made, so it has no reference. Make a new learner on the same model.",
        )
        self._objective = None
        self.__dict__.pop("_early_reference", None)
        if config.beta != self._configured_beta:
            self.beta = self._configured_beta = config.beta

    @property
    def _columns_asked_for(self) -> Collection[str]:
        if not isinstance(self.rollouts, SingleTurn) or not user_code.is_built_in(
            self.reward_manager
        ):
            return [ANY_COLUMN]
        signatures = map(functions.signature, self.reward_manager.reward_fns)
        parameters = [
            parameter for signature in signatures for parameter in signature.parameters.values()
        ]
        parameters = [
            parameter for parameter in parameters if parameter.name != "_"
        ]  # which by custom is not read
        return [
            ANY_COLUMN if parameter.kind is parameter.VAR_KEYWORD else parameter.name
            for parameter in parameters
        ]

    @property
    def _needs_reference(self) -> bool:
        return bool(self.algo_config.beta)

    @property
    def _lookahead(self) -> int:
        return self.algo_config.max_staleness

    @property
    def _eval_batch_size(self) -> int:
        return max(self.training_config.batch_size * self._count, 1024)

    def _check(self, rows: Sequence[LocatedRow]) -> None:
        self.rollouts.check(rows)

    def _start_rehearsal(self) -> list[Any]:
        require(
            isinstance(self.rollouts, SingleTurn)
            and isinstance(self.rl_cluster.rollout_engine, Engine),
            "A dry run has no real text to give an environment or a tree, and no weights for an engine of your own. "
            "Leave those out, and set max_tokens_to_generate to the length of a whole episode.",
        )
        return [self.rl_cluster.rollout_weights(lasting=True) for _ in range(self._lookahead)]

    def _job(self, rows: Rows) -> dict[str, Any]:
        options = [
            functions.options_of(fn) for fn in self.reward_manager.reward_fns
        ]  # one may be a service's key
        models = [
            fn.weights for fn in self.reward_manager.reward_fns if isinstance(fn, RewardModel)
        ]
        return super()._job(rows) | {
            "reward options": crc(options),
            "reward models": list(map(fingerprint, models)),
        }

    def _code(self) -> dict[str, Any]:
        code: dict[str, Any] = {
            "advantage estimator": self.advantage_estimator,
            "policy loss": self.policy_loss_fn,
            "reward manager": type(self.reward_manager),
            "rollouts' class": type(self.rollouts),
        }
        for i, fn in enumerate(self.reward_manager.reward_fns):
            name = f"reward {name_of(fn)}"
            code[f"{name} {i + 1}" if name in code else name] = (
                fn.fn if isinstance(fn, Isolated) else fn
            )
        code |= {
            f"rollouts' {name}": value
            for name, value in self._rollout_settings.items()
            if not _is_plain(value)
        }
        return super()._code() | code

    def _yardstick(self, held_out: Rows | None) -> int | None:
        rows = super()._yardstick(held_out)
        rewards = [[name_of(fn), functions.options_of(fn)] for fn in self.reward_manager.reward_fns]
        return rows and digests.of_data([rows, crc(rewards), self.algo_config.reward_weights])

    @functools.cached_property
    def _rollout_settings(self) -> dict[str, Any]:
        return self.rollouts.settings()

    def _settings(self) -> dict[str, Any]:
        rewards = {"rewards": [name_of(fn) for fn in self.reward_manager.reward_fns]}
        rollouts = {
            f"rollouts.{name}": value
            for name, value in self._rollout_settings.items()
            if _is_plain(value)
        }
        return super()._settings() | rewards | {"rollouts": type(self.rollouts).__name__} | rollouts

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"beta": self.beta}

    def _restore(self, arrays: dict[str, Any], state: dict[str, Any], stream: RowStream) -> None:
        super()._restore(arrays, state, stream)
        if (
            getattr(self.algo_config, "kl_target", None)
            and state["job"]["beta"] == self.algo_config.beta
        ):
            self.beta = state["beta"]

    def _feed(self) -> Feed:
        if (
            self.rollouts.is_busy
        ):  # an earlier run left behind a thread that hangs in the user's code
            self.rollouts = self.rollouts.attached(
                self.rl_cluster, self.rollout_config, self.reward_manager
            )
        return super()._feed()

    def _begin(self, work: Work) -> None:
        super()._begin(work)
        work.metrics_buffer.rows_used += len(work.rows)
        with work.metrics_buffer.phase("weight_sync"):
            work.weights, work.version = (
                self.rl_cluster.rollout_weights(lasting=self._lookahead > 0),
                self.steps_done,
            )
        work.metrics_buffer.add("staleness", work.step - work.version)

    def _collect(self, work: Work) -> list[Graph]:
        """The scored rollouts of one step."""
        return self._sample(work, work.rows, 0)

    def _seeds(self, step: int, attempt: int, indices: Iterable[int]) -> list[int]:
        return [derive_seed(self.training_config.seed, TRAINING, step, attempt, i) for i in indices]

    def _preview(self, step: int, rows: dict[int, LocatedRow]) -> None:
        self.rollouts.preview(list(rows.values()), self._seeds(step, 0, rows), self._count)

    def _sample(self, work: Work, rows: Sequence[LocatedRow], attempt: int) -> list[Graph]:
        draw = RolloutInputs(
            rows,
            self._seeds(work.step, attempt, range(len(rows))),
            self._count,
            work.weights,
            work.version,
            work.metrics_buffer,
        )
        if self._early_reference:
            draw = dataclasses.replace(draw, on_sampled=self._early_reference.start)
        graphs = self.rollouts.collect(draw)
        summary.describe(graphs, work.metrics_buffer)
        return graphs

    def _evaluate(
        self, rows: Sequence[LocatedRow], start: int, metrics_buffer: MetricsBuffer
    ) -> None:
        """One greedy rollout a row."""
        seeds = [
            derive_seed(self.training_config.seed, EVALUATION, start + i) for i in range(len(rows))
        ]
        draw = RolloutInputs(
            rows,
            seeds,
            1,
            self.rl_cluster.rollout_weights(),
            self.steps_done,
            metrics_buffer,
            greedy=True,
        )
        summary.describe(self.rollouts.collect(draw), metrics_buffer)

    def _prepare(self, work: Work) -> RolloutBatch | None:
        with self._early_reference or contextlib.nullcontext():
            steps = [step for graph in self._collect(work) for step in self.flatten(graph)]
            if not steps or not (batch := self.collate_fn(steps)).response_mask.any():
                work.metrics_buffer.add("loss", 0.0)
                return None
            if self.reference is not None:
                with work.metrics_buffer.phase("reference"):
                    early = self._early_reference and self._early_reference.log_probs(
                        batch.sequences()
                    )
                    batch.ref_log_probs = (
                        self._reference_log_probs(batch.sequences()) if early is None else early
                    )
        return batch

    def _reference_log_probs(self, sequences: Sequences) -> np.ndarray:
        assert self.reference
        if (
            self._lookahead or self.algo_config.num_mini_batches > 1
        ):  # the next update is not on this very batch
            return self.reference.log_probs(sequences, self._temperature)
        return self.reference.log_probs_for(self.trainer, sequences, self._temperature)

    @functools.cached_property
    def _early_reference(self) -> EarlyReference | None:
        """It serves where every sample will be trained on as it is, and nothing else wants the devices meanwhile."""
        keeps_all = not (
            self.algo_config.mask_truncated or any(map(self._replaces, ("_collect", "flatten")))
        )
        scores_on_device = any(isinstance(fn, RewardModel) for fn in self.reward_manager.reward_fns)
        if self.reference and keeps_all and not (self._lookahead or scores_on_device):
            return EarlyReference(self._reference_log_probs)
        return None

    def _learn(self, batch: RolloutBatch, rate: float, metrics_buffer: MetricsBuffer) -> None:
        config = self.algo_config
        if config.num_iterations * config.num_mini_batches > 1:
            with metrics_buffer.phase("update"):
                batch.old_log_probs = self.trainer.score(
                    batch.sequences(), LogProbs(self._temperature)
                )["log_probs"]
        self._assess(batch, metrics_buffer)
        culprit = (
            self.compute_advantages
            if self._replaces("compute_advantages")
            else self.advantage_estimator
        )
        with metrics_buffer.phase("update"):
            advantages = losses.checked_advantages(
                self.compute_advantages(batch), batch, name_of(culprit)
            )
        rng = np.random.default_rng(
            derive_seed(self.training_config.seed, MINI_BATCHES, self.steps_done)
        )
        for _ in range(config.num_iterations):
            for groups in np.array_split(
                rng.permutation(np.unique(batch.group_ids)), config.num_mini_batches
            ):
                if batch.response_mask[rows := np.isin(batch.group_ids, groups)].any():
                    self._update(batch.take(rows), advantages[rows], rate, metrics_buffer)

    def _assess(self, batch: RolloutBatch, metrics_buffer: MetricsBuffer) -> None:
        """Completes the batch before credit is assigned."""
        if self.algo_config.kl_in_reward and batch.ref_log_probs is not None:
            penalty = self.beta * batch.log_ratios()
            batch.token_rewards, batch.rewards = (
                batch.token_rewards - penalty,
                batch.rewards - penalty.sum(1),
            )

    def _update(
        self,
        batch: RolloutBatch,
        advantages: np.ndarray,
        rate: float,
        metrics_buffer: MetricsBuffer,
    ) -> None:
        inputs, readout = (batch, advantages), LogProbsAndEntropy(self._temperature)
        self._objective = self._objective or losses.objective(
            self.compute_loss, self._reduce, self._built_in_loss
        )
        with metrics_buffer.phase("update"):
            plan = self.trainer.plan(batch.sequences(self._rows_that_count(batch, advantages)))
            metrics_buffer.add_all(self.trainer.step(plan, readout, self._objective, inputs, rate))

    @property
    def _built_in_loss(self) -> bool:
        return (
            not self._replaces("compute_loss")
            and self.policy_loss_fn in policy.PROPORTIONAL_TO_ADVANTAGE
        )

    def _rows_that_count(self, batch: RolloutBatch, advantages: np.ndarray) -> np.ndarray | None:
        """Rows without advantage add nothing to a built-in loss without other terms, so the model need not see them."""
        if not self._built_in_loss or self.algo_config.has_token_terms:
            return None
        counting = np.count_nonzero(advantages, 1) > 0
        if (
            not counting.any()
        ):  # one row still gives the metrics, and the optimizer still takes its step
            counting[batch.response_mask.any(1).argmax()] = True
        return counting

    def _replaces(self, stage: str) -> bool:
        return getattr(getattr(self, stage), "__func__", None) is not getattr(RLLearner, stage)

    def _reduce(self, values: Array, mask: Array) -> Array:
        if (
            jnp.ndim(values) == 1 and self.algo_config.mask_truncated
        ):  # the masked rows are no part of the mean
            return reduce.token_mean(values[:, None], mask.any(1, keepdims=True))
        if jnp.ndim(values) < 2:
            return jnp.mean(values)
        return reduce.aggregate(
            values, mask, self.algo_config.loss_agg_mode, self.rollout_config.max_tokens_to_generate
        )


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)
