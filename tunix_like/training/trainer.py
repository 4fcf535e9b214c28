"""The one training step, which every learner uses."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import memory, sharding
from tunix_like.errors import require
from tunix_like.models.snapshot import Binding
from tunix_like.training import balance, passes, scoring, tape
from tunix_like.training.objective import Objective, Pool
from tunix_like.training.optimizer import Optimizer, Tree, global_norm, zeros_like
from tunix_like.training.packing import Plan
from tunix_like.training.readouts import Readout
from tunix_like.training.trie import Sequences


class Trainer:
    """Trains one model in place. The gradient is that of the uncut batch, however the batch is cut."""

    def __init__(self, binding: Binding, config: TrainingConfig, default_rate: float) -> None:
        self.binding, self.config, self.mesh = binding, config, binding.model.mesh
        require(
            not config.expert_balance or binding.model.spec.expert_layers, "expert_balance needs a model with experts."
        )
        self.planner, self.scoring_planner = scoring.Planner(config), scoring.Planner(config)
        self.memory_share = 1.0  # less where sampling goes on beside training
        self.skipped_steps = self._skipped_in_a_row = 0
        self._couples_rows, self.default_rate = False, default_rate

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """Made on first use, along with float32 weights: evaluation needs neither."""
        self._check_room()
        with sharding.using(self.mesh):
            for name, weights in self.binding.snapshot().trained.items():
                self.binding.assign({name: {key: value.astype(jnp.float32) for key, value in weights.items()}})
            return Optimizer(self.config, self.default_rate, self.binding.snapshot().trained, self.mesh)

    def _check_room(self) -> None:
        model = self.binding.snapshot()
        weights = jax.tree.leaves(model.trained)
        held, count = memory.device_bytes(weights), sum(memory.device_bytes(w) // w.dtype.itemsize for w in weights)
        state = (
            jax.tree.leaves(jax.eval_shape(self.config.optimizer.init, model.trained))
            if isinstance(self.config.optimizer, optax.GradientTransformation)
            else weights * 2
        )
        needs = {
            "float32 weights": 4 * count - held,
            "optimizer state": 4 * count * sum(x.size for x in state) / sum(w.size for w in weights),
            "gradients": 4 * count,
            "weights in the compute type": model.compute_dtype.itemsize % 4 * count,
        }
        memory.require_room(
            self.mesh, needs, "Use LoRA (--lora.rank 16), a quantised base (--lora.base_bits 4), or more devices."
        )

    def arrays(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state, "weights": self.binding.snapshot().trained}

    def state(self) -> dict[str, Any]:
        return {"skipped_steps": self.skipped_steps, "couples_rows": self._couples_rows}

    def restore(self, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        self.optimizer.state = arrays["optimizer"]
        self.binding.assign(arrays["weights"])
        self.skipped_steps, self._couples_rows = state["skipped_steps"], state["couples_rows"]

    def start(self) -> None:
        """Allocates what training keeps, so that whatever measures the free memory after this is not misled."""
        self.optimizer  # noqa: B018

    def plan(self, sequences: Sequences) -> Plan:
        self.start()
        model = self.binding.for_inference()
        if self.planner.spare_bytes is None:
            gradients = memory.device_bytes(self.binding.snapshot().trained)
            self.planner.spare_bytes = int(self.memory_share * (memory.spare_bytes(self.mesh) - gradients))
        return self.planner.plan(model, sequences, training=True)

    def score(self, sequences: Sequences, readout: Readout) -> dict[str, np.ndarray]:
        """The current model's outputs, without gradients."""
        model = self.binding.for_inference()
        return scoring.score(model, self.scoring_planner.plan(model, sequences), readout)

    def outputs(self) -> dict[str, np.ndarray]:
        """What the model gave in the latest step, before its update."""
        with sharding.using(self.mesh):
            return self._pool.outputs()

    def step(self, plan: Plan, readout: Readout, objective: Objective, batch: Any, rate: float) -> dict[str, float]:
        """One update. With a gradient that is not finite, the weights and the optimizer stay as they are."""
        grads, metrics = self.gradients(plan, readout, objective, batch)
        with sharding.using(self.mesh):
            norm = global_norm(grads)
            if math.isfinite(norm):
                self._skipped_in_a_row = 0
                updated = self.optimizer.update(self.binding.snapshot().trained, grads, norm, rate)
                self.binding.assign(jax.block_until_ready(updated))
            else:
                self.skipped_steps += 1
                self._skipped_in_a_row += 1
        require(
            self._skipped_in_a_row < self.config.max_skipped_steps,
            f"The gradient was not finite in {self._skipped_in_a_row} updates in a row (the last loss was "
            f"{metrics['loss']}). None of them was applied. Check the loss function, or lower the learning rate.",
        )
        return metrics | {"grad_norm": norm, "skipped_steps": float(self.skipped_steps)}

    def gradients(
        self, plan: Plan, readout: Readout, objective: Objective, batch: Any
    ) -> tuple[Tree, dict[str, float]]:
        """The gradient of the trained weights, and the loss's metrics.

        Each micro-batch goes backward straight after it went forward, while later ones are still missing from the
        pool. That is right if the loss treats rows apart, which is checked once the pool is full. A loss that fails
        the check is run again, and from then on gets a forward pass over the whole batch first.
        """
        with sharding.using(self.mesh):
            pool, weight = Pool(objective, plan, batch, self.mesh), self.config.expert_balance
            self._pool = pool
            prices = balance.expert_prices(self.binding.for_inference(), plan, weight) if weight else None
            if self._couples_rows and len(plan.micro_batches) > 1:
                self._fill(pool, plan, readout, prices)
            grads = self._accumulate(pool, plan, readout, prices)
            metrics, changed = pool.finish()
            if changed and len(plan.micro_batches) > 1 and not self._couples_rows and math.isfinite(metrics["loss"]):
                self._couples_rows = True
                del grads
                grads = self._accumulate(pool, plan, readout, prices)
        return grads, metrics

    def evaluate(self, sequences: Sequences, readout: Readout, objective: Objective, batch: Any) -> dict[str, float]:
        plan = self.scoring_planner.plan(self.binding.for_inference(), sequences)
        with sharding.using(self.mesh):
            pool = Pool(objective, plan, batch, self.mesh)
            self._fill(pool, plan, readout)
            return pool.finish()[0]

    def _fill(self, pool: Pool, plan: Plan, readout: Readout, prices: jax.Array | None = None) -> None:
        model, start = self.binding.for_inference(), 0
        for micro in plan.micro_batches:
            start = pool.store(
                start, passes.forward(model, sharding.put(micro, self.mesh, "batch"), readout, expert_prices=prices)
            )

    def _accumulate(self, pool: Pool, plan: Plan, readout: Readout, prices: jax.Array | None = None) -> Tree:
        exact, model = self.binding.snapshot(), self.binding.for_inference()
        total, start = zeros_like(exact.trained), 0
        for micro in plan.micro_batches:
            record = tape.Tape(plan.recompute)
            placed = sharding.put(micro, self.mesh, "batch")
            # The embedding is read in float32, so that a frequent token's many gradients are summed in float32.
            chunks = passes.forward(model, placed, readout, record.run, exact.ends, prices)
            end = pool.store(start, chunks)
            passes.backward(record, model.spec, placed, pool.gradients(start, chunks), total)
            start = end
        return total
