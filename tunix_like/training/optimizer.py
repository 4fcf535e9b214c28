"""AdamW with clipping and a schedule, or the user's own Optax optimizer, on sharded float32 weights."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import arrays, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.errors import require
from tunix_like.models.snapshot import Weights

Tree = dict[str, Weights]


@functools.cache
def _adamw(weight_decay: float) -> optax.GradientTransformation:
    """At a rate of 1. The real rate is an argument of the update, so that a new one compiles nothing."""
    return optax.adamw(
        1.0, weight_decay=weight_decay, mask=functools.partial(jax.tree.map, lambda w: w.ndim > 1)
    )


@program(static=("placements",), holds="gradients")
def _zeros(weights: Weights, placements: tuple) -> Weights:
    return arrays.constrain_all(jax.tree.map(jnp.zeros_like, weights), placements)


def zeros_like(tree: Tree) -> Tree:
    return {name: _zeros(weights, arrays.placements_of(weights)) for name, weights in tree.items()}


@program(static=("placements",), holds=arrays.WEIGHTS)
def in_float32(weights: Weights, placements: tuple) -> Weights:
    return arrays.constrain_all(
        {name: w.astype(jnp.float32) for name, w in weights.items()}, placements
    )


@program()
def _squared_norm(weights: Weights) -> jax.Array:
    return sum((jnp.square(w).sum() for w in weights.values()), jnp.float32(0))


def global_norm(tree: Tree) -> float:
    return math.sqrt(math.fsum(arrays.fetch([_squared_norm(weights) for weights in tree.values()])))


@program(static=("rule", "placements"), donate=("weights", "state"))
def _update(
    rule: optax.GradientTransformation,
    placements: tuple,
    weights: Any,
    state: Any,
    grads: Any,
    scale: Any,
    rate: Any,
) -> tuple[Any, Any]:
    updates, state = rule.update(optax.tree.scale(scale, grads), state, weights)
    return arrays.constrain_all(
        (optax.apply_updates(weights, optax.tree.scale(rate, updates)), state), placements
    )


@program(static=("rule", "placements"), holds="optimizer state")
def _init(rule: optax.GradientTransformation, placements: tuple, weights: Any) -> Any:
    return arrays.constrain_all(rule.init(weights), placements)


class Optimizer:
    """AdamW treats each weight apart, so it runs a part at a time and compiles once for all layers.

    The user's optimizer may couple weights, as a global norm does, and so gets the whole tree at once.
    """

    def __init__(
        self, config: TrainingConfig, default_rate: float, weights: Tree, mesh: Mesh
    ) -> None:
        self.config, self._default_rate = config, default_rate
        require(
            isinstance(self.rule, optax.GradientTransformation),
            "optimizer must be an Optax optimizer.",
        )
        self.state = [self._initial_state(piece, mesh) for piece in self._pieces(weights)]

    @property
    def peak_rate(self) -> float:
        return (
            self._default_rate if self.config.learning_rate is None else self.config.learning_rate
        )

    @property
    def rule(self) -> optax.GradientTransformation:
        return (
            _adamw(self.config.weight_decay)
            if self.config.optimizer is None
            else self.config.optimizer
        )

    def _pieces(self, tree: Tree) -> list[Any]:
        return list(tree.values()) if self.config.optimizer is None else [tree]

    def _initial_state(self, weights: Any, mesh: Mesh) -> Any:
        """Whatever mirrors a weight is sharded as that weight is. `jit` alone would replicate it."""
        like = dict(jax.tree.leaves_with_path(weights))

        def placement(path: tuple, leaf: Any) -> Any:
            twins = (like[path[i:]] for i in range(len(path)) if path[i:] in like)
            return next(
                (twin.sharding for twin in twins if twin.shape == leaf.shape), sharding.named(mesh)
            )

        shapes = jax.tree.leaves_with_path(
            jax.eval_shape(self.rule.init, simulation.shapes_of(weights))
        )
        return _init(self.rule, tuple(placement(*item) for item in shapes), weights)

    def rate(self, step: int, total_steps: int | None) -> float:
        """AdamW's rate for the step that follows `step` finished ones. No step has a rate of zero."""
        config = self.config
        if step < config.warmup_steps:
            return self.peak_rate * (step + 1) / config.warmup_steps
        if config.schedule == "constant":
            return self.peak_rate
        require(
            total_steps,
            f"The {config.schedule} schedule needs max_steps when you call step() yourself.",
        )
        done = min(
            (step - config.warmup_steps) / max((total_steps or 0) - config.warmup_steps, 1), 1
        )
        return self.peak_rate * (
            1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        )

    def update(
        self, weights: Tree, grads: Tree, grad_norm: float, rate: float, loss_scale: float = 1
    ) -> Tree:
        """The new weights. The old ones are donated. `grads` are `loss_scale` times the gradient."""
        own, most = self.config.optimizer is None, self.config.max_grad_norm
        scale = (most / grad_norm if own and 0 < most < grad_norm else 1) / loss_scale
        updated = []
        for i, (piece, grad) in enumerate(
            zip(self._pieces(weights), self._pieces(grads), strict=True)
        ):
            placements = arrays.placements_of((piece, self.state[i]))
            piece, self.state[i] = _update(
                self.rule,
                placements,
                piece,
                self.state[i],
                grad,
                np.float32(scale),
                np.float32(rate if own else 1),
            )
            updated.append(piece)
        return dict(zip(weights, updated, strict=True)) if own else updated[0]
