"""Plans the micro-batches of one model, and plans smaller ones if those run out of memory."""

from collections.abc import Callable
from typing import Any, TypeVar

from tunix_like.batching import budget, packing
from tunix_like.batching.packing import MicroBatch, Plan
from tunix_like.batching.shape_book import ShapeBook
from tunix_like.batching.trie import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.devices import memory, sharding, simulation
from tunix_like.errors import UserError
from tunix_like.models.snapshot import Snapshot

Result = TypeVar("Result")


class Planner:
    """It measures the free memory once, so that one run packs alike throughout."""

    def __init__(self, config: TrainingConfig, training: bool = False) -> None:
        self.config, self.training = config, training
        self.spare_bytes: int | None = None
        self.book = ShapeBook()
        self._has_run_out = False

    def state(self) -> dict[str, Any]:
        return {
            "spare_bytes": self.spare_bytes,
            "shapes": self.book.state(),
            "has_run_out": self._has_run_out,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.spare_bytes, self.book = state["spare_bytes"], ShapeBook(state["shapes"])
        self._has_run_out = state.get("has_run_out", False)

    def plan(
        self,
        model: Snapshot,
        sequences: Sequences,
        launch: Callable[[MicroBatch], None] = lambda micro: None,
    ) -> Plan:
        """`launch` gets each micro-batch as soon as it is packed, so that the device works while the next one is."""
        if self.spare_bytes is None:
            self.spare_bytes = memory.spare_bytes(model.mesh)
        allowed = self._budget(model, sequences, self.spare_bytes)
        setting = allowed, model.spec, sharding.platform(model.mesh)
        return packing.pack(
            sequences,
            allowed,
            sharding.shard_count(model.mesh),
            lambda need: self.book.shape(need, *setting),
            lambda pairs: self.book.chunks(pairs, *setting),
            launch,
        )

    def _budget(self, model: Snapshot, sequences: Sequences, spare_bytes: int) -> budget.Budget:
        return budget.choose(
            model, self.config, spare_bytes, sequences.lengths, self.training, self._has_run_out
        )

    def run(self, model: Snapshot, plan: Plan, work: Callable[[Plan], Result]) -> Result:
        """Calls `work(plan)`. While that runs out of memory, it is called again with a smaller plan of the batch."""
        self._report(model, plan)

        def shrink() -> bool:
            nonlocal plan
            spare_bytes = int(memory.SHRINK_SHARE * self._expected_bytes(model, plan))
            self._has_run_out = True
            try:
                self._budget(model, plan.sequences, spare_bytes)
            except UserError:  # not even one sequence would fit
                return False
            self.spare_bytes = spare_bytes
            plan = self.plan(model, plan.sequences)
            return True

        return memory.retrying(
            lambda: work(plan), shrink, "The batch is run again in smaller micro-batches."
        )

    def _expected_bytes(self, model: Snapshot, plan: Plan) -> float:
        sizes = {micro.sizes(model.mesh) for micro in plan.micro_batches}
        return max(
            (budget.peak_bytes(model, one, self.training, plan.recompute) for one in sizes),
            default=0,
        )

    def _report(self, model: Snapshot, plan: Plan) -> None:
        if not simulation.current() or not plan.micro_batches:
            return
        memory.record_plan(
            model.mesh,
            self._expected_bytes(model, plan) + self.training * budget.gradient_bytes(model),
        )
        if self.training:
            tokens = max(micro.sizes(model.mesh).tokens for micro in plan.micro_batches)
            choice = {
                "micro_batches": len(plan.micro_batches),
                "tokens": tokens,
                "recompute": plan.recompute,
            }
            simulation.record_choice(choice)
