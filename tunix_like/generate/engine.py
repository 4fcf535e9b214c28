"""The built-in rollout engine, which samples from the model's own weights."""

from collections.abc import Sequence

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import memory, simulation
from tunix_like.errors import UserError
from tunix_like.generate import capacity, own_model_sampling
from tunix_like.generate.capacity import Demand, SamplingFootprint
from tunix_like.generate.protocol import Request, Sample
from tunix_like.generate.scheduler import Scheduler
from tunix_like.models.decoder import Decoder
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import OwnModel


class Engine:
    """A `RolloutEngine` that runs on the mesh of the model that it is given.

    Attributes:
        memory_share: The share of the free memory to plan for. It is less than 1 where training
            goes on beside sampling.
        spare_bytes: What sampling may take on one device. It is measured once, so that a run
            batches alike throughout.
    """

    def __init__(self, codec: ChatCodec) -> None:
        self.codec = codec
        self.memory_share = 1.0
        self.spare_bytes: int | None = None
        self._model: LanguageModel | None = None
        self._has_run_out = False

    def update_weights(self, model: LanguageModel) -> None:
        self._model = model

    def generate(self, requests: Sequence[Request], config: RolloutConfig) -> list[list[Sample]]:
        if not requests:
            return []
        if isinstance(self._model, OwnModel):
            return own_model_sampling.generate(
                self._model, self.codec, requests, config, self._spare_bytes(self._model)
            )
        demand = [(len(request.prompt), len(request.seeds)) for request in requests]
        scheduler = self.open(demand, config)
        # Prompts of like length wait together, so that they are prefilled with little padding.
        order = sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt))
        pending = {i: scheduler.submit(requests[i]) for i in order}
        while scheduler.is_busy:
            self.advance(scheduler, demand)
        return [[sample.result() for sample in pending[i]] for i in range(len(requests))]

    @property
    def has_scheduler(self) -> bool:
        """Whether `open` may be used. A user's own module samples in whole batches only."""
        return isinstance(self._model, Decoder)

    def open(self, demand: Demand, config: RolloutConfig, continuing: bool = False) -> Scheduler:
        """Returns a scheduler with room for `demand`. See `Scheduler` for `continuing`."""
        model = self._model
        assert isinstance(model, Decoder), "update_weights comes first"
        sizes = capacity.choose(model, demand, config, self._spare_bytes(model), self._has_run_out)
        if simulation.current():
            memory.record_plan(model.mesh, SamplingFootprint(model).peak_bytes(sizes))
            simulation.record_choice({"completions": sizes.slots, "prompts": sizes.entries})
        return Scheduler(model, self.codec, config, sizes, continuing)

    def advance(self, scheduler: Scheduler, demand: Demand) -> None:
        """Advances a scheduler. If memory runs out, it starts over with a smaller cache."""

        def shrink() -> bool:
            model = scheduler.model
            failed_bytes = SamplingFootprint(model).peak_bytes(scheduler.capacity)
            spare_bytes = int(memory.SHRINK_SHARE * failed_bytes)
            try:
                sizes = capacity.choose(model, demand, scheduler.config, spare_bytes, True)
            except UserError:  # Not even one completion would fit.
                return False
            self.spare_bytes = spare_bytes
            self._has_run_out = True
            scheduler.restart(sizes)
            return True

        remedy = "Sampling goes on with fewer completions at once."
        memory.retrying(scheduler.advance, shrink, remedy)

    def _spare_bytes(self, model: LanguageModel) -> int:
        if self.spare_bytes is None:
            self.spare_bytes = int(self.memory_share * memory.spare_bytes(model.mesh))
        return self.spare_bytes
