"""The keys and values that sampling keeps, and the two layouts that write and read them.

A prompt has one row of the prompt cache, however many samples it has. Each sample has a slot of its own for what it
generates. A decoded token attends to both, and the two results are merged.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like import sharding
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.cached_attention import Partial, cached_attention, merge
from tunix_like.models.spec import AttentionSpec, ModelSpec


class KeyValues(NamedTuple):
    keys: Float[Array, "rows k width h"]
    values: Float[Array, "rows k width h"]

    def placed(self) -> "KeyValues":
        axes = ("batch", sharding.head_axis(self.keys.shape[1]))
        return KeyValues(*(sharding.constrain(x, *axes) for x in self))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def allocate(spec: AttentionSpec, rows: int, width: int, dtype: Any) -> KeyValues:
    return KeyValues(*(jnp.zeros((rows, spec.kv_heads, width, spec.head_dim), dtype) for _ in "kv")).placed()


@jax.jit
def keep_rows(cache: KeyValues, rows: Int[Array, " kept"]) -> KeyValues:
    return KeyValues(*(x[rows] for x in cache)).placed()


def row_bytes(spec: ModelSpec, width: int, dtype: Any) -> int:
    """The size of one row or slot, over all layers."""
    return sum(2 * width * layer.mixer.kv_heads * layer.mixer.head_dim for layer in spec.layers) * dtype.itemsize


class Prefill(NamedTuple):
    """Prompts padded to one width, each bound for a row of the prompt cache. A row past its end is dropped."""

    positions: Int[Array, " t"]
    rows: Int[Array, " prompts"]

    def attend(self, q: Array, k: Array, v: Array, spec: AttentionSpec, state: KeyValues) -> tuple[Array, KeyValues]:
        q, k, v = (x.reshape(len(self.rows), -1, *x.shape[1:]) for x in (q, k, v))
        axes = ("batch", None, sharding.head_axis(spec.kv_heads))
        out = sharding.per_shard(functools.partial(causal_attention, scale=spec.scale), [axes] * 3, axes)(q, k, v)
        written = (
            old.at[self.rows, :, : new.shape[1]].set(new.swapaxes(1, 2), mode="drop")
            for old, new in zip(state, (k, v), strict=True)
        )
        return out.reshape(-1, *out.shape[2:]), KeyValues(*written).placed()


class Seating(NamedTuple):
    """Which slots continue which prompt. A seat is `row * seats + column`."""

    prompt_length: Int[Array, " rows"]  # 0 for a row that is not in use
    slot: Int[Array, "rows seats"]
    seat: Int[Array, " slots"]


class Decode(NamedTuple):
    """One new token in each slot."""

    positions: Int[Array, " slots"]
    filled: Int[Array, " slots"]  # with the new token; 0 for an idle slot
    seating: Seating

    def attend(
        self, q: Array, k: Array, v: Array, spec: AttentionSpec, state: tuple[KeyValues, KeyValues]
    ) -> tuple[Array, KeyValues]:
        prompts, own = state
        heads = ("batch", sharding.head_axis(spec.kv_heads))
        axes = ("batch", None, heads[1])

        def append(old: Array, new: Array, filled: Array) -> Array:
            index = jnp.arange(len(old)), slice(None), jnp.maximum(filled - 1, 0)
            return old.at[index].set(new, indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds")

        def read(q: Array, cache: KeyValues, filled: Array) -> Partial:
            attend = functools.partial(cached_attention, scale=spec.scale)
            return sharding.per_shard(attend, [axes, heads, heads, ("batch",)], axes)(q, *cache, filled)

        write = sharding.per_shard(append, [heads, heads, ("batch",)], heads)
        own = KeyValues(write(own.keys, k, self.filled), write(own.values, v, self.filled))
        recent = read(q[:, None], own, self.filled)
        shared = read(q[self.seating.slot], prompts, self.seating.prompt_length)
        by_slot = [x.reshape(-1, *x.shape[2:])[self.seating.seat] for x in shared]
        return merge((by_slot[0], by_slot[1]), (recent[0][:, 0], recent[1][:, 0]))[0].astype(q.dtype), own
