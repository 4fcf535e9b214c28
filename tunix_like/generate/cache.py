"""The state that sampling keeps for each layer, and the two layouts that write and read it.

A prompt has one row, however many samples it has. Each sample has a slot of its own for what it generates. A decoded
token attends to both, and the two results are merged. State is extended or copied, and never rewound.

A sample's slot is on the same data shard as its prompt's row, and every index counts within its shard. So no
gather here crosses devices.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.devices.programs import program
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.cached_attention import cached_attention, merge, ring_positions
from tunix_like.models.layout import Recurrence, Recurrent
from tunix_like.models.snapshot import Snapshot
from tunix_like.models.spec import AttentionSpec, DeltaSpec

KV_CACHE = "KV cache"


class KeyValues(NamedTuple):
    keys: Float[Array, "rows k width h"]
    values: Float[Array, "rows k width h"]


class Sizes(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def row_width(self) -> int: ...
    @property
    def slots(self) -> int: ...
    @property
    def slot_width(self) -> int: ...


def _axes(state: Any) -> sharding.Axes:
    """The logical axes of a layer's state."""
    return (
        ("batch", sharding.head_axis(state.keys.shape[1]))
        if isinstance(state, KeyValues)
        else ("batch",)
    )


def placed(state: Any) -> Any:
    return jax.tree.map(lambda x: sharding.constrain(x, *_axes(state)), state)


def empty(spec: AttentionSpec | DeltaSpec, rows: int, width: int, dtype: Any) -> Any:
    """One layer's state. A window needs no more than its own size."""
    if isinstance(spec, DeltaSpec):
        return Recurrent.zeros(spec, rows, dtype)
    if spec.borrows:
        return None
    shape = rows, spec.kv_heads, min(width, spec.options.window or width), spec.head_dim
    return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


@program(static=("spec", "rows", "width", "dtype"), holds=KV_CACHE)
def _allocate(spec: AttentionSpec | DeltaSpec, rows: int, width: int, dtype: Any) -> Any:
    return placed(empty(spec, rows, width, dtype))


def allocate_all(model: Snapshot, sizes: Sizes) -> tuple[list[Any], list[Any]]:
    """The rows and the slots of every layer."""

    def layers(count: int, width: int) -> list[Any]:
        return [
            _allocate(layer.mixer, count, width, model.compute_dtype) for layer in model.spec.layers
        ]

    return layers(sizes.rows, sizes.row_width), layers(sizes.slots, sizes.slot_width)


@program(holds=KV_CACHE)
def keep_rows(state: Any, rows: Int[Array, " kept"]) -> Any:
    def local(state: Any, rows: Array) -> Any:
        return jax.tree.map(lambda x: x[rows], state)

    return sharding.per_shard(local, [_axes(state), ("batch",)], _axes(state))(state, rows)


def _reach(positions: Array, spec: AttentionSpec) -> Array:
    """The first and the last position that each query sees."""
    return jnp.stack(
        [positions + 1 - spec.options.window if spec.options.window else 0 * positions, positions],
        -1,
    )


class Prefill(NamedTuple):
    """Runs of tokens padded to one width, each bound for a row. A row past the shard's last one is dropped."""

    positions: Int[Array, " t"]
    rows: Int[Array, " prompts"]
    lengths: Int[Array, " prompts"]
    sources: (
        Int[Array, " prompts"] | None
    )  # the rows that the runs go on from, if they don't start at position 0

    def _runs(self, x: Array) -> Array:
        return x.reshape(len(self.rows), -1, *x.shape[1:])

    def remember(
        self, k: Array, v: Array, spec: AttentionSpec, state: KeyValues
    ) -> tuple[Any, KeyValues]:
        new = KeyValues(*(self._runs(x).swapaxes(1, 2) for x in (k, v)))
        old = None if self.sources is None else keep_rows(state, self.sources)
        axes = _axes(state)
        return (old, new), sharding.per_shard(Prefill._write, [("batch",), axes, axes, axes], axes)(
            self, state, new, old
        )

    def _write(self, state: KeyValues, new: KeyValues, old: KeyValues | None) -> KeyValues:
        start, size = self._runs(self.positions)[:, 0], state.keys.shape[2]
        offsets = (ring_positions(start + self.lengths, jnp.arange(size), size) - start[:, None])[
            :, None, :, None
        ]

        def write(whole: Array, run: Array, before: Array | int) -> Array:
            if old is None and run.shape[2] <= size:
                return whole.at[self.rows, :, : run.shape[2]].set(run, mode="drop")
            ring = jnp.where(
                offsets >= 0, jnp.take_along_axis(run, offsets, 2, mode="clip"), before
            )
            return whole.at[self.rows].set(ring, mode="drop")

        return KeyValues(*map(write, state, new, old or (0, 0)))

    def attend(
        self, q: Array, memory: tuple[KeyValues | None, KeyValues], spec: AttentionSpec
    ) -> Array:
        heads = _axes(memory[1])
        local = functools.partial(Prefill._attend, spec=spec)
        return sharding.per_shard(local, [("batch",), heads, heads], heads)(self, q, memory)

    def _attend(
        self, q: Array, memory: tuple[KeyValues | None, KeyValues], spec: AttentionSpec
    ) -> Array:
        old, new = memory
        runs, positions, options = self._runs(q), self._runs(self.positions), spec.options
        if old is None:
            return causal_attention(
                runs, new.keys.swapaxes(1, 2), new.values.swapaxes(1, 2), options
            ).reshape(q.shape)
        earlier = cached_attention(
            runs,
            *old,
            positions[:, 0],
            _reach(positions, spec) if options.window else None,
            options,
        )
        within = cached_attention(
            runs, *new, self.lengths, _reach(positions - positions[:, :1], spec), options
        )
        return merge(earlier, within)[0].reshape(q.shape).astype(q.dtype)

    def recur(
        self, fn: Recurrence, inputs: list[Array], spec: DeltaSpec, state: Recurrent
    ) -> tuple[Array, Recurrent]:
        def write(state: Recurrent, rows: Array, after: Recurrent) -> Recurrent:
            return jax.tree.map(
                lambda whole, new: whole.at[rows].set(new, mode="drop"), state, after
            )

        before = Recurrent.zeros(spec, len(self.rows), inputs[0].dtype)
        if self.sources is not None:
            before = _where(
                self._runs(self.positions)[:, 0] > 0, keep_rows(state, self.sources), before
            )
        out, after = fn([self._runs(x) for x in inputs], self.lengths, before)
        written = sharding.per_shard(write, [("batch",)] * 3, ("batch",))(state, self.rows, after)
        return out.reshape(-1, *out.shape[2:]), written


def _where(rows: Array, a: Recurrent, b: Recurrent) -> Recurrent:
    return jax.tree.map(lambda x, y: jnp.where(jnp.expand_dims(rows, range(1, x.ndim)), x, y), a, b)


def fork(prompts: Any, own: Any, fresh: Array, rows: Int[Array, " slots"]) -> Any:
    """A recurrent state can't be shared, so a slot starts from a copy of its row's."""
    return _where(fresh, keep_rows(prompts, rows), own) if isinstance(own, Recurrent) else own


class Seating(NamedTuple):
    """Which slots continue which prompt. A seat is `row * seats + column`."""

    prompt_length: Int[Array, " rows"]  # 0 for a row that is not in use
    slot: Int[Array, "rows seats"]
    seat: Int[Array, " slots"]


class Decode(NamedTuple):
    """One new token in each slot. A layer gets the state of its rows and of its slots, and returns the latter."""

    positions: Int[Array, " slots"]
    filled: Int[Array, " slots"]  # with the new token; 0 for an idle slot
    seating: Seating

    def remember(
        self, k: Array, v: Array, spec: AttentionSpec, state: Sequence[KeyValues]
    ) -> tuple[Any, KeyValues]:
        def append(old: Array, new: Array, filled: Array) -> Array:
            slots, heads, size, _ = old.shape
            # The heads are indexed too. A slice of them would make a TPU transpose the cache for each token.
            index = (
                jnp.arange(slots)[:, None],
                jnp.arange(heads),
                (jnp.maximum(filled - 1, 0) % size)[:, None],
            )
            return old.at[index].set(
                new, indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds"
            )

        prompts, own = state
        write = sharding.per_shard(append, [_axes(own), _axes(own), ("batch",)], _axes(own))
        own = KeyValues(write(own.keys, k, self.filled), write(own.values, v, self.filled))
        return (prompts, own), own

    def attend(self, q: Array, memory: tuple[KeyValues, KeyValues], spec: AttentionSpec) -> Array:
        heads = _axes(memory[1])
        local = functools.partial(Decode._attend, spec=spec)
        return sharding.per_shard(local, [("batch",), heads, heads], heads)(self, q, memory)

    def _attend(self, q: Array, memory: tuple[KeyValues, KeyValues], spec: AttentionSpec) -> Array:
        prompts, own = memory
        recent = cached_attention(q[:, None], *own, self.filled, None, spec.options)
        # A slot's ring holds just what its window sees. The prompt falls out of the window bit by bit.
        slides = (
            spec.options.window and spec.options.window < prompts.keys.shape[2] + own.keys.shape[2]
        )
        bounds = _reach(self.positions[self.seating.slot], spec) if slides else None
        shared = cached_attention(
            q[self.seating.slot], *prompts, self.seating.prompt_length, bounds, spec.options
        )
        by_slot = [x.reshape(-1, *x.shape[2:])[self.seating.seat] for x in shared]
        return merge((by_slot[0], by_slot[1]), (recent[0][:, 0], recent[1][:, 0]))[0].astype(
            q.dtype
        )

    def recur(
        self, fn: Recurrence, inputs: list[Array], spec: DeltaSpec, state: Sequence[Recurrent]
    ) -> tuple[Array, Any]:
        out, own = fn([x[:, None] for x in inputs], jnp.ones_like(self.filled), state[1])
        return out[:, 0], own
