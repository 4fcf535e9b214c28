"""Lets a user's own NNX module stand wherever a loaded model does.

The module needs only `__call__(token_ids) -> logits`. docs/flax.md describes the optional methods
that make it faster.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from tunix_like.devices import arrays, sharding, simulation, startup
from tunix_like.devices.programs import program
from tunix_like.errors import UserError, require
from tunix_like.models import placement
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
from tunix_like.models.variables import Constant

# The context of a module that has no `max_positions` attribute.
DEFAULT_MAX_POSITIONS = 2**20
# The length of the sequences on which a module is first tried.
PROBE_LENGTH = 8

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
        evaluating = nnx.clone(module)
        evaluating.eval()
        variables = {}
        leaves = []
        for path, leaf in nnx.to_flat_state(nnx.state(module)):
            is_variable = isinstance(leaf, nnx.Variable)
            variable = leaf if is_variable else Constant(leaf)
            if not isinstance(variable.get_value(), jax.Array):
                variable.set_value(jnp.asarray(variable.get_value()))
            variables[_name(path)] = variable
            leaves.append(_Leaf(tuple(path), variable.get_value().dtype, is_variable))
        return cls(variables, nnx.graphdef(evaluating), tuple(leaves), type(module))

    def merge(self) -> Any:
        """Within a program, returns the module, with each weight in the type that it came in."""
        state = []
        for leaf in self.leaves:
            variable = self.variables[_name(leaf.path)]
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
        return logits.astype(jnp.float32), cache

    def body(self, token_ids: Int[Array, "b t"]) -> Float[Array, "b t features"]:
        """Returns the hidden states if the module has a separate head, and else the logits."""
        module = self.merge()
        return module.hidden_states(token_ids) if self.has_separate_head else module(token_ids)

    def head(self, features: Float[Array, "b features"]) -> Float[Array, "b vocab"]:
        """Turns some positions of what `body` returned into float32 logits."""
        if self.has_separate_head:
            features = self.merge().logits(features[:, None])[:, 0]
        return sharding.constrain(features.astype(jnp.float32), "batch")


def _name(path: PathParts) -> str:
    return ".".join(map(str, path))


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
        self.lengths = _Lengths(min(PROBE_LENGTH, self.max_positions), self.max_positions)
        with sharding.using(mesh):
            logits = self._checked_logits(name)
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
        while failing - lengths.longest_working > 1:
            middle = (lengths.longest_working + failing) // 2
            if self._works_at(middle):
                lengths.longest_working = middle
            else:
                failing = middle
        lengths.limit = lengths.longest_working

    def _works_at(self, width: int) -> bool:
        with sharding.using(self.mesh):
            try:
                return bool(arrays.fetch(_is_finite(self.module, width)))
            except (AssertionError, IndexError, TypeError, ValueError):
                return False

    def _checked_logits(self, name: str) -> jax.ShapeDtypeStruct:
        """Refuses a module that is no causal language model. Returns the type of its logits."""
        shape = (sharding.shard_count(self.mesh), self.lengths.longest_working)
        ids = jax.ShapeDtypeStruct(shape, jnp.int32)
        try:
            logits = jax.eval_shape(lambda module, ids: module.merge()(ids), self.module, ids)
        except Exception as error:
            raise UserError(
                f"{name}(token_ids) failed on integers of shape {shape}: {error}"
            ) from error
        require(
            getattr(logits, "shape", ())[:-1] == shape
            and jnp.issubdtype(logits.dtype, jnp.floating),
            f"{name}(token_ids) must return logits of shape [batch, length, vocabulary]. "
            f"For token_ids of shape {shape}, it returned {logits}.",
        )
        looks_ahead, head_differs, cache_differs = arrays.fetch(_faults(self.module, shape))
        require(
            not looks_ahead,
            f"{name} is not causal: its logits at one position change with later tokens. "
            "It would learn to read the answer. Give its attention a causal mask.",
        )
        require(
            not head_differs,
            f"{name}.logits({name}.hidden_states(token_ids)) must equal {name}(token_ids).",
        )
        require(
            not cache_differs,
            f"{name}.decode_step must give the logits that {name}(token_ids) has at that position.",
        )
        return logits


@program(static=("width",))
def _is_finite(module: SplitModule, width: int) -> Bool[Array, ""]:
    rows = sharding.shard_count(jax.sharding.get_abstract_mesh())
    return jnp.isfinite(module.body(jnp.zeros((rows, width), jnp.int32))).all()


@program(static=("shape",))
def _faults(module: SplitModule, shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Returns whether later tokens change earlier logits, and whether the head or cache is off."""
    batch_size, length = shape
    ids = jnp.broadcast_to(jnp.arange(length) % 2, shape)
    half = length // 2
    logits = module.merge()(ids)
    with_other_end = module.merge()(ids.at[:, half:].set(0))
    looks_ahead = _differ(logits[:, :half], with_other_end[:, :half], 1e-5)

    # The other ways to the logits round differently.
    tolerance = 1e-2 if logits.dtype == jnp.float32 else 1e-1
    head_differs = _differ(logits[:, -1], module.head(module.body(ids)[:, -1]), tolerance)
    cache_differs = jnp.array(False)
    if module.has_cache:

        def feed(cache: PyTree, position: Array) -> tuple[PyTree, Array]:
            step_logits, cache = module.decode_step(ids[:, position], position, cache)
            return cache, step_logits

        cache = module.merge().init_cache(batch_size, length)
        _, by_position = jax.lax.scan(feed, cache, jnp.arange(length))
        cache_differs = _differ(logits, by_position.swapaxes(0, 1), tolerance)
    return looks_ahead, head_differs, cache_differs


def _differ(a: Array, b: Array, tolerance: float) -> Bool[Array, ""]:
    return jnp.abs(a - b).max() > tolerance * jnp.abs(a).max()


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
