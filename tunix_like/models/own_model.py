"""Lets a user's own NNX module stand wherever a loaded model does.

The module needs only `__call__(token_ids) -> logits`. docs/flax.md describes the optional methods
that make it faster.
"""

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tunix_like.devices import arrays, sharding, simulation, startup
from tunix_like.errors import require
from tunix_like.models import module_checks, placement
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import (
    Head,
    LanguageModel,
    ModelOutput,
    Residual,
    Runner,
    call_inline,
)
from tunix_like.models.layout import Packed
from tunix_like.models.modules import Hidden
from tunix_like.models.source import Source
from tunix_like.models.split_module import SplitModule
from tunix_like.models.variables import dotted

# The context of a module that has no `max_positions` attribute.
DEFAULT_MAX_POSITIONS = 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Body:
    """The stage that runs the module on a micro-batch's sequences, padded to one width."""

    module: SplitModule

    def __call__(self, tokens: Int[Array, " tokens"], layout: Packed) -> Residual:
        features = self.module.body(layout.to_sequences(tokens))
        return Residual(layout.to_tokens(sharding.constrain(features, "batch")))


class _Head(NamedTuple):
    module: SplitModule

    def __call__(self, x: Hidden) -> Float[Array, "tokens vocab"]:
        return self.module.head(x)


@dataclass(eq=False)
class _Lengths:
    """What is known of the sequence lengths that a module takes. Its copies share this."""

    longest_working: int
    limit: int


class OwnModel(LanguageModel):
    """A user's module, on a mesh. It holds the module's own variables, and not copies."""

    def __init__(self, module: nnx.Module, tokenizer: Tokenizer | None, mesh: Mesh) -> None:
        name = type(module).__name__
        self.module = nnx.data(SplitModule.of(module))
        self.source = Source(name=name, tokenizer=tokenizer)
        self.mesh = mesh
        placement.shard_variables(self.variables(), mesh)

        self.max_positions = getattr(module, "max_positions", None) or DEFAULT_MAX_POSITIONS
        self.lengths = _Lengths(
            min(module_checks.PROBE_LENGTH, self.max_positions), self.max_positions
        )
        with sharding.using(mesh):
            logits = module_checks.checked_logits(self.module, self.lengths.longest_working)
        self.vocab_size = logits.shape[-1]
        self.compute_dtype = logits.dtype

    def forward(
        self, tokens: Int[Array, " tokens"], layout: Packed, *, run: Runner = call_inline
    ) -> ModelOutput:
        return ModelOutput(run(_Body(self.module), tokens, layout), caches=[])

    @property
    def head(self) -> Head:
        return _Head(self.module)

    def variables(self) -> dict[str, nnx.Variable]:
        return dict(sorted(self.module.variables.items()))

    def require_same_weights_as(self, module: nnx.Module) -> None:
        """Refuses the user's module if a layer has been added or replaced, and would not train."""
        held = {id(variable) for variable in self.module.variables.values()}
        for path, variable in nnx.to_flat_state(nnx.state(module, nnx.Param)):
            require(
                id(variable) in held,
                f"{self.source.name} has a new weight, {dotted(path)}. Make a new learner for it.",
            )

    def usable_width(self, needed: int, padded: int) -> int:
        """Returns `padded` or, if the module fails on sequences that long, the most that it takes.

        A table of positions raises an error past its end, or gives NaN, which attention then
        spreads. So the module is tried once at each greater width.
        """
        lengths = self.lengths
        width = min(padded, lengths.limit)
        if width > lengths.longest_working and self._works_at(lengths.longest_working):
            if self._works_at(width):
                lengths.longest_working = width
            else:
                self._find_limit(failing=width)
        require(
            needed <= lengths.limit,
            f"{self.source.name} fails on more than {lengths.limit} tokens, "
            f"and would get {needed}. "
            f"Give it the attribute max_positions = {lengths.limit}, which rows are then held to.",
        )
        return min(padded, lengths.limit)

    def kept_bytes(self, width: int) -> int:
        """Returns the bytes that the module keeps for the backward pass of one sequence."""
        rows = sharding.shard_count(self.mesh)
        with sharding.using(self.mesh):
            kept = _pullback.eval_shape(self.module, jax.ShapeDtypeStruct((rows, width), jnp.int32))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept)) // rows

    def _find_limit(self, failing: int) -> None:
        lengths = self.lengths
        untried = range(lengths.longest_working + 1, failing)
        working = bisect.bisect_left(untried, True, key=lambda width: not self._works_at(width))
        lengths.longest_working += working
        lengths.limit = lengths.longest_working

    def _works_at(self, width: int) -> bool:
        with sharding.using(self.mesh):
            try:
                return not arrays.fetch(module_checks.gives_nan(self.module, width))
            except (AssertionError, IndexError, TypeError, ValueError):
                return False


@jax.jit
def _pullback(module: SplitModule, token_ids: Int[Array, "b t"]) -> Any:
    return jax.vjp(lambda module: module.body(token_ids), module)[1]


def as_language_model(
    model: nnx.Module, tokenizer: Tokenizer | None, default_mesh: Mesh | None = None
) -> LanguageModel:
    """Returns a loaded model as it is, and wraps a user's own module.

    A module stays on the mesh that its weights are on. If they are on none, they are sharded in
    place over `default_mesh`, or over all devices.
    """
    if isinstance(model, LanguageModel):
        return model
    require(
        isinstance(model, nnx.Module) and callable(model),
        f"A model must come from tl.load, or be an nnx.Module that maps token ids to logits. "
        f"This is a {type(model).__name__}.",
    )
    require(not simulation.current(), "A dry run needs a model from tl.load.")
    startup.prepare()
    mesh = sharding.make_mesh(placement.mesh_of(model) or default_mesh)
    return OwnModel(model, tokenizer, mesh)


def shard(model: nnx.Module, mesh: sharding.MeshLike = None) -> None:
    """Moves a model onto a mesh, in place. The default is FSDP over all devices.

    Args:
        model: A loaded model, or your own module. A weight of yours is sharded as its NNX
            annotation says. Without one, a matrix is sharded over the "fsdp" axis.
        mesh: A `Mesh`, or axis sizes such as `{"fsdp": 4, "tp": 2}`.
    """
    if isinstance(model, LanguageModel):
        placement.move(model, sharding.make_mesh(mesh))
    else:
        startup.prepare()
        placement.shard_variables(SplitModule.of(model).variables, sharding.make_mesh(mesh))
