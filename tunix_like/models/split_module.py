"""Holds a user's own NNX module as a pytree, which programs can take and differentiate."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jaxtyping import Array, Float, Int, PyTree

from tunix_like.devices import sharding
from tunix_like.models.variables import Constant, dotted

MASKED_LOGIT = -1e9

STATIC = {"static": True}


class _Leaf(NamedTuple):
    """Where a value belongs in the module's state, and in what form."""

    path: PathParts
    dtype: np.dtype
    is_variable: bool  # Otherwise it is a bare array, such as a mask.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitModule:
    """A user's module as a tree, in which a variable that its parts share stands once."""

    variables: dict[str, nnx.Variable]
    graphdef: nnx.GraphDef = field(metadata=STATIC)
    leaves: tuple[_Leaf, ...] = field(metadata=STATIC)
    module_class: type = field(metadata=STATIC)

    @classmethod
    def of(cls, module: nnx.Module) -> "SplitModule":
        """Splits a module in evaluation mode. The result holds the module's own variables."""
        variables = {}
        leaves = []
        for path, leaf in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.Intermediate))):
            is_variable = isinstance(leaf, nnx.Variable)
            variable = leaf if is_variable else Constant(leaf)
            if not isinstance(variable.get_value(), jax.Array):
                variable.set_value(jnp.asarray(variable.get_value()))
            variables[dotted(path)] = variable
            leaves.append(_Leaf(tuple(path), variable.get_value().dtype, is_variable))
        return cls(variables, nnx.graphdef(for_evaluation(module)), tuple(leaves), type(module))

    def merge(self) -> Any:
        """Within a program, returns the module, with each weight in the type that it came in."""
        state = []
        for leaf in self.leaves:
            variable = self.variables[dotted(leaf.path)]
            value = variable.get_value()
            if value.dtype != leaf.dtype:  # Training holds a narrow weight in float32.
                value = value.astype(leaf.dtype)
            state.append((leaf.path, variable.replace(value) if leaf.is_variable else value))
        return nnx.merge(self.graphdef, nnx.from_flat_state(state))

    def has(self, *methods: str) -> bool:
        """Returns whether the module has all of these methods."""
        return all(callable(getattr(self.module_class, name, None)) for name in methods)

    @property
    def has_separate_head(self) -> bool:
        return self.has("hidden_states", "logits")

    @property
    def has_cache(self) -> bool:
        return self.has("init_cache", "decode_step")

    def decode_step(
        self, tokens: Int[Array, " b"], position: Int[Array, ""], cache: PyTree
    ) -> tuple[Float[Array, "b vocab"], PyTree]:
        """Returns the float32 logits after one more token of each sequence, and the new cache."""
        logits, cache = self.merge().decode_step(tokens, position, cache)
        return _finite(logits), cache

    def body(self, token_ids: Int[Array, "b t"]) -> Float[Array, "b t features"]:
        """Returns the hidden states if the module has a separate head, and else the logits."""
        module = self.merge()
        return module.hidden_states(token_ids) if self.has_separate_head else module(token_ids)

    def head(self, features: Float[Array, "b features"]) -> Float[Array, "b vocab"]:
        """Turns some positions of what `body` returned into float32 logits."""
        if self.has_separate_head:
            features = self.merge().logits(features[:, None])[:, 0]
        return sharding.constrain(_finite(features), "batch")


def for_evaluation(module: nnx.Module) -> nnx.Module:
    """Returns a clone in evaluation mode, without what earlier calls have sown."""
    clone = nnx.clone(module)
    clone.eval()
    nnx.pop(clone, nnx.Intermediate)
    return clone


def _finite(logits: Array) -> Array:
    """Returns float32 logits. A mask of -inf becomes finite, since 0 * -inf would be NaN."""
    return jnp.maximum(logits.astype(jnp.float32), MASKED_LOGIT)
