"""The KV cache, and the two layouts that write and read it: `Prefill` and `Decode`.

The cache has two parts. The prompt cache has one entry for each prompt, however many samples that
has. The completion cache has one slot for each sample that is being decoded. A new token attends
to both, and the two results are merged. A recurrent layer keeps its state in the same two parts.

A sample's slot is on the same data shard as its prompt's entry, and every index counts within its
shard. So no gather here crosses devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tunix_like.devices import sharding
from tunix_like.devices.programs import program
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.cached_attention import cached_attention, merge, ring_positions
from tunix_like.models.decoder import Decoder
from tunix_like.models.layout import Heads, Recurrence, RecurrentState
from tunix_like.models.spec import AttentionSpec, DeltaSpec, MixerSpec

# The heading under which a dry run reports the cache's memory.
HEADING = "KV cache"
BY_SHARD = ("batch",)


class KeyValues(NamedTuple):
    """With a sliding window it is a ring, which holds position p at index p % width."""

    keys: Float[Array, "entries kv_heads width head_dim"]
    values: Float[Array, "entries kv_heads width head_dim"]


# One part of one layer's cache. A layer that reuses another's keys and values has None.
Cache = KeyValues | RecurrentState | None


def empty(spec: MixerSpec, entries: int, width: int, dtype: np.dtype) -> Cache:
    """Returns one part of a layer's cache. A sliding window needs no more than its own size."""
    if isinstance(spec, DeltaSpec):
        return RecurrentState.zeros(spec, entries, dtype)
    if spec.reuses_kv:
        return None
    shape = (entries, spec.kv_heads, min(width, spec.options.window or width), spec.head_dim)
    return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def allocate(model: Decoder, entries: int, width: int) -> list[Cache]:
    """Returns one part of the cache for every layer."""
    dtype = model.compute_dtype
    return [_allocate(layer.mixer, entries, width, dtype) for layer in model.spec.layers]


@program(static=("spec", "entries", "width", "dtype"), holds=HEADING)
def _allocate(spec: MixerSpec, entries: int, width: int, dtype: np.dtype) -> Cache:
    return constrain(empty(spec, entries, width, dtype))


def constrain(cache: Cache) -> Cache:
    """Within a program, shards a cache by entry and by head."""
    return jax.tree.map(lambda x: sharding.constrain(x, *_axes(cache)), cache)


def _axes(cache: Cache) -> sharding.Axes:
    if isinstance(cache, KeyValues):
        return ("batch", sharding.head_axis(cache.keys.shape[1]))
    return BY_SHARD


@program(holds=HEADING)
def take(cache: Cache, entries: Int[Array, " n"]) -> Cache:
    """Returns copies of some entries."""

    def take_locally(cache: Cache, entries: Array) -> Cache:
        return jax.tree.map(lambda x: x[entries], cache)

    return sharding.per_shard(take_locally, [_axes(cache), BY_SHARD], _axes(cache))(cache, entries)


def start_from_prompts(
    prompt_cache: Cache, slots: Cache, is_new: Bool[Array, " slots"], entries: Int[Array, " slots"]
) -> Cache:
    """Gives each new slot a copy of its prompt's recurrent state, which slots can't share."""
    if not isinstance(slots, RecurrentState):
        return slots
    return _where(is_new, take(prompt_cache, entries), slots)


def _where(condition: Bool[Array, " entries"], a: Cache, b: Cache) -> RecurrentState:
    def choose(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(1, x.ndim)), x, y)

    return jax.tree.map(choose, a, b)


def _visible_range(positions: Int[Array, "*b"], spec: AttentionSpec) -> Int[Array, "*b 2"]:
    """Returns the first and the last position that each query sees."""
    window = spec.options.window
    first = positions + 1 - window if window else jnp.zeros_like(positions)
    return jnp.stack([first, positions], -1)


class PrefillKV(NamedTuple):
    earlier: KeyValues | None  # Of the cached prefixes, if the prompts have any.
    new: KeyValues


class Prefill(NamedTuple):
    """The layout of prompts that are padded to one width and written to the prompt cache.

    If a prompt starts with one that is cached, only the rest of it is here.
    """

    positions: Int[Array, " tokens"]
    entries: Int[Array, " prompts"]  # Padding has one past the last, and is not written.
    lengths: Int[Array, " prompts"]
    prefix_entries: Int[Array, " prompts"] | None  # It is None if all start at position 0.

    def update_cache(
        self, k: Heads, v: Heads, spec: AttentionSpec, cache: KeyValues
    ) -> tuple[PrefillKV, KeyValues]:
        new = KeyValues(self._by_prompt(k).swapaxes(1, 2), self._by_prompt(v).swapaxes(1, 2))
        earlier = None if self.prefix_entries is None else take(cache, self.prefix_entries)
        kv = PrefillKV(earlier, new)  # type: ignore[arg-type]
        axes = _axes(cache)
        write = sharding.per_shard(Prefill._write_locally, [BY_SHARD, axes, axes], axes)
        return kv, write(self, cache, kv)

    def attend(self, q: Heads, kv: PrefillKV, spec: AttentionSpec) -> Heads:
        def attend_locally(layout: Prefill, q: Heads, kv: PrefillKV) -> Heads:
            return layout._attend_locally(q, kv, spec)

        axes = _axes(kv.new)
        return sharding.per_shard(attend_locally, [BY_SHARD, axes, axes], axes)(self, q, kv)

    def scan(
        self, recurrence: Recurrence, inputs: list[Array], spec: DeltaSpec, cache: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        def write_locally(cache: Cache, entries: Array, states: Cache) -> RecurrentState:
            return jax.tree.map(lambda x, new: x.at[entries].set(new, mode="drop"), cache, states)

        before = RecurrentState.zeros(spec, len(self.entries), inputs[0].dtype)
        if self.prefix_entries is not None:
            before = _where(self._starts > 0, take(cache, self.prefix_entries), before)
        outputs, after = recurrence([self._by_prompt(x) for x in inputs], self.lengths, before)
        write = sharding.per_shard(write_locally, [BY_SHARD] * 3, BY_SHARD)
        return outputs.reshape(-1, *outputs.shape[2:]), write(cache, self.entries, after)

    def _by_prompt(self, x: Array) -> Array:
        return x.reshape(len(self.entries), -1, *x.shape[1:])

    @property
    def _starts(self) -> Int[Array, " prompts"]:
        return self._by_prompt(self.positions)[:, 0]

    def _write_locally(self, cache: KeyValues, kv: PrefillKV) -> KeyValues:
        size = cache.keys.shape[2]
        # For each index of an entry, where its position is among the new tokens.
        held = ring_positions(self._starts + self.lengths, jnp.arange(size), size)
        offsets = (held - self._starts[:, None])[:, None, :, None]

        def write(whole: Array, new: Array, earlier: Array | int) -> Array:
            if kv.earlier is None and new.shape[2] <= size:
                return whole.at[self.entries, :, : new.shape[2]].set(new, mode="drop")
            from_new = jnp.take_along_axis(new, offsets, 2, mode="clip")
            entries = jnp.where(offsets >= 0, from_new, earlier)
            return whole.at[self.entries].set(entries, mode="drop")

        earlier_keys, earlier_values = kv.earlier or (0, 0)
        return KeyValues(
            write(cache.keys, kv.new.keys, earlier_keys),
            write(cache.values, kv.new.values, earlier_values),
        )

    def _attend_locally(self, q: Heads, kv: PrefillKV, spec: AttentionSpec) -> Heads:
        queries = self._by_prompt(q)
        if kv.earlier is None:
            keys = kv.new.keys.swapaxes(1, 2)
            values = kv.new.values.swapaxes(1, 2)
            return causal_attention(queries, keys, values, spec.options).reshape(q.shape)

        positions = self._by_prompt(self.positions)
        in_window = _visible_range(positions, spec) if spec.options.window else None
        to_prefix = cached_attention(queries, *kv.earlier, self._starts, in_window, spec.options)
        causal = _visible_range(positions - positions[:, :1], spec)
        to_new = cached_attention(queries, *kv.new, self.lengths, causal, spec.options)
        output, _ = merge(to_prefix, to_new)
        return output.reshape(q.shape).astype(q.dtype)


class PromptSharing(NamedTuple):
    """Says which slots continue which prompt.

    The queries of a prompt's samples attend to it together, as a grid `[entries, group_size]`.
    """

    prompt_lengths: Int[Array, " entries"]  # It is 0 for an entry that is not in use.
    slot_of_cell: Int[Array, "entries group_size"]
    cell_of_slot: Int[Array, " slots"]  # It is entry * group_size + column.

    @property
    def entry_of_slot(self) -> Int[Array, " slots"]:
        return self.cell_of_slot // self.slot_of_cell.shape[1]


class DecodeCache(NamedTuple):
    """Both parts of a layer's cache. Decoding writes only to the second."""

    prompts: Cache
    completions: Cache


class Decode(NamedTuple):
    """The layout of one new token in each slot of the completion cache."""

    positions: Int[Array, " slots"]
    lengths: Int[Array, " slots"]  # They count the new token. An idle slot has 0.
    sharing: PromptSharing

    def update_cache(
        self, k: Heads, v: Heads, spec: AttentionSpec, cache: DecodeCache
    ) -> tuple[DecodeCache, DecodeCache]:
        def append_locally(old: Array, new: Array, lengths: Array) -> Array:
            slots, heads, size, _ = old.shape
            place = jnp.maximum(lengths - 1, 0) % size
            # The heads are indexed too. A slice would make a TPU transpose the cache each time.
            index = (jnp.arange(slots)[:, None], jnp.arange(heads), place[:, None])
            return old.at[index].set(
                new, indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds"
            )

        old = cache.completions
        assert isinstance(old, KeyValues)
        axes = _axes(old)
        append = sharding.per_shard(append_locally, [axes, axes, BY_SHARD], axes)
        new = KeyValues(append(old.keys, k, self.lengths), append(old.values, v, self.lengths))
        cache = DecodeCache(cache.prompts, new)
        return cache, cache

    def attend(self, q: Heads, kv: DecodeCache, spec: AttentionSpec) -> Heads:
        def attend_locally(layout: Decode, q: Heads, prompts: KeyValues, own: KeyValues) -> Heads:
            return layout._attend_locally(q, prompts, own, spec)

        axes = _axes(kv.completions)
        return sharding.per_shard(attend_locally, [BY_SHARD, axes, axes, axes], axes)(self, q, *kv)

    def scan(
        self, recurrence: Recurrence, inputs: list[Array], spec: DeltaSpec, cache: DecodeCache
    ) -> tuple[Array, DecodeCache]:
        assert isinstance(cache.completions, RecurrentState)
        inputs = [x[:, None] for x in inputs]
        outputs, state = recurrence(inputs, jnp.ones_like(self.lengths), cache.completions)
        return outputs[:, 0], DecodeCache(cache.prompts, state)

    def _attend_locally(
        self, q: Heads, prompts: KeyValues, completions: KeyValues, spec: AttentionSpec
    ) -> Heads:
        options = spec.options
        prompt_lengths, slot_of_cell, cell_of_slot = self.sharing
        to_completion = cached_attention(q[:, None], *completions, self.lengths, None, options)

        # A slot's ring holds just what its window sees. The prompt leaves the window bit by bit.
        in_window = None
        if options.window and options.window < prompts.keys.shape[2] + completions.keys.shape[2]:
            in_window = _visible_range(self.positions[slot_of_cell], spec)
        to_prompt = cached_attention(q[slot_of_cell], *prompts, prompt_lengths, in_window, options)

        to_prompt = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[cell_of_slot], to_prompt)
        to_completion = jax.tree.map(lambda x: x[:, 0], to_completion)
        output, _ = merge(to_prompt, to_completion)
        return output.astype(q.dtype)
