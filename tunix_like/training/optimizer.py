"""AdamW with clipping and a schedule, or the user's Optax optimizer, on sharded float32 weights."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import arrays, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.errors import require

Weights = dict[str, jax.Array]
# Weights, or their gradients, as `group_by_layer` arranges them.
GroupedWeights = dict[str, Weights]
Shardings = tuple[NamedSharding, ...]


class Optimizer:
    """Updates the trained weights.

    AdamW treats each weight apart, so it runs on a layer at a time, and is compiled once for all
    layers. The user's optimizer may couple weights, and so gets the whole tree at once.

    Attributes:
        state: One Optax state for each layer or, for the user's optimizer, a single one.
    """

    def __init__(
        self, config: TrainingConfig, default_rate: float, weights: GroupedWeights, mesh: Mesh
    ) -> None:
        self._config = config
        self._default_rate = default_rate
        self._is_adamw = config.optimizer is None
        require(
            isinstance(self._transformation, optax.GradientTransformation),
            "optimizer must be an Optax optimizer.",
        )
        self.state = [self._initial_state(piece, mesh) for piece in self._pieces(weights)]

    def learning_rate(self, step: int, total_steps: int | None) -> float:
        """Returns AdamW's rate for the step that follows `step` finished ones. It is never 0."""
        config = self._config
        peak = self._default_rate if config.learning_rate is None else config.learning_rate
        if step < config.warmup_steps:
            return peak * (step + 1) / config.warmup_steps
        if config.schedule == "constant":
            return peak
        require(
            total_steps,
            f"The {config.schedule} schedule needs max_steps when you call step() yourself.",
        )
        decay_steps = max((total_steps or 0) - config.warmup_steps, 1)
        progress = min((step - config.warmup_steps) / decay_steps, 1)
        if config.schedule == "linear":
            return peak * (1 - progress)
        return peak * ((1 + math.cos(math.pi * progress)) / 2)

    def update(
        self,
        weights: GroupedWeights,
        gradients: GroupedWeights,
        grad_norm: float,
        learning_rate: float,
        loss_scale: float = 1,
    ) -> GroupedWeights:
        """Returns the new weights, and donates the old ones.

        Args:
            gradients: The gradient times `loss_scale`.
            grad_norm: The norm of the true gradient.
        """
        scale = 1.0
        if self._is_adamw and 0 < self._config.max_grad_norm < grad_norm:
            scale = self._config.max_grad_norm / grad_norm
        gradient_scale = np.float32(scale / loss_scale)
        update_scale = np.float32(learning_rate if self._is_adamw else 1)

        updated = []
        pieces = zip(self._pieces(weights), self._pieces(gradients), strict=True)
        for i, (piece, gradient) in enumerate(pieces):
            shardings = arrays.shardings_of((piece, self.state[i]))
            piece, self.state[i] = _update(
                self._transformation,
                shardings,
                piece,
                self.state[i],
                gradient,
                gradient_scale,
                update_scale,
            )
            updated.append(piece)
        return dict(zip(weights, updated, strict=True)) if self._is_adamw else updated[0]

    @property
    def _transformation(self) -> optax.GradientTransformation:
        return _adamw(self._config.weight_decay) if self._is_adamw else self._config.optimizer

    def _pieces(self, tree: GroupedWeights) -> list[PyTree]:
        return list(tree.values()) if self._is_adamw else [tree]

    def _initial_state(self, weights: PyTree, mesh: Mesh) -> optax.OptState:
        """What mirrors a weight is sharded as that weight is. `jit` alone would replicate it."""
        weight_at = dict(jax.tree.leaves_with_path(weights))

        def sharding_of(path: tuple, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
            for start in range(len(path)):  # A moment's path ends in that of its weight.
                weight = weight_at.get(path[start:])
                if weight is not None and weight.shape == leaf.shape:
                    return weight.sharding
            return sharding.named(mesh)

        state = jax.eval_shape(self._transformation.init, simulation.shapes_of(weights))
        shardings = tuple(sharding_of(*item) for item in jax.tree.leaves_with_path(state))
        return _init(self._transformation, shardings, weights)


@functools.cache
def _adamw(weight_decay: float) -> optax.GradientTransformation:
    """Returns AdamW at a rate of 1. The real rate is an argument, so a new one compiles nothing."""

    def is_matrix(weights: Weights) -> dict[str, bool]:
        return jax.tree.map(lambda weight: weight.ndim > 1, weights)

    return optax.adamw(1.0, weight_decay=weight_decay, mask=is_matrix)


@program(static=("transformation", "shardings"), holds="optimizer state")
def _init(
    transformation: optax.GradientTransformation, shardings: Shardings, weights: PyTree
) -> optax.OptState:
    return arrays.constrain_all(transformation.init(weights), shardings)


@program(static=("transformation", "shardings"), donate=("weights", "state"))
def _update(
    transformation: optax.GradientTransformation,
    shardings: Shardings,
    weights: PyTree,
    state: optax.OptState,
    gradients: PyTree,
    gradient_scale: jax.Array,
    update_scale: jax.Array,
) -> tuple[PyTree, optax.OptState]:
    gradients = optax.tree.scale(gradient_scale, gradients)
    updates, state = transformation.update(gradients, state, weights)
    weights = optax.apply_updates(weights, optax.tree.scale(update_scale, updates))
    return arrays.constrain_all((weights, state), shardings)


def zeros_like(weights: GroupedWeights) -> GroupedWeights:
    return {name: _zeros(group, arrays.shardings_of(group)) for name, group in weights.items()}


@program(static=("shardings",), holds="gradients")
def _zeros(weights: Weights, shardings: Shardings) -> Weights:
    return arrays.constrain_all(jax.tree.map(jnp.zeros_like, weights), shardings)


@program(static=("shardings",), holds=arrays.WEIGHTS)
def float32_copy(weights: Weights, shardings: Shardings) -> Weights:
    copies = {name: jnp.array(weight, jnp.float32) for name, weight in weights.items()}
    return arrays.constrain_all(copies, shardings)


def global_norm(gradients: GroupedWeights) -> float:
    squared_norms = arrays.fetch([_squared_norm(group) for group in gradients.values()])
    return math.sqrt(math.fsum(squared_norms))


@program()
def _squared_norm(weights: Weights) -> jax.Array:
    return sum((jnp.square(weight).sum() for weight in weights.values()), jnp.float32(0))
