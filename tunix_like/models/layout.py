"""Layouts, which say how the flat list of tokens that a layer sees is arranged into sequences.

Everything in a layer works token by token, except attention and recurrences. A layer leaves those
to its layout, and so one definition of the model serves all uses:

    Padded    an ordinary [batch, length] array, as in `model(token_ids)`
    Packed    sequences whose common prefixes stand once, for training and scoring
    Prefill   prompts that fill a KV cache (in `generate.kv_cache`)
    Decode    one new token for each sequence in a KV cache (there too)
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.tree_attention import Forest, tree_attention
from tunix_like.kernels.view import View, collect, place, spread
from tunix_like.models.spec import AttentionSpec, DeltaSpec

Heads = Float[Array, "tokens heads head_dim"]
# Each layout has its own forms of these two, which the model only passes on.
LayerCache = Any  # What one layer keeps between calls. It is None when nothing is kept.
VisibleKV = Any  # The keys and values that a layer's queries attend to.


class RecurrentState(NamedTuple):
    """What a gated delta layer remembers of each sequence."""

    conv_inputs: Float[Array, "sequences taps channels"]  # The convolution's latest inputs.
    matrix: Float[Array, "sequences heads key_dim value_dim"]

    @classmethod
    def zeros(cls, spec: DeltaSpec, sequences: int, dtype: DTypeLike) -> "RecurrentState":
        conv_shape = (sequences, spec.conv_width - 1, spec.mixed_width)
        matrix_shape = (sequences, spec.value_heads, spec.key_dim, spec.value_dim)
        return cls(jnp.zeros(conv_shape, dtype), jnp.zeros(matrix_shape, jnp.float32))


# It takes inputs of shape [sequences, width, ...], each sequence's length and the state before
# them. It returns outputs of such a shape, and the state after them.
Recurrence = Callable[[list[Array], Array, RecurrentState], tuple[Array, RecurrentState]]


class Layout(Protocol):
    @property
    def positions(self) -> Int[Array, " tokens"]:
        """The position of each token in its sequence."""

    def update_cache(
        self, k: Heads, v: Heads, spec: AttentionSpec, cache: LayerCache
    ) -> tuple[VisibleKV, LayerCache]:
        """Takes the new tokens' keys and values. Returns all that are visible, and the cache."""

    def attend(self, q: Heads, kv: VisibleKV, spec: AttentionSpec) -> Heads:
        """Returns each query's causal attention over its own sequence."""

    def scan(
        self, recurrence: Recurrence, inputs: list[Array], spec: DeltaSpec, cache: LayerCache
    ) -> tuple[Array, LayerCache]:
        """Runs a recurrence along each sequence. Returns an output a token, and the cache."""


def _head_axes(spec: AttentionSpec) -> sharding.Axes:
    return ("batch", sharding.head_axis(spec.kv_heads))


class Padded(NamedTuple):
    """Sequences of one width, one after another."""

    position_grid: Int[Array, "sequences width"]

    @property
    def positions(self) -> Int[Array, " tokens"]:
        return self.position_grid.ravel()

    def _as_sequences(self, x: Array) -> Array:
        return x.reshape(*self.position_grid.shape, *x.shape[1:])

    def update_cache(
        self, k: Heads, v: Heads, spec: AttentionSpec, cache: None
    ) -> tuple[tuple[Heads, Heads], None]:
        return (k, v), None

    def attend(self, q: Heads, kv: tuple[Heads, Heads], spec: AttentionSpec) -> Heads:
        def attend_locally(layout: Padded, *qkv: Heads) -> Heads:
            q, k, v = map(layout._as_sequences, qkv)
            return causal_attention(q, k, v, spec.options).reshape(qkv[0].shape)

        axes = _head_axes(spec)
        attend = sharding.per_shard(attend_locally, [("batch",), axes, axes, axes], axes)
        return attend(self, q, *kv)

    def scan(
        self, recurrence: Recurrence, inputs: list[Array], spec: DeltaSpec, cache: None
    ) -> tuple[Array, None]:
        sequences, width = self.position_grid.shape
        start = RecurrentState.zeros(spec, sequences, inputs[0].dtype)
        inputs = [self._as_sequences(x) for x in inputs]
        outputs, _ = recurrence(inputs, jnp.full(sequences, width), start)
        return outputs.reshape(-1, *outputs.shape[2:]), None


class Packed(NamedTuple):
    """Sequences that share their common prefixes. Indices are local to each data shard.

    With a `View`, tokens are copied into whole sequences to be mixed, which suits any kernel. With
    a `Forest`, attention runs on the flat list itself, which is faster on a CPU.
    """

    positions: Int[Array, " tokens"]
    structure: View | Forest

    def update_cache(
        self, k: Heads, v: Heads, spec: AttentionSpec, cache: None
    ) -> tuple[tuple[Heads, Heads], None]:
        return (k, v), None

    def attend(self, q: Heads, kv: tuple[Heads, Heads], spec: AttentionSpec) -> Heads:
        def attend_locally(q: Heads, k: Heads, v: Heads, structure: View | Forest) -> Heads:
            if isinstance(structure, Forest):
                return tree_attention(q, k, v, structure, spec.options)
            q = place(q, structure)
            k = spread(k, structure)
            v = spread(v, structure)
            return collect(causal_attention(q, k, v, spec.options), structure)

        axes = _head_axes(spec)
        attend = sharding.per_shard(attend_locally, [axes, axes, axes, ("batch",)], axes)
        return attend(q, *kv, self.structure)

    def scan(
        self, recurrence: Recurrence, inputs: list[Array], spec: DeltaSpec, cache: None
    ) -> tuple[Array, None]:
        view = self.structure
        assert isinstance(view, View)
        lengths = (view.token >= 0).sum(1)
        start = RecurrentState.zeros(spec, len(lengths), inputs[0].dtype)
        outputs, _ = recurrence([self.to_sequences(x) for x in inputs], lengths, start)
        return self.to_tokens(outputs), None

    def to_sequences(self, x: Float[Array, "tokens *rest"]) -> Float[Array, "rows width *rest"]:
        """Copies each token to all of its places in the view. Padding is zero."""
        return sharding.per_shard(spread, [("batch",), ("batch",)], ("batch",))(x, self.structure)

    def to_tokens(self, x: Float[Array, "rows width *rest"]) -> Float[Array, "tokens *rest"]:
        """Reads each token from one of its places in the view."""
        return sharding.per_shard(collect, [("batch",), ("batch",)], ("batch",))(x, self.structure)
