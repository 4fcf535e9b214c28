"""The built-in rollout engine, which samples from the model's own weights."""

import bisect
import functools
from collections.abc import Sequence

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import memory, simulation
from tunix_like.errors import UserError
from tunix_like.generate import capacity
from tunix_like.generate.protocol import Request, Sample
from tunix_like.generate.scheduler import Scheduler
from tunix_like.models.snapshot import Snapshot


class Engine:
    """A `RolloutEngine` on the mesh of the weights that it is given."""

    def __init__(self, codec: ChatCodec) -> None:
        self.codec = codec
        self._model: Snapshot | None = None
        self.memory_share = 1.0  # less where training goes on beside sampling
        self.spare_bytes: int | None = None  # measured once, so that a run batches alike throughout
        self._has_run_out = False

    def update_weights(self, weights: Snapshot) -> None:
        self._model = weights

    def open(
        self, demand: capacity.Demand, config: RolloutConfig, continuing: bool = False
    ) -> Scheduler:
        """A scheduler with room for `demand`. With `continuing`, later prompts are expected to extend earlier ones."""
        assert self._model is not None, "update_weights comes first"
        self.spare_bytes = self.spare_bytes or int(
            self.memory_share * memory.spare_bytes(self._model.mesh)
        )
        sizes = capacity.choose(self._model, demand, config, self.spare_bytes, self._has_run_out)
        memory.record_plan(self._model.mesh, capacity.device_bytes(self._model, sizes))
        simulation.record_choice({"completions": sizes.slots, "prompts": sizes.rows})
        find_stop = functools.partial(self._find_stop, config.stop_strings)
        return Scheduler(self._model, config, sizes, self.codec.token_count, find_stop, continuing)

    def advance(self, scheduler: Scheduler, demand: capacity.Demand) -> None:
        """Advances a scheduler that was opened for `demand`. If memory runs out, it starts over with smaller caches."""

        def shrink() -> bool:
            spare_bytes = int(
                memory.SHRINK_SHARE * capacity.device_bytes(scheduler.model, scheduler.capacity)
            )
            try:
                sizes = capacity.choose(
                    scheduler.model, demand, scheduler.config, spare_bytes, has_run_out=True
                )
            except UserError:  # not even one completion would fit
                return False
            self.spare_bytes, self._has_run_out = spare_bytes, True
            scheduler.restart(sizes)
            return True

        memory.retrying(
            scheduler.advance, shrink, "Sampling goes on with fewer completions at once."
        )

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        if not requests:
            return []
        demand = [(len(request.prompt), len(request.seeds)) for request in requests]
        scheduler = self.open(demand, config)
        # Prompts of like length wait together, so that they are prefilled with little padding.
        order = sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt))
        drafts = {i: scheduler.submit(requests[i]) for i in order}
        while scheduler.busy:
            self.advance(scheduler, demand)
        return [[draft.sample() for draft in drafts[i]] for i in range(len(requests))]

    def _find_stop(self, stop_strings: list[str], tokens: list[int], checked: int) -> int | None:
        """The fewest of `tokens` whose text holds a stop string, given that the first `checked` hold none."""
        if not stop_strings:
            return None
        # A token is at least a byte. One more is decoded, since the first may lose its leading space.
        start = max(checked - max(len(text.encode()) for text in stop_strings) - 1, 0)

        def stops(end: int) -> bool:
            text = self.codec.decode(tokens[start:end], keep_control=True)
            return any(stop in text for stop in stop_strings)

        return (
            bisect.bisect_left(range(len(tokens)), True, checked + 1, key=stops)
            if stops(len(tokens))
            else None
        )
