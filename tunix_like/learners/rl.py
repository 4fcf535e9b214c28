"""The one RL loop. A step goes through five hooks, and a subclass may replace any of them.

rows --collect_rollouts--> graphs --flatten--> steps --collate_fn--> batch
batch --compute_advantages--> advantages --compute_loss--> the update
"""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tunix_like import digests, registry
from tunix_like.batching.sequences import Sequences
from tunix_like.config.checks import listed
from tunix_like.config.rl import AlgorithmConfig, OnlinePreferenceConfig
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.data.unused_columns import ANY_COLUMN
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import derive_seed
from tunix_like.learners import reward_fns as rewards
from tunix_like.learners.base import LEAST_SAMPLING_BATCH, Learner, learner_class_of, tracing_step
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.language_model import LanguageModel
from tunix_like.objectives import policy, reduce
from tunix_like.objectives.results import checked_loss
from tunix_like.rewards import functions
from tunix_like.rewards.functions import RewardFn, name_of
from tunix_like.rewards.workers import Isolated
from tunix_like.rl import losses, summary
from tunix_like.rl.batch import (
    ROLLOUTS,
    RolloutBatch,
    check_batch,
    mask_out_truncated,
    scored_parts,
    take,
)
from tunix_like.rl.cluster import RLCluster, Role
from tunix_like.rl.critic import Critic, needs_critic
from tunix_like.rl.early_reference import EarlyReference
from tunix_like.rl.graph import Graph
from tunix_like.rl.kl_penalty import KLPenalty
from tunix_like.rl.rollouts import RolloutInputs, RolloutSource, SingleTurn
from tunix_like.rl.unread_settings import refuse_unread_settings
from tunix_like.runs.feed import Feed, PendingStep
from tunix_like.runs.job import crc
from tunix_like.training.objective import LossResult, Objective
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy, Outputs
from tunix_like.training.reference import Reference, reference_model
from tunix_like.training.reward_model import RewardModel

HOOKS = ("collect_rollouts", "flatten", "collate_fn", "compute_advantages", "compute_loss")
# Seeds for these three purposes come from separate series.
TRAINING, EVALUATION, MINI_BATCHES = range(3)


class RLLearner(Learner):
    """Trains `rl_cluster.actor` on rows that have a `prompt`.

    Args:
        reward_fns: Functions, or the names of scorers. They get the rows' other columns.
        rollouts: `Episodes` or a `TreeSampler`, for other rollouts than one answer to a prompt.
    """

    config_class: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    default_learning_rate = 1e-6
    # A policy loss is near zero by construction, whatever is learned, so it is not shown.
    shown_metrics = (
        "reward",
        "rewards/",
        "completion_length",
        "kl",
        "entropy",
        "margin",
        "critic/explained_variance",
    )
    rollout_config: RolloutConfig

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
        self.rl_cluster = rl_cluster
        self.rollout_config = rollout_config or RolloutConfig()
        self.algo_config = config = algo_config or self.config_class()
        self._check_config()
        self.advantage_estimator = registry.advantage_estimators[config.advantage_estimator]
        self.policy_loss_fn = registry.policy_losses[config.policy_loss_fn]
        manager_class = registry.reward_managers[config.reward_manager]
        self.reward_manager = manager_class(listed(reward_fns) + rl_cluster.reward_fns, config)
        source = rollouts or SingleTurn()
        self.rollouts = source.attached(rl_cluster, self.rollout_config, self.reward_manager)
        self._group_size = self.rollouts.samples_per_state(config.num_generations)
        self._refuse_unread_settings()

        actor = rl_cluster.models[Role.ACTOR]
        super().__init__(rl_cluster.actor, actor, rl_cluster.tokenizer, training_config)
        self._averaging = losses.LossAveraging(config, self.rollout_config.max_tokens_to_generate)
        self._objective: Objective | None = None
        self._kl_penalty = KLPenalty(config)
        self.train_state.stateful.append(self._kl_penalty)
        self._make_reference()
        self._make_critic()
        if config.max_staleness:
            for trainer in self.train_state.trainers.values():
                rl_cluster.share_memory(trainer)

    # The hooks, in the order in which a step calls them.

    def collect_rollouts(self, step: PendingStep) -> list[Graph]:
        """Returns the scored rollouts of one step. It may call `sample_rollouts` many times."""
        return self.sample_rollouts(step, step.rows)

    def flatten(self, graph: Graph) -> Sequence[Any]:
        """Returns what to learn from in one row's rollouts. By default, that is its steps."""
        return graph.steps()

    def collate_fn(self, steps: Sequence[Any]) -> Any:
        """Returns one batch of all that `flatten` gave: a `RolloutBatch`, or your own dataclass.

        Here, as in `Graph.steps`, a "step" is a node to learn from, and not a training step.
        """
        return RolloutBatch.from_steps(steps)

    def compute_advantages(self, batch: Any) -> Any:
        """Returns `[B]` or `[B, T]` advantages. It runs on the host, once for each batch."""
        if not isinstance(batch, RolloutBatch):
            return None
        return self.advantage_estimator(**batch.fields(), config=self.algo_config)

    def compute_loss(self, new_log_probs: Any, batch: Any, advantages: Any) -> Any:
        """Returns the loss, or the loss and a dict of metrics. It is compiled.

        The loss may have a value for each token (averaged by `loss_agg_mode`), for each sequence
        or pair (averaged), or be a scalar. This one is the registered policy loss, with the
        importance weight, the KL penalty and the entropy bonus.

        Args:
            new_log_probs: `[B, T]`, with gradient. For your own dataclass, it is a dict with such
                an array for each `SequenceBatch` field.
            advantages: `[B, T]`. For your own dataclass, it is what `compute_advantages` gave.
        """
        config = self.algo_config
        if config.importance_cap:
            advantages = advantages * policy.importance_weights(
                batch.old_log_probs, batch.sampler_log_probs, config.importance_cap
            )
        result = self.policy_loss_fn(
            log_probs=new_log_probs, advantages=advantages, **batch.fields(), config=config
        )
        loss, metrics = checked_loss(result, new_log_probs.shape, name_of(self.policy_loss_fn))
        if not config.has_token_terms:
            return loss, metrics

        terms = jnp.zeros_like(new_log_probs)
        if config.entropy_coef:
            terms -= config.entropy_coef * batch.entropy
        if config.beta and not config.kl_in_reward:
            terms += config.beta * policy.kl_k3(new_log_probs, batch.ref_log_probs)
        return _add_token_terms(loss, terms, batch), metrics

    # What hooks may use.

    @property
    def needs_reference(self) -> bool:
        """Whether a reference is built, and batches get `ref_log_probs`. It may be replaced."""
        return bool(self.algo_config.beta)

    @property
    def beta(self) -> float:
        """The weight of a KL penalty in the rewards, which a `kl_target` adapts."""
        return self._kl_penalty.beta

    def sample_rollouts(self, step: PendingStep, rows: Sequence[LocatedRow]) -> list[Graph]:
        """Returns a scored graph for each row, and logs their metrics. Each call draws afresh."""
        assert step.rollout_model is not None
        early_reference = self._early_reference
        inputs = RolloutInputs(
            rows=rows,
            seeds=self._seeds(step.index, step.sampling_rounds, range(len(rows))),
            count=self._group_size,
            model=step.rollout_model,
            version=step.version,
            metrics_buffer=step.metrics,
            on_sampled=early_reference.start if early_reference else None,
        )
        step.sampling_rounds += 1
        graphs = self.rollouts.collect(inputs)
        summary.describe(graphs, step.metrics)
        return graphs

    # From rows to a batch.

    def _begin_step(self, step: PendingStep) -> None:
        super()._begin_step(step)
        step.metrics.rows_used += len(step.rows)
        with step.metrics.phase("weight_sync"):
            step.rollout_model = self._rollout_model(outlives_update=self._lookahead > 0)
        step.version = self.steps_done
        step.metrics.add("staleness", step.index - step.version)

    def _rollout_model(self, outlives_update: bool = False) -> LanguageModel:
        actor = self.trainer.frozen_copy() if outlives_update else self.trainer.compute_copy()
        return self.rl_cluster.place(actor, Role.ROLLOUT)

    def _prepare_batch(self, step: PendingStep) -> Any:
        with self._early_reference or contextlib.nullcontext():
            items = [item for graph in self.collect_rollouts(step) for item in self.flatten(graph)]
            batch = self._checked(self.collate_fn(items)) if items else None
            if batch is None or not _has_targets(batch):
                step.metrics.add("loss", 0.0)
                return None
            if self.reference is not None:
                with step.metrics.phase("reference"):
                    self._add_reference_log_probs(self.reference, batch)
        return batch

    def _checked(self, batch: Any) -> Any:
        """Returns what `collate_fn` gave, once it is checked and `mask_truncated` has acted."""
        check_batch(batch, self.trainer.model.vocab_size)
        if self.algo_config.mask_truncated:
            for part in scored_parts(batch).values():
                mask_out_truncated(part)
        if not isinstance(batch, RolloutBatch):
            name = type(batch).__name__
            require(
                self._replaces("compute_loss"),
                f"The built-in compute_loss needs a RolloutBatch. Replace it to use a {name}.",
            )
            require(
                self.critic is None and not (self.algo_config.kl_in_reward and self.reference),
                f"A critic, or a KL penalty in the rewards, needs a RolloutBatch and not a {name}.",
            )
        return batch

    def _add_reference_log_probs(self, reference: Reference, batch: Any) -> None:
        parts = scored_parts(batch)
        if parts.keys() != {ROLLOUTS}:
            for part in parts.values():
                part.ref_log_probs = reference.log_probs(part.sequences(), self._temperature)
            return
        sequences = batch.sequences()
        early = self._early_reference.log_probs(sequences) if self._early_reference else None
        batch.ref_log_probs = self._reference_log_probs(sequences) if early is None else early

    def _reference_log_probs(self, sequences: Sequences) -> Float[np.ndarray, "b t"]:
        assert self.reference
        is_next_update = not self._lookahead and self.algo_config.num_mini_batches == 1
        if is_next_update:
            return self.reference.log_probs_before_step(self.trainer, sequences, self._temperature)
        return self.reference.log_probs(sequences, self._temperature)

    @functools.cached_property
    def _early_reference(self) -> EarlyReference | None:
        """It serves where every sample is trained on as it is, and the devices would be idle."""
        if self.reference is None or self._lookahead or self.algo_config.mask_truncated:
            return None
        if self._replaces("collect_rollouts") or self._replaces("flatten") or self._reward_models:
            return None
        return EarlyReference(self._reference_log_probs)

    def _seeds(self, step: int, sampling_round: int, indices: Iterable[int]) -> list[int]:
        seed = self.training_config.seed
        return [derive_seed(seed, TRAINING, step, sampling_round, i) for i in indices]

    def _prefetch(self, index: int, rows: dict[int, LocatedRow]) -> None:
        self.rollouts.prefetch(list(rows.values()), self._seeds(index, 0, rows), self._group_size)

    # From a batch to updates.

    def _learn(self, batch: Any, metrics: MetricsBuffer) -> None:
        config = self.algo_config
        if config.num_iterations * config.num_mini_batches > 1:
            # With a single update, the old log-probs are the new ones, and cost no pass.
            with metrics.phase("update"):
                for part in scored_parts(batch).values():
                    outputs = self.trainer.score(part.sequences(), LogProbs(self._temperature))
                    part.old_log_probs = outputs["log_probs"]
        if config.kl_in_reward and self.reference:
            self._kl_penalty.subtract_from_rewards(batch)
        if self.critic:
            # A completion without a score has no return to learn from.
            batch.response_mask = batch.response_mask & ~np.isnan(batch.rewards)[:, None]
            self.critic.begin_batch(batch, self._learning_rate(self.critic.trainer), metrics)
            if batch.response_mask.any():
                metrics.add("beta", self.beta)
                self._kl_penalty.adapt(batch)
        with metrics.phase("update"):
            advantages = self._advantages(batch)

        for is_kept in self._mini_batches(batch):
            mini_batch = take(batch, is_kept)
            if not _has_targets(mini_batch):
                continue
            is_per_sequence = np.shape(advantages)[:1] == is_kept.shape
            self._update(
                mini_batch, advantages[is_kept] if is_per_sequence else advantages, metrics
            )
            if self.critic:
                self.critic.update(mini_batch, self._learning_rate(self.critic.trainer), metrics)

    def _advantages(self, batch: Any) -> Any:
        result = self.compute_advantages(batch)
        if not isinstance(batch, RolloutBatch):
            return None if result is None else np.asarray(result, np.float32)
        is_own_hook = self._replaces("compute_advantages")
        source = self.compute_advantages if is_own_hook else self.advantage_estimator
        return losses.checked_advantages(result, batch, name_of(source))

    def _mini_batches(self, batch: Any) -> Iterator[Bool[np.ndarray, " b"]]:
        """Yields the sequences of each update. The groups are shuffled anew for each pass."""
        config = self.algo_config
        parts = list(scored_parts(batch).values())
        group_ids = parts[0].group_ids
        require(
            config.num_mini_batches == 1 or all(len(p.token_ids) == len(group_ids) for p in parts),
            "num_mini_batches above 1 needs equally many sequences in each part of the batch.",
        )
        seed = derive_seed(self.training_config.seed, MINI_BATCHES, self.steps_done)
        rng = np.random.default_rng(seed)
        for _ in range(config.num_iterations):
            shuffled = rng.permutation(np.unique(group_ids))
            for groups in np.array_split(shuffled, config.num_mini_batches):
                yield np.isin(group_ids, groups)

    def _update(self, batch: Any, advantages: Any, metrics: MetricsBuffer) -> None:
        with metrics.phase("update"):
            if isinstance(batch, RolloutBatch):
                batch.token_weights = self._averaging.token_weights(batch.response_mask)
                batch.sequence_count = np.float32(
                    self._averaging.is_counted(batch.response_mask).sum()
                )
            is_needed = self._needed_rollouts(batch, advantages)
            loss_batch = losses.loss_batch(batch, advantages, self.steps_done, is_needed)
            rate = self._learning_rate(self.trainer)
            metrics.add_means(self.trainer.step(loss_batch, self._current_objective(), rate))

    def _needed_rollouts(self, batch: Any, advantages: Any) -> Bool[np.ndarray, " b"] | None:
        """Returns the sequences that the model must see, or None for all.

        One without any advantage adds nothing to a built-in loss that has no other terms.
        """
        is_proportional = self.policy_loss_fn in policy.PROPORTIONAL_TO_ADVANTAGE
        if (
            self._replaces("compute_loss")
            or not is_proportional
            or self.algo_config.has_token_terms
        ):
            return None
        is_needed = advantages.any(1)
        if not is_needed.any():  # One still gives the metrics, and the optimizer takes its step.
            is_needed[batch.response_mask.any(1).argmax()] = True
        return is_needed

    def _current_objective(self) -> Objective:
        if self._objective is None:
            is_users = not all(map(registry.is_built_in, [self.compute_loss, self.policy_loss_fn]))
            preference_loss = self._preference_loss
            has_users_pair_loss = preference_loss and not registry.is_built_in(preference_loss)
            self._objective = Objective(
                readout=LogProbsAndEntropy(self._temperature),
                loss=self._loss,
                weights=self._averaging.weights,
                known_separable=not (is_users or has_users_pair_loss),
                # A user's loss may count padding, as `advantages.mean()` does. A preference loss
                # can't, since it gets only sums.
                exact_width=is_users,
            )
        return self._objective

    def _loss(self, outputs: dict[str, Outputs], inputs: losses.LossInputs) -> LossResult:
        with tracing_step(inputs.step):
            return losses.policy_loss(self.compute_loss, outputs, inputs)

    def _evaluate_rows(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> None:
        """Samples one greedy rollout for each row."""
        seed = self.training_config.seed
        seeds = [derive_seed(seed, EVALUATION, start + i) for i in range(len(rows))]
        model = self._rollout_model()
        inputs = RolloutInputs(rows, seeds, 1, model, self.steps_done, metrics, greedy=True)
        summary.describe(self.rollouts.collect(inputs), metrics)

    # Setting up, and checks.

    def _make_reference(self) -> None:
        if not (self.needs_reference or self.rollouts.uses_reference):
            return
        model = reference_model(self.trainer, self.rl_cluster.models.get(Role.REFERENCE))
        model = self.rl_cluster.place(model, Role.REFERENCE)
        if self.needs_reference:
            self.reference = Reference(model, self.training_config)
        if self.rollouts.uses_reference:
            self.rollouts.reference = model

    def _make_critic(self) -> None:
        self.critic: Critic | None = None
        self._critic_weights = None
        if needs_critic(self.algo_config, self.advantage_estimator):
            model = self.rl_cluster.critic_model(set(self.trainer.trained))
            self.critic = Critic(model, self.trainer, self._averaging)
            self.train_state.trainers["critic"] = self.critic.trainer
            self._critic_weights = fingerprint(model) if self.training_config.saves else None

    def _check_config(self) -> None:
        config = self.algo_config
        name = type(self).__name__
        require(
            self._is_own_config(config),
            f"{name} needs a {self.config_class.__name__}, not a {type(config).__name__}.",
        )
        intended = learner_class_of(config)
        needs_own_hooks = any(
            getattr(intended, hook) is not getattr(RLLearner, hook) for hook in HOOKS
        )
        require(
            isinstance(self, intended) or not needs_own_hooks,
            f"{name} would leave out a part of {config.algo_variant}. "
            f"A {type(config).__name__} needs {config.learner}.",
        )
        config.check()
        require(
            self.rollout_config.temperature > 0,
            "RL needs a temperature above 0: greedy samples are all alike.",
        )
        require(
            not (config.max_staleness and hosts.is_multi_host()),
            "On several hosts, max_staleness must be 0.",
        )

    def _refuse_unread_settings(self) -> None:
        config = self.algo_config
        given = self.rl_cluster.models
        require(
            Role.REFERENCE not in given or self.needs_reference or self.rollouts.uses_reference,
            f"The reference would have no effect: {self.name} does not read one with these "
            "settings. Give a beta above 0 where there is a KL penalty, or leave the reference "
            "out (--reference null).",
        )
        require(
            Role.CRITIC not in given or needs_critic(config, self.advantage_estimator),
            f"Only PPO has a critic, not {self.name}. The estimator 'gae' would give it one.",
        )
        require(
            self._group_size > 1 or not config.compares_samples,
            f"{self.name} compares siblings, so it needs a width of 2.",
        )
        refuse_unread_settings(
            config,
            None if self._replaces("compute_loss") else self.policy_loss_fn,
            None if self._replaces("compute_advantages") else self.advantage_estimator,
        )

    def _apply_algo_config(self) -> None:
        require(
            self.reference or not self.needs_reference,
            "beta was 0 when the learner was made, so it has no reference. "
            "Make a new learner on the same model.",
        )
        self._objective = None
        self.__dict__.pop("_early_reference", None)
        self._kl_penalty.apply_config()
        if self.critic:
            self.critic.apply_config()

    def _check_rows(self, rows: Sequence[LocatedRow]) -> None:
        self.rollouts.check(rows)

    def _preview(self, row: LocatedRow) -> list[str]:
        if not isinstance(self.rollouts, SingleTurn):  # An environment makes the prompt.
            return []
        prompter = self.rollouts.prompter
        return [
            prompter.codec.decode(ids, keep_control=True) for ids in prompter.encode_rows([row])
        ]

    def _begin_rehearsal(self) -> list[LanguageModel]:
        has_own_engine = not isinstance(self.rl_cluster.rollout_engine, Engine)
        require(
            isinstance(self.rollouts, SingleTurn) and not has_own_engine,
            "A dry run has no real text to give an environment or a tree, and no weights for an "
            "engine of your own. Leave those out, and set max_tokens_to_generate to the length of "
            "a whole episode.",
        )
        return [self._rollout_model(outlives_update=True) for _ in range(self._lookahead)]

    def _feed(self) -> Feed:
        if self.rollouts.is_busy:  # An earlier run left a thread that hangs in the user's code.
            self.rollouts = self.rollouts.attached(
                self.rl_cluster, self.rollout_config, self.reward_manager
            )
        return super()._feed()

    def _replaces(self, hook: str) -> bool:
        """Returns whether a subclass, or an attribute, has taken the place of a hook."""
        return getattr(getattr(self, hook), "__func__", None) is not getattr(RLLearner, hook)

    @property
    def _temperature(self) -> float:
        return float(self.rollout_config.temperature)

    @property
    def _lookahead(self) -> int:
        return self.algo_config.max_staleness

    @property
    def _eval_batch_size(self) -> int:
        return max(self.resolved_settings.batch_size * self._group_size, LEAST_SAMPLING_BATCH)

    @property
    def _reward_models(self) -> list[RewardModel]:
        return [fn for fn in self.reward_manager.reward_fns if isinstance(fn, RewardModel)]

    @property
    def _preference_loss(self) -> Any:
        if isinstance(self.algo_config, OnlinePreferenceConfig):
            return registry.preference_losses[self.algo_config.loss_fn]
        return None

    @property
    def _columns_asked_for(self) -> Collection[str]:
        if not isinstance(self.rollouts, SingleTurn) or not registry.is_built_in(
            self.reward_manager
        ):
            return [ANY_COLUMN]
        return rewards.columns_read(self.reward_manager.reward_fns)

    # What identifies the job.

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        settings["rewards"] = [name_of(fn) for fn in self.reward_manager.reward_fns]
        settings["rollouts"] = type(self.rollouts).__name__
        for name, value in self._rollout_settings.items():
            if _is_plain(value):
                settings[f"rollouts.{name}"] = value
        return settings

    def _fingerprints(self) -> dict[str, Any]:
        fingerprints = super()._fingerprints()
        # The options are digested, since one of them may be a service's key.
        options = [functions.options_of(fn) for fn in self.reward_manager.reward_fns]
        fingerprints["reward options"] = crc(options)
        fingerprints["reward models"] = [fingerprint(fn.model) for fn in self._reward_models]
        if self.critic:
            fingerprints["critic"] = self._critic_weights
        return fingerprints

    def _user_code(self) -> dict[str, Any]:
        code = super()._user_code() | {
            "advantage estimator": self.advantage_estimator,
            "policy loss": self.policy_loss_fn,
            "reward manager": type(self.reward_manager),
            "rollouts' class": type(self.rollouts),
        }
        for number, fn in enumerate(self.reward_manager.reward_fns, 1):
            name = f"reward {name_of(fn)}"
            if name in code:
                name += f" {number}"
            code[name] = fn.fn if isinstance(fn, Isolated) else fn
        for name, value in self._rollout_settings.items():
            if not _is_plain(value):
                code[f"rollouts' {name}"] = value
        if self.critic:
            code["value loss"] = self.critic.loss_fn
        if self._preference_loss:
            code["preference loss"] = self._preference_loss
        return code

    def _evaluation_digest(self, held_out: Rows) -> int:
        rows = super()._evaluation_digest(held_out)
        reward_fns = rewards.digest(self.reward_manager.reward_fns)
        return digests.of_data([rows, reward_fns, self.algo_config.reward_weights])

    @functools.cached_property
    def _rollout_settings(self) -> dict[str, Any]:
        return self.rollouts.settings()


def _add_token_terms(loss: Array, terms: Float[Array, "b t"], batch: RolloutBatch) -> Array:
    """Adds terms to a loss of any shape, so that they are averaged by `loss_agg_mode`."""
    if loss.ndim == 2:
        return loss + terms
    shares = reduce.sequence_sums(terms, batch.response_mask) * batch.token_weights
    if loss.ndim == 0:
        return loss + shares.sum()
    # The shares add up to the average already, so this cancels the mean over the sequences.
    return loss + shares * batch.sequence_count


def _has_targets(batch: object) -> bool:
    return any(part.response_mask.any() for part in scored_parts(batch).values())


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)
