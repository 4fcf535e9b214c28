"""How the flat list of tokens that a layer sees is arranged into sequences."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from tunix_like import sharding
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.view import View, collect, place, spread
from tunix_like.models.spec import AttentionSpec


class Layout(Protocol):
    """Everything in a layer works token by token, except what it asks of its layout."""

    @property
    def positions(self) -> Int[Array, " t"]: ...

    def attend(
        self,
        q: Float[Array, "t n h"],
        k: Float[Array, "t k h"],
        v: Float[Array, "t k h"],
        spec: AttentionSpec,
        state: Any,
    ) -> tuple[Float[Array, "t n h"], Any]:
        """Attention for each token, and the layer's new state."""


class Packed(NamedTuple):
    """Whole sequences that share their common prefixes. The view's indices are local to each data shard."""

    positions: Int[Array, " t"]
    view: View

    def attend(self, q: Array, k: Array, v: Array, spec: AttentionSpec, state: None) -> tuple[Array, None]:
        def local(q: Array, k: Array, v: Array, view: View) -> Array:
            return collect(causal_attention(place(q, view), spread(k, view), spread(v, view), spec.rule), view)

        heads = ("batch", sharding.head_axis(spec.kv_heads))
        return sharding.per_shard(local, [heads, heads, heads, ("batch",)], heads)(q, k, v, self.view), None
