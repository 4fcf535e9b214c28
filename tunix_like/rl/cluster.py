"""Places the models of an RL run, and moves weights between them."""

import enum

from tunix_like.data.chat import ChatCodec
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import RolloutEngine
from tunix_like.models.decoder import Decoder
from tunix_like.models.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.training.reference import check_reference
from tunix_like.training.reward_model import RewardModel


class Role(enum.StrEnum):
    ACTOR = "actor"
    REFERENCE = "reference"
    ROLLOUT = "rollout"
    REWARD = "reward"


class RLCluster:
    """The models of an RL run.

    Args:
        actor: The model to train. It is updated in place.
        reference: What a KL penalty pulls toward. The default is the actor as it is when the learner is made.
        reward: A sequence classifier with one label. Its score is one more reward function, after the learner's own.
        rollout_engine: Your own engine, in place of the built-in one.
    """

    def __init__(
        self,
        actor: Decoder,
        tokenizer: Tokenizer,
        *,
        reference: Decoder | None = None,
        reward: Decoder | None = None,
        rollout_engine: RolloutEngine | None = None,
    ) -> None:
        self.actor, self.tokenizer, self.reference = actor, tokenizer, reference
        self.reward = None if reward is None else RewardModel(reward)
        check_reference(actor, reference)
        self.binding, self.codec = Binding(actor), ChatCodec(tokenizer)
        self.rollout_engine = rollout_engine or Engine(self.codec)

    def sync_weights(self) -> None:
        """Gives the rollout engine the actor's current weights."""
        self.rollout_engine.update_weights(self.binding.for_inference())
