"""Distillation from a teacher, on given answers or on the student's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from tunix_like.batching.packing import MicroBatch
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.supervised import DistillConfig, Divergence
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, derive_seed
from tunix_like.generate.sampler import Prompter
from tunix_like.kernels import remat
from tunix_like.kernels.head import token_log_probs
from tunix_like.learners.supervised import EncodedRow, SupervisedBatch, SupervisedLearner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models import copies
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import Head
from tunix_like.models.modules import Hidden
from tunix_like.models.own_model import as_language_model
from tunix_like.objectives import distillation
from tunix_like.runs.feed import PendingStep
from tunix_like.training import passes
from tunix_like.training.objective import LossResult
from tunix_like.training.readouts import Outputs, PerChunk, Readout, Targets

OUTPUT_NAMES = ("divergence", "log_probs")
# Seeds for training and for evaluation come from separate series.
TRAINING, EVALUATION = range(2)


class DistillLearner(SupervisedLearner):
    """Trains `model` toward `teacher`, which must have the same vocabulary and the same mesh."""

    config_class = DistillConfig
    default_learning_rate = 2e-5

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: DistillConfig | None = None,
        training_config: TrainingConfig | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        teacher: nnx.Module,
    ) -> None:
        self.rollout_config = rollout_config = rollout_config or RolloutConfig()
        super().__init__(model, tokenizer, algo_config, training_config)
        if not self.algo_config.on_policy_share:
            rollout_config.refuse_sampling_settings(
                "at on_policy_share=0, where nothing is sampled"
            )

        student = self.trainer.model
        teacher = as_language_model(teacher, tokenizer, student.mesh)
        teacher.require_language_head()
        require(
            not teacher.shares_variables_with(student),
            "The teacher is the very model being trained. Load it a second time.",
        )
        require(
            teacher.mesh == student.mesh, "The teacher must be on the same mesh as the student."
        )
        require(
            tokenizer.get_vocab().items() <= teacher.source.tokenizer.get_vocab().items(),
            "The teacher's vocabulary differs from the student's. "
            "Distillation compares them token by token.",
        )
        self.teacher = copies.frozen(teacher)
        self.trainer.planner.also_runs(self.teacher)
        self.trainer.scoring_planner.also_runs(self.teacher)
        self._engine = Engine(self.examples.codec)
        codec = self.examples.codec.with_template_kwargs(rollout_config.chat_template_kwargs)
        self._prompter = Prompter(student, codec, rollout_config)

    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> LossResult:
        alpha = batch.labels[:, None]
        temperature = self.algo_config.distill_temperature
        losses = distillation.mix(batch.divergence, log_probs, alpha, temperature)
        return losses, {"divergence": batch.divergence, "cross_entropy": -log_probs}

    def _readout(self, with_entropy: bool) -> PerChunk:
        config = self.algo_config

        def readouts_for(micro_batch: MicroBatch) -> list[Readout]:
            return [
                _AgainstTeacher(
                    self.teacher.head,
                    residual.x,
                    config.divergence,
                    config.distill_temperature,
                    config.jsd_beta,
                )
                for residual in passes.source_states(self.teacher, micro_batch)
            ]

        return PerChunk(OUTPUT_NAMES, readouts_for)

    def _encode(self, row: LocatedRow) -> EncodedRow:
        examples = self.examples.supervised(row)
        return EncodedRow(examples, labels=[self.algo_config.alpha] * len(examples))

    def _prepare_batch(self, step: PendingStep) -> SupervisedBatch | None:
        return self._mixed_batch(step.rows, (TRAINING, step.index), step.metrics)

    def _held_out_batch(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> SupervisedBatch | None:
        return self._mixed_batch(rows, (EVALUATION, start), metrics)

    def _mixed_batch(
        self, rows: Sequence[LocatedRow], place: tuple[int, int], metrics: MetricsBuffer
    ) -> SupervisedBatch | None:
        """Returns a batch in which the student answers some of the rows itself."""
        given_rows = []
        sampled_rows = []
        sample_seeds = []
        for i, row in enumerate(rows):
            seed = derive_seed(self.training_config.seed, *place, i)
            if seed / 2**64 < self.algo_config.on_policy_share:
                sampled_rows.append(row)
                sample_seeds.append(seed)
            else:
                given_rows.append(row)
        encoded = self._encode_all(given_rows, metrics)
        if sampled_rows:
            with metrics.phase("rollout"):
                encoded += self._own_answers(sampled_rows, sample_seeds)
            metrics.rows_used += len(sampled_rows)
        return self._collate(encoded, metrics)

    def _own_answers(self, rows: list[LocatedRow], seeds: list[int]) -> list[EncodedRow]:
        prompts = hosts.map_batches(self._prompter.encode_rows, rows)
        requests = [Request(prompt, [seed]) for prompt, seed in zip(prompts, seeds, strict=True)]
        self._engine.update_weights(self.trainer.compute_copy())
        groups = self._engine.generate(requests, self._prompter.config)
        # The student's own tokens are no labels, so their loss is all divergence.
        return [
            EncodedRow([Example.from_prompt_and_answer(prompt, samples[0].tokens)], labels=[1.0])
            for prompt, samples in zip(prompts, groups, strict=True)
        ]

    def _check_rows(self, rows: Sequence[LocatedRow]) -> None:
        if self.algo_config.on_policy_share:
            self._prompter.encode_rows(rows)
        if self.algo_config.on_policy_share < 1:
            super()._check_rows(rows)

    def _keeps(self, row: LocatedRow) -> bool:
        return self.algo_config.on_policy_share == 1 or super()._keeps(row)

    def _evaluation_weight(self, batch: SupervisedBatch) -> float:
        return batch.response_mask.sum()

    def _fingerprints(self) -> dict[str, Any]:
        return super()._fingerprints() | {"teacher": fingerprint(self.teacher)}

    @property
    def _data_format(self) -> str:
        return "rl" if self.algo_config.on_policy_share == 1 else "sft"

    @property
    def _lookahead(self) -> int:
        return 0 if self.algo_config.on_policy_share else 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _AgainstTeacher:
    """The readout that compares the student's logits with the teacher's.

    Both exist for one chunk at a time, and are computed again for the backward pass.
    """

    teacher_head: Head
    teacher_x: Hidden
    divergence: Divergence = field(metadata={"static": True})
    temperature: float = field(metadata={"static": True})
    jsd_beta: float = field(metadata={"static": True})

    @property
    def names(self) -> tuple[str, ...]:
        return OUTPUT_NAMES

    @remat.recompute_all
    def __call__(self, head: Head, x: Hidden, targets: Targets) -> Outputs:
        student = head(x)
        teacher = self.teacher_head(self.teacher_x)
        # The sizes of one family pad their vocabulary differently.
        size = min(student.shape[1], teacher.shape[1])
        divergence = distillation.divergence(
            student[:, :size], teacher[:, :size], self.divergence, self.temperature, self.jsd_beta
        )
        log_probs, _ = token_log_probs(student, targets, 1.0, False)
        return {"divergence": divergence, "log_probs": log_probs}
