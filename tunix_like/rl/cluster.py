"""Places the models of an RL run on meshes, and moves weights between them."""

import collections
import enum
from collections.abc import Collection, Mapping

from flax import nnx
from jax.sharding import Mesh

from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import hosts, sharding
from tunix_like.errors import require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import RolloutEngine
from tunix_like.models import copies, placement, score_head, vocabulary
from tunix_like.models.decoding_mesh import decoding_mesh
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import as_language_model
from tunix_like.rewards.functions import RewardFn
from tunix_like.training.reference import check_reference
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
        actor: The model to train, in place. It may be your own NNX module.
        reference: The model that a KL penalty pulls toward. The default is the actor as it is when
            the learner is made.
        critic: PPO's value model. It is given a scalar head if it has none. The default is a copy
            of the actor.
        reward: A sequence classifier with one label. Its score is one more reward function, after
            the learner's own.
        role_to_mesh: A model is moved to its role's mesh. Meshes may be the same, overlap or be
            apart. A role without one stays where its model is, or else goes with the actor.
        rollout_engine: Your own engine, in place of the built-in one.

    Attributes:
        models: Each model that was given, by its role, in the form that training takes.
    """

    def __init__(
        self,
        actor: nnx.Module,
        tokenizer: Tokenizer,
        *,
        reference: nnx.Module | None = None,
        critic: nnx.Module | None = None,
        reward: nnx.Module | None = None,
        role_to_mesh: Mapping[Role, sharding.MeshLike] | None = None,
        rollout_engine: RolloutEngine | None = None,
    ) -> None:
        self.actor = actor
        self.reference = reference
        self.critic = critic
        self.tokenizer = tokenizer
        vocabulary.fit(actor, tokenizer)
        self.codec = ChatCodec(tokenizer)
        self.rollout_engine = rollout_engine or Engine(self.codec)
        self._copies: dict[Mesh, copies.CopyCache] = collections.defaultdict(copies.CopyCache)

        wanted = dict(role_to_mesh or {})
        require(
            set(wanted) <= set(Role),
            f"Roles are {', '.join(Role)}, but role_to_mesh has {', '.join(wanted)}.",
        )
        meshes = {Role(role): sharding.make_mesh(mesh) for role, mesh in wanted.items() if mesh}
        self.models = {Role.ACTOR: as_language_model(actor, tokenizer, meshes.get(Role.ACTOR))}
        actor_mesh = meshes.get(Role.ACTOR, self.models[Role.ACTOR].mesh)
        others = {Role.REFERENCE: reference, Role.CRITIC: critic, Role.REWARD: reward}
        for role, model in others.items():
            if model is not None:
                self.models[role] = as_language_model(
                    model, tokenizer, meshes.get(role, actor_mesh)
                )
        self._check_models()

        self.role_to_mesh = dict.fromkeys(Role, actor_mesh) | meshes
        for role, language_model in self.models.items():
            self.role_to_mesh[role] = sharding.make_mesh(meshes.get(role, language_model.mesh))
            placement.move(language_model, self.role_to_mesh[role])
        if Role.ROLLOUT not in wanted:
            self.role_to_mesh[Role.ROLLOUT] = decoding_mesh(self.models[Role.ACTOR])
        device_sets = {frozenset(mesh.devices.flat) for mesh in self.role_to_mesh.values()}
        require(
            len(device_sets) == 1 or not hosts.is_multi_host(),
            "On several hosts, all roles must be on the same devices. "
            "Their meshes may differ in shape.",
        )
        self.reward_fns: list[RewardFn] = []
        if reward is not None:
            self.reward_fns.append(RewardModel(self.models[Role.REWARD]))

    def place(self, model: LanguageModel, role: Role) -> LanguageModel:
        """Returns a model on a role's mesh. A frozen weight moves once, and roles then share it."""
        mesh = self.role_to_mesh[role]
        return copies.on_mesh(model, mesh, self._copies[mesh])

    def rollout_model(self) -> LanguageModel:
        """Returns the actor as it is now, in the compute type and on the rollout mesh."""
        return self.place(copies.in_compute_dtype(self.models[Role.ACTOR]), Role.ROLLOUT)

    def critic_model(self, trained: Collection[str]) -> LanguageModel:
        """Returns the critic, which by default copies the actor's `trained` weights."""
        if self.critic is None:
            copy = copies.trainable_copy(self.models[Role.ACTOR], trained)
            placement.move(copy, self.role_to_mesh[Role.CRITIC])
            self.critic = score_head.attach(copy, self.tokenizer.pad_token_id)
        return score_head.attach(self.critic, self.tokenizer.pad_token_id)

    def share_memory(self, trainer: Trainer) -> None:
        """Lets sampling and training, which are to run at once, each plan for half of a device."""
        rollout_devices = set(self.role_to_mesh[Role.ROLLOUT].devices.flat)
        if not rollout_devices.isdisjoint(trainer.mesh.devices.flat):
            trainer.planner.memory_share = 0.5
            if isinstance(self.rollout_engine, Engine):
                self.rollout_engine.memory_share = 0.5

    def _check_models(self) -> None:
        actor = self.models[Role.ACTOR]
        check_reference(actor, self.models.get(Role.REFERENCE))
        if critic := self.models.get(Role.CRITIC):
            require(
                not critic.shares_variables_with(actor),
                "The critic must be a model of its own. Leave it out to use a copy of the actor.",
            )
            require(
                critic.vocab_size >= actor.vocab_size,
                "The critic reads the actor's tokens, so it needs the same vocabulary.",
            )
