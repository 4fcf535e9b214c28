"""Applies an Optax optimizer to sharded float32 weights."""

import dataclasses
import math
from dataclasses import dataclass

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
from tunix_like.training.named_optimizers import NamedOptimizer

Weights = dict[str, jax.Array]
# Weights, or their gradients, as `group_by_layer` arranges them.
GroupedWeights = dict[str, Weights]
Shardings = tuple[NamedSharding, ...]


@dataclass(frozen=True)
class _OwnOptimizer:
    """An optimizer that the user made. It has its own rate, and may couple any weights."""

    transformation: optax.GradientTransformation
    is_per_weight = False

    def __call__(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return self.transformation


# The rate is an argument of the compiled update, so that a new one compiles nothing.
OptimizerAtRate = NamedOptimizer | _OwnOptimizer


def optimizer_of(config: TrainingConfig) -> OptimizerAtRate:
    """Returns the optimizer that the config holds or names."""
    if not config.has_own_optimizer:
        return NamedOptimizer.of(config)
    require(
        isinstance(config.optimizer, optax.GradientTransformation),
        "optimizer must be an Optax optimizer, or the name of one.",
    )
    return _OwnOptimizer(config.optimizer)


def state_per_weight(config: TrainingConfig, weights: GroupedWeights) -> float:
    """Returns the size of the optimizer's state, as a multiple of that of float32 weights."""
    if config.optimizer is None and not config.optimizer_options:
        return 2.0  # AdamW has two moments.
    shapes = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, jnp.float32), weights)
    state = jax.eval_shape(optimizer_of(config)(1.0).init, shapes)

    def byte_count(tree: PyTree) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    return byte_count(state) / byte_count(shapes)


class Optimizer:
    """Updates the trained weights.

    An optimizer that treats each weight apart, as AdamW does, runs on a layer at a time, and is
    compiled once for all layers. Any other gets the whole tree at once.

    Attributes:
        state: One Optax state for each layer, or a single one.
    """

    def __init__(
        self, config: TrainingConfig, default_rate: float, weights: GroupedWeights, mesh: Mesh
    ) -> None:
        self._config = config
        self._default_rate = default_rate
        self._optimizer = optimizer_of(config)
        self.state = [self._initial_state(piece, mesh) for piece in self._pieces(weights)]

    @property
    def peak_rate(self) -> float:
        """The learning rate, before any warm-up or decay."""
        given = self._config.learning_rate
        return self._default_rate if given is None else given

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
        if not self._config.has_own_optimizer and 0 < self._config.max_grad_norm < grad_norm:
            scale = self._config.max_grad_norm / grad_norm
        gradient_scale = np.float32(scale / loss_scale)

        optimizer = self._optimizer
        if isinstance(optimizer, NamedOptimizer):  # The decay may be changed between steps.
            optimizer = dataclasses.replace(optimizer, weight_decay=self._config.weight_decay)

        updated = []
        pieces = zip(self._pieces(weights), self._pieces(gradients), strict=True)
        for i, (piece, gradient) in enumerate(pieces):
            shardings = arrays.shardings_of((piece, self.state[i]))
            piece, self.state[i] = _update(
                optimizer,
                shardings,
                piece,
                self.state[i],
                gradient,
                gradient_scale,
                np.float32(learning_rate),
            )
            updated.append(piece)
        if self._optimizer.is_per_weight:
            return dict(zip(weights, updated, strict=True))
        return updated[0]

    def _pieces(self, tree: GroupedWeights) -> list[PyTree]:
        return list(tree.values()) if self._optimizer.is_per_weight else [tree]

    def _initial_state(self, weights: PyTree, mesh: Mesh) -> optax.OptState:
        """What mirrors a weight is sharded as that weight is. `jit` alone would replicate it."""
        weight_at = dict(jax.tree.leaves_with_path(weights))

        def sharding_of(path: tuple, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
            for start in range(len(path)):  # A moment's path ends in that of its weight.
                weight = weight_at.get(path[start:])
                if weight is not None and weight.shape == leaf.shape:
                    return weight.sharding
            return sharding.named(mesh)

        state = jax.eval_shape(self._optimizer(1.0).init, simulation.shapes_of(weights))
        shardings = tuple(sharding_of(*item) for item in jax.tree.leaves_with_path(state))
        return _init(self._optimizer, shardings, weights, np.float32(self.peak_rate))


@program(static=("optimizer", "shardings"), holds="optimizer state")
def _init(
    optimizer: OptimizerAtRate, shardings: Shardings, weights: PyTree, learning_rate: jax.Array
) -> optax.OptState:
    return arrays.constrain_all(optimizer(learning_rate).init(weights), shardings)


@program(static=("optimizer", "shardings"), donate=("weights", "state"))
def _update(
    optimizer: OptimizerAtRate,
    shardings: Shardings,
    weights: PyTree,
    state: optax.OptState,
    gradients: PyTree,
    gradient_scale: jax.Array,
    learning_rate: jax.Array,
) -> tuple[PyTree, optax.OptState]:
    gradients = optax.tree.scale(gradient_scale, gradients)
    updates, state = optimizer(learning_rate).update(gradients, state, weights)
    return arrays.constrain_all((optax.apply_updates(weights, updates), state), shardings)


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
