"""Places the models of an RL run, and moves weights between them."""

import enum

from tunix_like.data.chat import ChatCodec
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import RolloutEngine
from tunix_like.models.decoder import Decoder
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding, Snapshot


class Role(enum.StrEnum):
    ACTOR = "actor"
    REFERENCE = "reference"
    ROLLOUT = "rollout"


class RLCluster:
    """The models of an RL run.

    Args:
        actor: The model to train. It is updated in place.
        reference: What a KL penalty pulls toward. The default is the actor as it is when the learner is made.
        rollout_engine: Your own engine, in place of the built-in one.
    """

    def __init__(
        self,
        actor: Decoder,
        tokenizer: Tokenizer,
        *,
        reference: Decoder | None = None,
        rollout_engine: RolloutEngine | None = None,
    ) -> None:
        self.actor, self.tokenizer, self.reference = actor, tokenizer, reference
        check_reference(actor, reference)
        self.binding, self.codec = Binding(actor), ChatCodec(tokenizer)
        self.rollout_engine = rollout_engine or Engine(self.codec)

    def reference_weights(self) -> Snapshot:
        """Weights that training leaves alone. Without a `reference`, each call copies the actor's current ones."""
        return (
            self.binding.snapshot().frozen_copy() if self.reference is None else Binding(self.reference).for_inference()
        )

    def sync_weights(self) -> None:
        """Gives the rollout engine the actor's current weights."""
        self.rollout_engine.update_weights(self.binding.for_inference())


def check_reference(actor: Decoder, reference: Decoder | None) -> None:
    require(
        reference is not actor,
        "The reference is the very model being trained, so it would move with it. Leave it out to use a frozen copy.",
    )
    require(
        reference is None or reference.spec.vocab_size == actor.spec.vocab_size,
        "The reference and the trained model have vocabularies of different sizes.",
    )
