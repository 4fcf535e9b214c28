"""Distillation from a teacher, on given answers or on the student's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from tunix_like.batching.packing import MicroBatch
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.supervised import DistillConfig, Divergence
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.devices import hosts
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, derive_seed
from tunix_like.generate.sampler import Prompter
from tunix_like.kernels import remat
from tunix_like.kernels.head import token_log_probs
from tunix_like.learners.sft import SFTLearner
from tunix_like.learners.supervised import Batch
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.decoder import Decoder, Ends
from tunix_like.models.fingerprint import fingerprint
from tunix_like.models.hf import folder as files
from tunix_like.models.snapshot import Binding, Part
from tunix_like.objectives import distillation, reduce
from tunix_like.rl.batch import Array
from tunix_like.runs.feed import Work
from tunix_like.training import passes
from tunix_like.training.readouts import Outputs, PerMicroBatch, Readout


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _AgainstTeacher:
    """Both models' logits exist for one chunk at a time, and are computed again for the backward pass."""

    teacher_ends: Part
    teacher_x: Array
    settings: tuple[Divergence, float, float] = field(metadata={"static": True})

    def __call__(self, ends: Ends, x: Array, targets: Array) -> Outputs:
        @remat.everything
        def outputs(x: Array) -> Outputs:
            student = ends.logits(x)
            teacher = self.teacher_ends.module().logits(self.teacher_x)
            size = min(
                student.shape[1], teacher.shape[1]
            )  # sizes of one family pad their vocabulary differently
            return {
                "divergence": distillation.divergence(
                    student[:, :size], teacher[:, :size], *self.settings
                ),
                "log_probs": token_log_probs(student, targets, 1.0, False)[0],
            }

        return outputs(x)


class DistillLearner(SFTLearner):
    """Trains `model` toward `teacher`, which must have the same vocabulary and be on the same mesh."""

    name = "distill"
    config_class = DistillConfig

    def __init__(
        self,
        model: Decoder,
        tokenizer: files.Tokenizer,
        algo_config: DistillConfig | None = None,
        training_config: TrainingConfig | None = None,
        rollout_config: RolloutConfig | None = None,
        *,
        teacher: Decoder,
    ) -> None:
        self.rollout_config = rollout_config or RolloutConfig()
        super().__init__(model, tokenizer, algo_config, training_config)
        if not self.algo_config.on_policy_share:
            self.rollout_config.refuse_sampling_settings(
                "at on_policy_share=0, where nothing is sampled"
            )
        teacher.require_language_head()
        require(
            teacher is not model,
            "The teacher is the very model being trained. Load it a second time.",
        )
        require(teacher.mesh == model.mesh, "The teacher must be on the same mesh as the student.")
        require(
            tokenizer.get_vocab().items()
            <= files.load_tokenizer(teacher.source.folder).get_vocab().items(),
            "The teacher's vocabulary differs from the student's. Distillation compares them token by token.",
        )
        self.teacher, self._engine = Binding(teacher).for_inference(), Engine(self.examples.codec)
        self._prompter = Prompter(
            model,
            self.examples.codec.using(self.rollout_config.chat_template_kwargs),
            self.rollout_config,
        )

    @property
    def _review_method(self) -> str:
        return "rl" if self.algo_config.on_policy_share == 1 else self.method

    @property
    def _lookahead(self) -> int:
        return 0 if self.algo_config.on_policy_share else 1

    @property
    def _readout(self) -> PerMicroBatch:
        config = self.algo_config

        def bind(micro: MicroBatch) -> list[Readout]:
            settings = config.divergence, config.distill_temperature, config.jsd_beta
            return [
                _AgainstTeacher(self.teacher.ends, one["x"], settings)
                for one in passes.states(self.teacher, micro)
            ]

        return PerMicroBatch(bind)

    def _job(self, rows: Rows) -> dict[str, Any]:
        return super()._job(rows) | {"teacher": fingerprint(self.teacher)}

    def _encode(self, row: LocatedRow) -> tuple[list[Example], list]:
        examples = self.examples.supervised(row)
        return examples, [self.algo_config.alpha] * len(examples)

    def _check(self, rows: Sequence[LocatedRow]) -> None:
        if self.algo_config.on_policy_share:
            self._prompter.encode_rows(rows)
        if self.algo_config.on_policy_share < 1:
            super()._check(rows)

    def _keeps(self, row: LocatedRow) -> bool:
        return self.algo_config.on_policy_share == 1 or super()._keeps(row)

    def _prepare(self, work: Work) -> Batch | None:
        return self._mixed(work.rows, (0, work.step), work.metrics_buffer)

    def _held_out_batch(
        self, rows: Sequence[LocatedRow], start: int, metrics_buffer: MetricsBuffer
    ) -> Batch | None:
        return self._mixed(rows, (1, start), metrics_buffer)

    def _mixed(
        self, rows: Sequence[LocatedRow], place: tuple[int, int], metrics_buffer: MetricsBuffer
    ) -> Batch | None:
        seeds = [derive_seed(self.training_config.seed, *place, i) for i in range(len(rows))]
        own = [i for i, seed in enumerate(seeds) if seed / 2**64 < self.algo_config.on_policy_share]
        encoded = self._encode_all(
            [row for i, row in enumerate(rows) if i not in own], metrics_buffer
        )
        if own:
            with metrics_buffer.phase("rollout"):
                prompts = hosts.map_batches(self._prompter.encode_rows, [rows[i] for i in own])
                requests = [Request(ids, [seeds[i]]) for ids, i in zip(prompts, own, strict=True)]
                self._engine.update_weights(self.trainer.binding.for_inference())
                samples = self._engine.generate(requests, self._prompter.config)
            encoded += [
                ([Example.after(r.prompt, s[0].tokens)], [1.0])
                for r, s in zip(requests, samples, strict=True)
            ]
            metrics_buffer.rows_used += len(own)
        return self._batch(encoded, metrics_buffer)

    def _loss(self, outputs: Outputs, arrays: dict[str, Array]) -> tuple[Array, dict]:
        alpha, temperature = arrays["extra"][:, None], self.algo_config.distill_temperature
        losses = distillation.mix(outputs["divergence"], outputs["log_probs"], alpha, temperature)
        return reduce.token_mean(losses, arrays["mask"]), {
            "divergence": outputs["divergence"],
            "cross_entropy": -outputs["log_probs"],
        }
