"""How the flat list of tokens that a layer sees is arranged into sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.tree_attention import Forest, tree_attention
from tunix_like.kernels.view import View, collect, place, spread
from tunix_like.models.spec import AttentionSpec, DeltaSpec


class Recurrent(NamedTuple):
    recent: Float[Array, "rows taps channels"]  # the convolution's latest inputs
    matrix: Float[Array, "rows n k v"]

    @classmethod
    def zeros(cls, spec: DeltaSpec, rows: int, dtype: Any) -> "Recurrent":
        recent = jnp.zeros((rows, spec.conv_width - 1, spec.channels), dtype)
        return cls(
            recent, jnp.zeros((rows, spec.value_heads, spec.key_dim, spec.value_dim), jnp.float32)
        )


# (inputs as [rows, width, ...], each row's length, the state before) -> (outputs likewise, the state after)
Recurrence = Callable[[list[Array], Array, Recurrent], tuple[Array, Recurrent]]


class Layout(Protocol):
    """Everything in a layer works token by token, except what it asks of its layout."""

    def remember(
        self, k: Float[Array, "t k h"], v: Float[Array, "t k h"], spec: AttentionSpec, state: Any
    ) -> tuple[Any, Any]:
        """The memory that `attend` reads, which later layers may borrow, and the layer's new state."""

    def attend(
        self, q: Float[Array, "t n h"], memory: Any, spec: AttentionSpec
    ) -> Float[Array, "t n h"]: ...

    def recur(
        self, fn: Recurrence, inputs: list[Array], spec: DeltaSpec, state: Any
    ) -> tuple[Array, Any]:
        """`fn` along each sequence: an output for each token, and the layer's new state."""


class Packed(NamedTuple):
    """Whole sequences that share their common prefixes. Indices are local to each data shard.

    Tokens are mixed in a view of whole sequences, which suits any kernel, or else in the forest as it lies.
    """

    positions: Int[Array, " t"]
    structure: View | Forest

    def remember(
        self, k: Array, v: Array, spec: AttentionSpec, state: None
    ) -> tuple[tuple[Array, Array], None]:
        return (k, v), None

    def attend(self, q: Array, memory: tuple[Array, Array], spec: AttentionSpec) -> Array:
        def local(q: Array, k: Array, v: Array, where: View | Forest) -> Array:
            if isinstance(where, Forest):
                return tree_attention(q, k, v, where, spec.options)
            return collect(
                causal_attention(place(q, where), spread(k, where), spread(v, where), spec.options),
                where,
            )

        heads = ("batch", sharding.head_axis(spec.kv_heads))
        return sharding.per_shard(local, [heads, heads, heads, ("batch",)], heads)(
            q, *memory, self.structure
        )

    def recur(
        self, fn: Recurrence, inputs: list[Array], spec: DeltaSpec, state: None
    ) -> tuple[Array, None]:
        view = self.structure
        assert isinstance(view, View)
        to_view, to_flat = (
            sharding.per_shard(move, [("batch",)] * 2, ("batch",)) for move in (spread, collect)
        )
        start = Recurrent.zeros(spec, len(view.token), inputs[0].dtype)
        out, _ = fn([to_view(x, view) for x in inputs], (view.token >= 0).sum(1), start)
        return to_flat(out, view), None
