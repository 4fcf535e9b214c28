"""What training and scoring need of a model, be it our `Decoder` or a user's own NNX module."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tunix_like.errors import require
from tunix_like.models.layout import LayerCache
from tunix_like.models.mlp import Routing
from tunix_like.models.modules import Hidden
from tunix_like.models.source import Source
from tunix_like.models.variables import named_variables

Result = TypeVar("Result")


class Residual(NamedTuple):
    """The residual stream, which goes from layer to layer and then to the head."""

    x: Hidden
    routing: Routing | None = None  # In a model with experts, the sum over the layers so far.


class ModelOutput(NamedTuple):
    residual: Residual
    caches: list[LayerCache]


class Head(Protocol):
    """The part of a model that follows the residual stream. It is a pytree of its weights."""

    def __call__(self, x: Hidden) -> Float[Array, "tokens outputs"]:
        """Returns float32 logits or, if the head is a scalar one, a single score a token."""


class Runner(Protocol):
    """Calls one stage of a model, such as a layer. The stage is a callable pytree.

    The runner decides whether the call is traced into the caller's program (`call_inline`), is a
    compiled program of its own (`_stages.call_compiled`), or is also recorded for a backward pass
    (`_stages.Tape`).
    """

    def __call__(self, stage: Callable[..., Result], /, *args: Any) -> Result: ...


def call_inline(stage: Callable[..., Result], /, *args: Any) -> Result:
    """The `Runner` for use inside a program."""
    return stage(*args)


class LanguageModel(nnx.Module):
    """A causal model on a mesh, with its body and its head apart.

    It is a pytree in which each variable stands once.
    """

    mesh: Mesh
    source: Source
    compute_dtype: np.dtype
    vocab_size: int
    max_positions: int

    def forward(
        self, tokens: Int[Array, " tokens"], layout: Any, *, run: Runner = call_inline
    ) -> ModelOutput:
        """Runs everything but the head on a flat list of tokens, which `layout` arranges."""
        raise NotImplementedError

    @property
    def head(self) -> Head:
        raise NotImplementedError

    @property
    def has_scalar_head(self) -> bool:
        """Whether the model gives scores, as a reward model or a critic does, and not logits."""
        return False

    def require_language_head(self) -> None:
        require(
            not self.has_scalar_head,
            "This model has a scalar head, so it gives scores and not text.",
        )

    def variables(self) -> dict[str, nnx.Variable]:
        """Returns the model's own variables, not copies, by dotted path."""
        return named_variables(self)

    def dtype_for_compute(self, variable: nnx.Variable) -> np.dtype:
        """Returns the type that a variable may be rounded to before the model is run."""
        return variable.get_value().dtype

    def usable_width(self, needed: int, padded: int) -> int:
        """Returns the width, at most `padded`, to which sequences of `needed` tokens are padded."""
        return padded

    def shares_variables_with(self, other: "LanguageModel") -> bool:
        """Returns whether training one of the two models would change the other."""
        own = {id(variable) for variable in self.variables().values()}
        return any(id(variable) in own for variable in other.variables().values())

    def shallow_copy(self) -> Self:
        """Returns a model with variables of its own, which hold the same arrays."""
        return jax.tree.map(lambda array: array, self)

    def without_source(self) -> Self:
        """Returns a copy to pass to a program, which then serves every model of this shape."""
        copy = self.shallow_copy()
        del copy.source
        return copy
