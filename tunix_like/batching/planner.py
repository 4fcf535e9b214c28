"""Plans the micro-batches of one model, and plans smaller ones if those run out of memory."""

from collections.abc import Callable, Collection
from typing import TypeVar

from tunix_like.batching import budget, packing
from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.sequences import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import memory, sharding, simulation
from tunix_like.errors import UserError
from tunix_like.models.footprint import FLOAT32_BYTES, Footprint, footprint_of
from tunix_like.models.language_model import LanguageModel

Result = TypeVar("Result")


class Planner:
    """It measures the free memory once, so that a run packs alike throughout.

    Args:
        trained: The names of the weights that get a gradient. There are none for scoring.

    Attributes:
        memory_share: The share of the free memory to plan for. It is less than 1 where sampling
            goes on beside training.
        spare_bytes: What a micro-batch may take on one device, once that has been measured.
    """

    def __init__(self, config: TrainingConfig | None = None, trained: Collection[str] = ()) -> None:
        self._config = config or TrainingConfig()
        self._trained = trained
        self._training = bool(trained)
        self._has_run_out = False
        self._footprint: Footprint | None = None
        self._other_models: list[LanguageModel] = []
        self.memory_share = 1.0
        self.spare_bytes: int | None = None

    def also_runs(self, model: LanguageModel) -> None:
        """Makes the plans suit another model too, such as a teacher."""
        self._other_models.append(model)

    def plan(
        self,
        model: LanguageModel,
        sequences: Sequences,
        on_packed: Callable[[MicroBatch], None] | None = None,
    ) -> Plan:
        """Packs a batch into micro-batches that fit. See `packing.pack` for `on_packed`."""
        if self.spare_bytes is None:
            free_bytes = memory.spare_bytes(model.mesh) - self._gradient_bytes(model)
            self.spare_bytes = int(self.memory_share * free_bytes)
        limits = self._budget(model, sequences, self.spare_bytes)
        return packing.pack(sequences, limits, sharding.shard_count(model.mesh), on_packed)

    def run(self, model: LanguageModel, plan: Plan, work: Callable[[Plan], Result]) -> Result:
        """Returns `work(plan)`. While that runs out of memory, it is given a smaller plan."""
        self._report_to_dry_run(model, plan)

        def shrink() -> bool:
            nonlocal plan
            spare_bytes = int(memory.SHRINK_SHARE * self._expected_bytes(model, plan))
            self._has_run_out = True
            try:
                self._budget(model, plan.sequences, spare_bytes)
            except UserError:  # Not even one sequence would fit.
                return False
            self.spare_bytes = spare_bytes
            plan = self.plan(model, plan.sequences)
            return True

        remedy = "The batch is run again in smaller micro-batches."
        return memory.retrying(lambda: work(plan), shrink, remedy)

    def _footprint_of(self, model: LanguageModel) -> Footprint:
        if self._footprint is None:
            self._footprint = footprint_of(model, self._trained)
        return self._footprint

    def _budget(
        self, model: LanguageModel, sequences: Sequences, spare_bytes: int
    ) -> budget.Budget:
        return budget.choose(
            [model, *self._other_models],
            self._footprint_of(model),
            self._config,
            spare_bytes,
            sequences.context_lengths,
            self._training,
            self._has_run_out,
        )

    def _gradient_bytes(self, model: LanguageModel) -> int:
        variables = model.variables()
        weights = [variables[name].get_value() for name in self._trained]
        return FLOAT32_BYTES * sum(memory.device_bytes(w) // w.dtype.itemsize for w in weights)

    def _expected_bytes(self, model: LanguageModel, plan: Plan) -> float:
        footprint = self._footprint_of(model)
        shapes = {micro_batch.sizes(model.mesh) for micro_batch in plan.micro_batches}
        peaks = [footprint.peak_bytes(sizes, self._training, plan.recompute) for sizes in shapes]
        return max(peaks, default=0)

    def _report_to_dry_run(self, model: LanguageModel, plan: Plan) -> None:
        if not simulation.current() or not plan.micro_batches:
            return
        expected_bytes = self._expected_bytes(model, plan) + self._gradient_bytes(model)
        memory.record_plan(model.mesh, expected_bytes)
        if self._training:
            tokens = max(micro_batch.sizes(model.mesh).tokens for micro_batch in plan.micro_batches)
            count = len(plan.micro_batches)
            simulation.record_choice(
                {"micro_batches": count, "tokens": tokens, "recompute": plan.recompute}
            )
