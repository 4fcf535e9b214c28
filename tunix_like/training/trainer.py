"""The one training step, which every learner uses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from tunix_like import digests, interrupts
from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import arrays, memory, sharding
from tunix_like.errors import require
from tunix_like.generate.protocol import derive_seed
from tunix_like.metrics import Metrics
from tunix_like.models import copies, donation, notices, trainable
from tunix_like.models._stages import Tape
from tunix_like.models.decoder import Decoder
from tunix_like.models.footprint import FLOAT32_BYTES
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import group_by_layer, ungroup
from tunix_like.training import balance, passes, scoring
from tunix_like.training.batch_loss import BatchLoss
from tunix_like.training.loss_scale import LossScale
from tunix_like.training.objective import LossBatch, Objective
from tunix_like.training.optimizer import (
    GroupedWeights,
    Optimizer,
    global_norm,
    state_per_weight,
    zeros_like,
)
from tunix_like.training.readouts import Readout
from tunix_like.training.trained_weights import TrainedWeights

# Adapters need a higher rate than full weights to move as far.
LORA_RATE_FACTOR = 10
# Dropout's seeds come from a series of their own, apart from those of a learner's samples.
DROPOUT_SERIES = 100


class Trainer:
    """Trains one model in place. The gradient is that of the whole batch, however that is cut.

    Args:
        default_rate: The learning rate for full weights, if the config gives none.

    Attributes:
        trained: The names of the weights that are trained.
        updates: The number of updates that this object has applied.
    """

    def __init__(self, model: LanguageModel, config: TrainingConfig, default_rate: float) -> None:
        require(
            not config.expert_balance or (isinstance(model, Decoder) and model.spec.expert_layers),
            "expert_balance needs a model with experts.",
        )
        self.model = model
        self.config = config
        self.mesh = model.mesh
        self.trained = trainable.trained_names(model, config.trainable)
        self.planner = Planner(config, self.trained)
        self.scoring_planner = Planner(config)
        self.loss_scale = LossScale() if model.compute_dtype == jnp.float16 else None
        self.updates = 0
        self.skipped_steps = 0

        self.trains_only_adapters = trainable.trains_only_adapters(model, self.trained)
        self.default_rate = default_rate * (LORA_RATE_FACTOR if self.trains_only_adapters else 1)
        self._had_scalar_head = model.has_scalar_head
        self._vocab_size = model.vocab_size
        self._casts = copies.CopyCache()
        self._skipped_in_a_row = 0
        # The number of updates that the run has tried, from which dropout's masks derive. It is
        # None in a run that a release without dropout began, which goes on without.
        self._attempts: int | None = 0
        self._planned_ahead: Plan | None = None

    def step(self, batch: LossBatch, objective: Objective, learning_rate: float) -> Metrics:
        """Makes one update. If the gradient is not finite, the weights stay as they are."""
        self.start()
        gradients, metrics = self._gradients_within_memory(batch, objective)
        if math.isfinite(metrics["grad_norm"]):
            self._update(gradients, metrics["grad_norm"], learning_rate)
            if self.loss_scale:
                metrics["loss_scale"] = self.loss_scale.value
                self.loss_scale.count_finite_step()
        else:
            self._skip_update(metrics["loss"])
        return metrics | {"skipped_steps": float(self.skipped_steps)}

    def gradients(
        self, model: LanguageModel, plan: Plan, batch: LossBatch, objective: Objective
    ) -> tuple[GroupedWeights, Metrics]:
        """Accumulates the gradient over a plan's micro-batches, and returns it with the metrics.

        `model` is the `compute_copy`. In float16, the gradient is multiplied by the loss scale.
        """
        variables = model.variables()
        trained = {name: variables[name].get_value() for name in self.trained}
        with sharding.using(self.mesh):
            loss = self._latest_loss = BatchLoss(objective, plan, batch, self.mesh)
            expert_costs = None
            if self.config.expert_balance and isinstance(model, Decoder):
                expert_costs = balance.expert_costs(model, plan, self.config.expert_balance)
            forward = functools.partial(
                passes.forward, model, readout=objective.readout, expert_costs=expert_costs
            )
            dropout_seed = self._dropout_seed()

            # Noise in the outputs would pass for a change of the policy, in a ratio or a KL. Such a
            # loss gets them without dropout, which then acts only on the way to the gradient.
            needs_clean_outputs = dropout_seed is not None and objective.compares_outputs
            first_seed = None if needs_clean_outputs else dropout_seed
            is_cut = len(plan.micro_batches) > 1
            has_first_pass = needs_clean_outputs or (loss.needs_all_outputs and is_cut)
            if has_first_pass:
                for i, micro_batch in enumerate(plan.micro_batches):
                    loss.store(i, forward(self._on_devices(micro_batch), dropout_seed=first_seed))

            weights = self._weights()
            totals = ungroup(zeros_like(weights))  # Each tape's `backward` adds to these.
            for i, micro_batch in enumerate(plan.micro_batches):
                tape = Tape(trained, totals, plan.recompute)
                outputs = forward(
                    self._on_devices(micro_batch), run=tape, dropout_seed=dropout_seed
                )
                if not has_first_pass:
                    loss.store(i, outputs)
                tape.backward(outputs, loss.output_gradients(i, self._scale))
            return {group: {} for group in weights} | group_by_layer(totals), loss.metrics()

    def evaluate(self, batch: LossBatch, objective: Objective) -> Metrics:
        """Returns the loss and its metrics, without an update."""
        model = self.compute_copy()

        def run(plan: Plan) -> Metrics:
            with sharding.using(self.mesh):
                loss = BatchLoss(objective, plan, batch, self.mesh)
                for i, micro_batch in enumerate(plan.micro_batches):
                    outputs = passes.forward(
                        model, self._on_devices(micro_batch), objective.readout
                    )
                    loss.store(i, outputs)
                return loss.metrics()

        plan = self.scoring_planner.plan(model, batch.all_sequences)
        return self.scoring_planner.run(model, plan, run)

    def score(self, sequences: Sequences, readout: Readout) -> dict[str, np.ndarray]:
        """Returns the current model's outputs as `[B, T]` arrays, without gradients."""
        return scoring.score(self.compute_copy(), self.scoring_planner, sequences, readout)

    def latest_outputs(self) -> dict[str, np.ndarray]:
        """Returns what the model gave in the latest step, before its update."""
        with sharding.using(self.mesh):
            return self._latest_loss.outputs()

    def plan_ahead(self, sequences: Sequences, on_packed: Callable[[MicroBatch], None]) -> Plan:
        """Packs a batch for another model to score first. The next step reuses the plan."""
        self.start()
        self._planned_ahead = self.planner.plan(self.compute_copy(), sequences, on_packed)
        return self._planned_ahead

    def compute_copy(self) -> LanguageModel:
        """Returns the model in the compute type. Sampling and training share one cast an update."""
        require(
            self.model.has_scalar_head == self._had_scalar_head,
            "The model was given another head since this object was made.",
        )
        require(
            self.model.vocab_size == self._vocab_size,
            "The model has gained tokens since this learner was made. Make a new one.",
        )
        return copies.in_compute_dtype(self.model, self._casts)

    def frozen_copy(self) -> LanguageModel:
        """Returns the model as it is now, in a copy that outlives later updates."""
        return copies.frozen_copy(self.model, set(self.trained), self._casts)

    def start(self) -> None:
        """Allocates what training keeps, so that what measures the free memory is not misled."""
        _ = self.optimizer

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """It is made on first use, along with float32 weights, since evaluation needs neither."""
        self._require_room()
        with sharding.using(self.mesh):
            # An `nnx.clone` from before now keeps its arrays, even if a trainer made them.
            weights = TrainedWeights(self.model, self.trained)
            donation.forbid(weights.values())
            weights.take()
            return Optimizer(self.config, self.default_rate, weights.values(), self.mesh)

    def arrays(self) -> dict[str, PyTree]:
        """Returns the arrays that a checkpoint holds."""
        return {"optimizer": self.optimizer.state, "weights": self._weights()}

    def state(self) -> dict[str, Any]:
        """Returns what else a checkpoint holds, in a form that JSON takes."""
        return {
            "skipped_steps": self.skipped_steps,
            "attempts": self._attempts,
            "loss_scale": dataclasses.asdict(self.loss_scale) if self.loss_scale else None,
            "optimizer_layout": self.optimizer_layout,
        }

    def restore(self, saved: dict[str, PyTree], state: dict[str, Any]) -> None:
        """Takes what `arrays` and `state` gave. The optimizer's arrays may be left out."""
        self.optimizer.state = saved.get("optimizer", self.optimizer.state)
        TrainedWeights(self.model, self.trained).set(saved["weights"])
        self.skipped_steps = state["skipped_steps"]
        self._attempts = state.get("attempts")
        if self._attempts is None and self._has_dropout:
            notices.say("This run began without LoRA dropout, and goes on without it.")
        if self.loss_scale and state.get("loss_scale"):
            self.loss_scale = LossScale(**state["loss_scale"])

    @functools.cached_property
    def optimizer_layout(self) -> int:
        """A digest of the names and shapes in the optimizer's state."""
        leaves = jax.tree.leaves_with_path(self.optimizer.state)
        return digests.of_data([(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves])

    def _gradients_within_memory(
        self, batch: LossBatch, objective: Objective
    ) -> tuple[GroupedWeights, Metrics]:
        """Packs the batch, and returns its gradient. If memory runs out, it is packed again."""
        model = self.compute_copy()
        sequences = batch.all_sequences
        plan = self._planned_ahead
        self._planned_ahead = None
        if plan is None or not plan.sequences.has_same_targets(sequences):
            plan = self.planner.plan(model, sequences)
        return self.planner.run(
            model, plan, lambda plan: self._gradients_within_range(model, plan, batch, objective)
        )

    def _gradients_within_range(
        self, model: LanguageModel, plan: Plan, batch: LossBatch, objective: Objective
    ) -> tuple[GroupedWeights, Metrics]:
        """Adds the gradient's norm. While it overflows float16, a lower loss scale is tried."""
        scale_before = dataclasses.replace(self.loss_scale) if self.loss_scale else None
        while True:
            gradients, metrics = self.gradients(model, plan, batch, objective)
            with sharding.using(self.mesh):
                metrics["grad_norm"] = global_norm(gradients) / self._scale
            if math.isfinite(metrics["grad_norm"]):
                return gradients, metrics
            if not (self.loss_scale and math.isfinite(metrics["loss"]) and self.loss_scale.lower()):
                self.loss_scale = scale_before  # The scale was not the cause.
                return gradients, metrics
            del gradients

    def _update(self, gradients: GroupedWeights, grad_norm: float, learning_rate: float) -> None:
        self._skipped_in_a_row = 0
        with interrupts.deferred(), sharding.using(self.mesh):
            self.updates += 1
            self._count_attempt()
            weights = TrainedWeights(self.model, self.trained)
            self._casts.forget(jax.tree.leaves(weights.values()))
            weights.take()
            updated = self.optimizer.update(
                weights.values(), gradients, grad_norm, learning_rate, self._scale
            )
            weights.set(updated)
            jax.block_until_ready(updated)

    def _skip_update(self, loss: float) -> None:
        self.skipped_steps += 1
        self._count_attempt()
        self._skipped_in_a_row += 1
        overflow = ""
        if self.loss_scale:
            overflow = ' If the model overflows float16, use compute_dtype="float32".'
        require(
            self._skipped_in_a_row < self.config.max_skipped_steps,
            f"The gradient was not finite in {self._skipped_in_a_row} updates in a row (the last "
            f"loss was {loss}). None of them was applied. Check the loss function, or lower the "
            f"learning rate (to go on in the same folder, with --allow_changes).{overflow}",
        )

    def _count_attempt(self) -> None:
        if self._attempts is not None:
            self._attempts += 1

    @property
    def _has_dropout(self) -> bool:
        lora = self.model.source.lora
        return bool(lora and lora.dropout)

    def _dropout_seed(self) -> np.uint32 | None:
        if not self._has_dropout or self._attempts is None:
            return None
        return np.uint32(derive_seed(self.config.seed, DROPOUT_SERIES, self._attempts) % 2**32)

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _on_devices(self, micro_batch: MicroBatch) -> MicroBatch:
        return arrays.put(micro_batch, self.mesh, "batch")

    def _weights(self) -> GroupedWeights:
        return TrainedWeights(self.model, self.trained).values()

    def _require_room(self) -> None:
        groups = self._weights()
        weights = jax.tree.leaves(groups)
        count = sum(memory.device_bytes(weight) // weight.dtype.itemsize for weight in weights)
        dtype = self.model.compute_dtype
        cast_bytes = 0 if dtype == jnp.float32 else dtype.itemsize * count
        needs = {
            "float32 weights": FLOAT32_BYTES * count - memory.device_bytes(weights),
            "optimizer state": FLOAT32_BYTES * count * state_per_weight(self.config, groups),
            "gradients": FLOAT32_BYTES * count,
            "weights in the compute type": cast_bytes,
        }
        advice = (
            "Use LoRA (--lora.rank 16), a quantised base (--lora.base_bits 4), or more devices."
        )
        memory.require_room(self.mesh, needs, advice)
