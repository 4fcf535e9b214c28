"""The one training step, which every learner uses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tunix_like import digests, interrupts
from tunix_like.batching import budget
from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import arrays, memory, sharding, simulation
from tunix_like.errors import require
from tunix_like.models.snapshot import Binding
from tunix_like.training import balance, passes, scoring, tape
from tunix_like.training.loss_scale import LossScale
from tunix_like.training.objective import Objective, Pool
from tunix_like.training.optimizer import Optimizer, Tree, global_norm, in_float32, zeros_like
from tunix_like.training.readouts import Readout


class Trainer:
    """Trains one model in place. The gradient is that of the uncut batch, however the batch is cut."""

    def __init__(self, binding: Binding, config: TrainingConfig, default_rate: float) -> None:
        self.binding, self.config, self.mesh = binding, config, binding.model.mesh
        require(
            not config.expert_balance or binding.model.spec.expert_layers,
            "expert_balance needs a model with experts.",
        )
        self.planner, self.scoring_planner = Planner(config, training=True), Planner(config)
        self.memory_share = 1.0  # less where sampling goes on beside training
        self.updates = self.skipped_steps = self._skipped_in_a_row = 0
        self._couples_rows, self.default_rate = False, default_rate
        self.loss_scale = LossScale() if binding.model.compute_dtype == jnp.float16 else None
        self._planned_ahead: Plan | None = None

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """Made on first use, along with float32 weights: evaluation needs neither."""
        self._check_room()
        with sharding.using(self.mesh):
            parts = self.binding.snapshot().trained
            while (
                parts
            ):  # a part at a time, so that its narrow copy is freed before the next is widened
                name, weights = parts.popitem()
                if narrow := {
                    key: value for key, value in weights.items() if value.dtype != jnp.float32
                }:
                    self.binding.assign({name: in_float32(narrow, arrays.placements_of(narrow))})
            return Optimizer(
                self.config, self.default_rate, self.binding.snapshot().trained, self.mesh
            )

    def _check_room(self) -> None:
        model = self.binding.snapshot()
        weights = jax.tree.leaves(model.trained)
        held, count = (
            memory.device_bytes(weights),
            sum(memory.device_bytes(w) // w.dtype.itemsize for w in weights),
        )
        state = (
            jax.tree.leaves(
                jax.eval_shape(self.config.optimizer.init, simulation.shapes_of(model.trained))
            )
            if isinstance(self.config.optimizer, optax.GradientTransformation)
            else weights * 2
        )
        needs = {
            "float32 weights": 4 * count - held,
            "optimizer state": 4
            * count
            * sum(x.size for x in state)
            / sum(w.size for w in weights),
            "gradients": 4 * count,
            "weights in the compute type": model.compute_dtype.itemsize % 4 * count,
        }
        memory.require_room(
            self.mesh,
            needs,
            "Use LoRA (--lora.rank 16), a quantised base (--lora.base_bits 4), or more devices.",
        )

    def arrays(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state, "weights": self.binding.snapshot().trained}

    def state(self) -> dict[str, Any]:
        loss_scale = self.loss_scale and dataclasses.asdict(self.loss_scale)
        return {
            "skipped_steps": self.skipped_steps,
            "couples_rows": self._couples_rows,
            "loss_scale": loss_scale,
            "optimizer_layout": self.optimizer_layout,
        }

    @functools.cached_property
    def optimizer_layout(self) -> int:
        """A digest of the names and shapes in the optimizer's state."""
        leaves = jax.tree.leaves_with_path(self.optimizer.state)
        return digests.of_data([(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves])

    def restore(self, saved: dict[str, Any], state: dict[str, Any]) -> None:
        self.optimizer.state = saved.get("optimizer", self.optimizer.state)
        self.binding.assign(saved["weights"])
        self.skipped_steps, self._couples_rows = state["skipped_steps"], state["couples_rows"]
        if self.loss_scale and state.get("loss_scale"):
            self.loss_scale = LossScale(**state["loss_scale"])

    def start(self) -> None:
        """Allocates what training keeps, so that whatever measures the free memory after this is not misled."""
        self.optimizer  # noqa: B018

    def plan(self, sequences: Sequences) -> Plan:
        ahead, self._planned_ahead = self._planned_ahead, None
        return (
            ahead
            if ahead and ahead.sequences.has_rows_of(sequences)
            else self._pack(sequences, lambda micro: None)
        )

    def plan_ahead(self, sequences: Sequences, launch: Callable[[MicroBatch], None]) -> Plan:
        """Packs a batch for another model to score first. The next call of `plan` reuses the result."""
        self._planned_ahead = self._pack(sequences, launch)
        return self._planned_ahead

    def _pack(self, sequences: Sequences, launch: Callable[[MicroBatch], None]) -> Plan:
        self.start()
        model = self.binding.for_inference()
        if self.planner.spare_bytes is None:
            spare_bytes = memory.spare_bytes(self.mesh) - budget.gradient_bytes(model)
            self.planner.spare_bytes = int(self.memory_share * spare_bytes)
        return self.planner.plan(model, sequences, launch)

    def score(self, sequences: Sequences, readout: Readout) -> dict[str, np.ndarray]:
        """The current model's outputs, without gradients."""
        return scoring.score(self.binding.for_inference(), self.scoring_planner, sequences, readout)

    def outputs(self) -> dict[str, np.ndarray]:
        """What the model gave in the latest step, before its update."""
        with sharding.using(self.mesh):
            return self._pool.outputs()

    def step(
        self, plan: Plan, readout: Readout, objective: Objective, batch: Any, rate: float
    ) -> dict[str, float]:
        """One update. With a gradient that is not finite, the weights and the optimizer stay as they are."""
        grads, metrics = self.planner.run(
            self.binding.for_inference(),
            plan,
            lambda plan: self._gradients_in_range(plan, readout, objective, batch),
        )
        if math.isfinite(metrics["grad_norm"]):
            self._skipped_in_a_row = 0
            with interrupts.held(), sharding.using(self.mesh):
                self.updates += 1
                weights = self.binding.snapshot().trained
                updated = self.optimizer.update(
                    weights, grads, metrics["grad_norm"], rate, self._scale
                )
                self.binding.assign(jax.block_until_ready(updated))
            if self.loss_scale:
                metrics["loss_scale"] = self.loss_scale.value
                self.loss_scale.count_finite_step()
        else:
            self.skipped_steps += 1
            self._skipped_in_a_row += 1
        overflow = (
            ' If the model overflows float16, use compute_dtype="float32".'
            if self.loss_scale
            else ""
        )
        require(
            self._skipped_in_a_row < self.config.max_skipped_steps,
            f"The gradient was not finite in {self._skipped_in_a_row} updates in a row (the last loss was "
            f"{metrics['loss']}). None of them was applied. Check the loss function, or lower the learning rate "
            "(to go on in the same folder, with --allow_changes)."
            f"{overflow}",
        )
        return metrics | {"skipped_steps": float(self.skipped_steps)}

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _gradients_in_range(
        self, plan: Plan, readout: Readout, objective: Objective, batch: Any
    ) -> tuple[Tree, dict[str, float]]:
        """As `gradients`, with their norm. If they overflow float16, the batch is run again at a lower loss scale."""
        scale_before = self.loss_scale and dataclasses.replace(self.loss_scale)
        while True:
            grads, metrics = self.gradients(plan, readout, objective, batch)
            with sharding.using(self.mesh):
                metrics["grad_norm"] = global_norm(grads) / self._scale
            if math.isfinite(metrics["grad_norm"]):
                return grads, metrics
            if not (self.loss_scale and math.isfinite(metrics["loss"]) and self.loss_scale.lower()):
                self.loss_scale = scale_before  # the scale was not the cause
                return grads, metrics
            del grads

    def gradients(
        self, plan: Plan, readout: Readout, objective: Objective, batch: Any
    ) -> tuple[Tree, dict[str, float]]:
        """The gradient of the trained weights, times the loss scale if there is one, and the loss's metrics.

        Each micro-batch goes backward straight after it went forward, while later ones are still missing from the
        pool. That is right if the loss treats rows apart, which is checked once the pool is full. A loss that fails
        the check is run again, and from then on gets a forward pass over the whole batch first.
        """
        with sharding.using(self.mesh):
            pool, weight = Pool(objective, plan, batch, self.mesh), self.config.expert_balance
            self._pool = pool
            prices = (
                balance.expert_prices(self.binding.for_inference(), plan, weight)
                if weight
                else None
            )
            if self._couples_rows and len(plan.micro_batches) > 1:
                self._fill(pool, plan, readout, prices)
            grads = self._accumulate(pool, plan, readout, prices)
            metrics, changed = pool.finish()
            if (
                changed
                and len(plan.micro_batches) > 1
                and not self._couples_rows
                and math.isfinite(metrics["loss"])
            ):
                self._couples_rows = True
                del grads
                grads = self._accumulate(pool, plan, readout, prices)
        return grads, metrics

    def evaluate(
        self, sequences: Sequences, readout: Readout, objective: Objective, batch: Any
    ) -> dict[str, float]:
        def run(plan: Plan) -> dict[str, float]:
            with sharding.using(self.mesh):
                pool = Pool(objective, plan, batch, self.mesh)
                self._fill(pool, plan, readout)
                return pool.finish()[0]

        model = self.binding.for_inference()
        return self.scoring_planner.run(model, self.scoring_planner.plan(model, sequences), run)

    def _fill(
        self, pool: Pool, plan: Plan, readout: Readout, prices: jax.Array | None = None
    ) -> None:
        model, start = self.binding.for_inference(), 0
        for micro in plan.micro_batches:
            start = pool.store(
                start,
                passes.forward(
                    model, arrays.put(micro, self.mesh, "batch"), readout, expert_prices=prices
                ),
            )

    def _accumulate(
        self, pool: Pool, plan: Plan, readout: Readout, prices: jax.Array | None = None
    ) -> Tree:
        exact, model = self.binding.snapshot(), self.binding.for_inference()
        total, start = zeros_like(exact.trained), 0
        for micro in plan.micro_batches:
            record = tape.Tape(plan.recompute)
            placed = arrays.put(micro, self.mesh, "batch")
            # The embedding is read in float32, so that a frequent token's many gradients are summed in float32.
            chunks = passes.forward(model, placed, readout, record.run, exact.ends, prices)
            end = pool.store(start, chunks)
            passes.backward(
                record, model.spec, placed, pool.gradients(start, chunks, self._scale), total
            )
            start = end
        return total
