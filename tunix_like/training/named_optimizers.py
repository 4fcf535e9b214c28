"""Makes any of Optax's optimizers from its name and options, as flags give them."""

import difflib
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from tunix_like.config.training import TrainingConfig
from tunix_like.errors import UserError, require

Factory = Callable[..., optax.GradientTransformation]

# A learner's default rate is AdamW's. It suits only the optimizers that take steps of that size.
SHARE_ADAMWS_RATE = ("adamw", "adam", "muon")
# These are known to treat each weight apart, so they can be run on one layer at a time.
PER_WEIGHT = ("adamw", "adam", "muon", "adafactor", "lion", "sgd")
# Muon is for the hidden layers' matrices. Weights with such names get Adam.
NOT_FOR_MUON = re.compile(r"embed|head|score|conv")
# This scales Muon's steps to AdamW's size (Liu et al. 2025, arXiv:2502.16982).
MUON_RMS = 0.2


def _factories() -> dict[str, Factory]:
    """Returns Optax's functions that make an optimizer from a learning rate, by name."""
    members = vars(optax.contrib) | vars(optax)
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(getattr(member, "func", member))  # Some are partial functions.
        and not name.startswith(("scale_by", "_"))
        and "learning_rate" in inspect.signature(member).parameters
    }


FACTORIES = _factories()


@dataclass(frozen=True)
class NamedOptimizer:
    """Calling it with a learning rate gives the optimizer. Equal ones share compiled programs."""

    name: str
    options_json: str
    weight_decay: float

    @classmethod
    def of(cls, config: TrainingConfig) -> "NamedOptimizer":
        """Returns the optimizer that the config names, after trying it on a small weight."""
        name = (config.optimizer or "adamw").lower()
        if name not in FACTORIES:
            similar = difflib.get_close_matches(name, FACTORIES, n=3) or PER_WEIGHT
            raise UserError(
                f"Optax has no optimizer {name!r} that takes a learning rate. "
                f"It has {', '.join(similar)} and others."
            )
        require(
            not name.startswith("schedule_free"),
            f"{name} trains other weights than those to evaluate and export, so it can't be used.",
        )
        require(
            name in SHARE_ADAMWS_RATE or config.learning_rate is not None,
            f"The default rate is AdamW's, and does not suit {name}. Give a learning_rate.",
        )
        optimizer = cls(name, json.dumps(config.optimizer_options), config.weight_decay)
        if config.optimizer or config.optimizer_options:
            optimizer._check()
        return optimizer

    @property
    def is_per_weight(self) -> bool:
        return self.name in PER_WEIGHT

    def __call__(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        options: dict[str, Any] = {"learning_rate": learning_rate}
        if "weight_decay" in self._parameters:
            options["weight_decay"] = self.weight_decay
            for mask in self._parameters & {"mask", "weight_decay_mask"}:
                options[mask] = _is_matrix
        if self.name == "muon":
            options["consistent_rms"] = MUON_RMS
            options["muon_weight_dimension_numbers"] = _muon_axes
        return FACTORIES[self.name](**options | self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {name: _as_tuples(value) for name, value in json.loads(self.options_json).items()}

    @property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(FACTORIES[self.name]).parameters)

    def _check(self) -> None:
        own_settings = {"learning_rate", "weight_decay"}
        for option in self._options:
            require(
                option not in own_settings,
                f"Give {option} as a setting of its own, and not in optimizer_options.",
            )
            require(
                option in self._parameters,
                f"{self.name} has no option {option!r}. "
                f"It has {', '.join(sorted(self._parameters - own_settings))}.",
            )
        require(
            not self.weight_decay or "weight_decay" in self._parameters,
            f"weight_decay would have no effect: Optax's {self.name} has no such setting.",
        )

        def one_update(weights: PyTree, rate: jax.Array) -> PyTree:
            optimizer = self(rate)
            return optimizer.update(weights, optimizer.init(weights), weights)

        matrix = jax.ShapeDtypeStruct((8, 8), jnp.float32)
        try:
            jax.eval_shape(one_update, {"weight": matrix}, jax.ShapeDtypeStruct((), jnp.float32))
        except (TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"Optax's {self.name} can't make an update from the gradient and the options "
                f"{self.options_json}: {reason}"
            ) from error


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _is_matrix(weights: PyTree) -> PyTree:
    return jax.tree.map(lambda weight: weight.ndim > 1, weights)


def _muon_axes(weights: PyTree) -> PyTree:
    """Returns the two axes of each matrix that Muon updates. Stacked experts are a batch."""

    def axes(path: tuple, weight: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if weight.ndim < 2 or NOT_FOR_MUON.search(jax.tree_util.keystr(path)):
            return None
        return optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2)

    return jax.tree.map_with_path(axes, weights)
