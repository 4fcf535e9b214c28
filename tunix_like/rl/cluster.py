"""Places the models of an RL run, and moves weights between them."""

import enum
from collections.abc import Mapping

from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import hosts, sharding
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import RolloutEngine
from tunix_like.models import placement, score_head
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.rewards.functions import RewardFn
from tunix_like.training.reference import check_reference, reference_weights
from tunix_like.training.reward_model import RewardModel
from tunix_like.training.trainer import Trainer


class Role(enum.StrEnum):
    ACTOR = "actor"
    REFERENCE = "reference"
    ROLLOUT = "rollout"
    CRITIC = "critic"
    REWARD = "reward"


class RLCluster:
    """The models of an RL run, and the mesh that each works on.

    Args:
        actor: The model to train. It is updated in place.
        reference: What a KL penalty pulls toward. The default is the actor as it is when the learner is made.
        critic: PPO's value model. It is given a scalar head if it has none. The default is a copy of the actor.
        reward: A sequence classifier with one label. Its score is one more reward function, after the learner's own.
        role_to_mesh: Meshes may be the same, overlap or be apart, and a model is moved to its role's. A role without
            one stays where its model is, or else goes with the actor.
        rollout_engine: Your own engine, in place of the built-in one.
    """

    def __init__(
        self,
        actor: Decoder,
        tokenizer: Tokenizer,
        *,
        reference: Decoder | None = None,
        critic: Decoder | None = None,
        reward: Decoder | None = None,
        role_to_mesh: Mapping[Role, sharding.MeshLike] | None = None,
        rollout_engine: RolloutEngine | None = None,
    ) -> None:
        self.actor, self.tokenizer, self.reference, self.critic = (
            actor,
            tokenizer,
            reference,
            critic,
        )
        self.was_given_critic = critic is not None
        check_reference(actor, reference)
        require(
            critic is not actor,
            "The critic must be a model of its own. Leave it out to use a copy of the actor.",
        )
        require(
            critic is None or critic.spec.vocab_size >= actor.spec.vocab_size,
            "The critic reads the actor's tokens, so it needs the same vocabulary.",
        )
        given = dict(role_to_mesh or {})
        require(
            set(given) <= set(Role),
            f"Roles are {', '.join(Role)}, but role_to_mesh has {', '.join(given)}.",
        )
        models = {
            Role.ACTOR: actor,
            Role.REFERENCE: reference,
            Role.CRITIC: critic,
            Role.REWARD: reward,
        }
        self.role_to_mesh = {}
        for role in Role:
            model = models.get(role)
            mesh = self.role_to_mesh[role] = sharding.make_mesh(
                given.get(role) or (model or actor).mesh
            )
            if model:
                placement.move(model, mesh)
        if Role.ROLLOUT not in given:
            self.role_to_mesh[Role.ROLLOUT] = placement.decoding_mesh(actor)
        require(
            not hosts.several()
            or all(
                set(mesh.devices.flat) == set(actor.mesh.devices.flat)
                for mesh in self.role_to_mesh.values()
            ),
            "On several hosts, all roles must be on the same devices. Their meshes may differ in shape.",
        )
        self.binding, self.codec = Binding(actor), ChatCodec(tokenizer)
        self.reward_fns: list[RewardFn] = [] if reward is None else [RewardModel(reward)]
        self.rollout_engine = rollout_engine or Engine(self.codec)
        self._mover = placement.Mover()

    def rollout_weights(self, lasting: bool = False) -> Snapshot:
        """The actor's current weights on the rollout mesh, in the compute type. `lasting` ones outlive an update."""
        weights = self.binding.snapshot().frozen_copy() if lasting else self.binding.for_inference()
        return self._mover.to(weights, self.role_to_mesh[Role.ROLLOUT])

    def reference_weights(self) -> Snapshot:
        """Without a `reference`, each call copies the actor's trained weights as they now are."""
        return self._mover.to(
            reference_weights(self.binding, self.reference), self.role_to_mesh[Role.REFERENCE]
        )

    def share_memory(self, trainer: Trainer) -> None:
        """For a run that samples while it trains: where both use a device, each plans for half of what is free."""
        if set(trainer.mesh.devices.flat) & set(self.role_to_mesh[Role.ROLLOUT].devices.flat):
            trainer.memory_share = 0.5
            if isinstance(self.rollout_engine, Engine):
                self.rollout_engine.memory_share = 0.5

    def critic_binding(self) -> Binding:
        if self.critic is None:
            self.critic = placement.trainable_copy(self.actor)
            placement.move(self.critic, self.role_to_mesh[Role.CRITIC])
        score_head.attach(self.critic, self.tokenizer.pad_token_id)
        return Binding(self.critic)
